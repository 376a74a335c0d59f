#include "train/batch.hpp"

#include <algorithm>

namespace sheaf {
namespace {

void sort_rows_by_token(const PassInput& input, std::span<std::int32_t> by_token) {
  std::vector<std::int64_t> keys;
  keys.reserve(by_token.size());
  for (const Piece& piece : input.pieces) {
    for (Index row = piece.first_row; row < piece.first_row + piece.length; ++row) {
      keys.push_back(Index{input.tokens[row]} << 32 | row);
    }
  }
  std::ranges::sort(keys);
  std::ranges::transform(keys, by_token.begin(),
                         [](std::int64_t key) { return static_cast<std::int32_t>(key); });
}

}  // namespace

PassData::PassData(const PassShape& shape) : pieces(shape.slots()), rows(3 * shape.rows(), -1) {}

Batch make_batch(const Corpus& corpus, const PackingKeys& keys, const PassShape& shape,
                 std::span<const Pack> packs) {
  Batch batch{.packs = std::ssize(packs)};
  for (Index first = 0; first < batch.packs; first += shape.packs) {
    PassData& pass = batch.passes.emplace_back(shape);
    const auto part = [&](Index i) { return std::span(pass.rows).subspan(i * shape.rows(), shape.rows()); };
    const PassInput input{pass.pieces, part(0), part(1)};
    pass.counts =
        lay_out(corpus, keys, packs.subspan(first, std::min(shape.packs, batch.packs - first)), input);
    sort_rows_by_token(input, part(2));
    batch.tokens += pass.counts.tokens;
    batch.targets += pass.counts.targets;
    batch.length_squares += pass.counts.length_squares;
  }
  return batch;
}

}  // namespace sheaf
