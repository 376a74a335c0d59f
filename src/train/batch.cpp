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

PassData::PassData(const PassShape& shape) : pieces(shape.slots()), rows(arrays * shape.rows(), -1) {}

Batch make_batch(const Corpus& corpus, const PackingKeys& keys, const PassShape& shape,
                 std::span<const Pack> packs, const Communicator& data_ranks) {
  Batch batch{.packs = std::ssize(packs)};
  for (const Pack& pack : packs) {
    for (const Segment& segment : pack.segments) {
      batch.tokens += segment.length;
      batch.length_squares += static_cast<double>(segment.length * segment.length);
    }
  }
  const Index per_round = shape.packs * data_ranks.size();
  for (Index first = 0; first < batch.packs; first += per_round) {
    std::vector<Pack> own;
    for (Index i = first + data_ranks.rank(); i < std::min(first + per_round, batch.packs);
         i += data_ranks.size())
      own.push_back(packs[i]);
    PassData& pass = batch.passes.emplace_back(shape);
    const auto part = [&](Index i) { return std::span(pass.rows).subspan(i * shape.rows(), shape.rows()); };
    const PassInput input{pass.pieces, part(0), part(1)};
    pass.counts = lay_out(corpus, keys, own, input);
    sort_rows_by_token(input, part(2));
    batch.own_targets += pass.counts.targets;
  }
  return batch;
}

}  // namespace sheaf
