#include "train/batch.hpp"

#include <algorithm>

#include "train/plan.hpp"

namespace sheaf {
namespace {

PassInput input_of(PassData& pass) {
  return {pass.pieces, pass.array(PassData::tokens), pass.array(PassData::targets)};
}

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

/// Returns the number of targets. A document's last row gets token 0 and no target.
Index look_ahead(PassData& pass, Index first_array) {
  const PassInput now = input_of(pass);
  const PassInput ahead{pass.pieces, pass.array(first_array + PassData::tokens),
                        pass.array(first_array + PassData::targets)};
  Index targets = 0;
  for (const Piece& piece : pass.pieces) {
    const Index end = piece.first_row + piece.length;
    for (Index row = piece.first_row; row < end; ++row) {
      ahead.tokens[row] = row + 1 < end ? now.tokens[row + 1] : 0;
      ahead.targets[row] = row + 1 < end ? now.targets[row + 1] : no_target;
      targets += ahead.targets[row] != no_target ? 1 : 0;
    }
  }
  sort_rows_by_token(ahead, pass.array(first_array + PassData::by_token));
  return targets;
}

}  // namespace

PassData::PassData(const PassShape& shape)
    : pieces(shape.slots()), rows(arrays(shape) * shape.rows(), -1), length(shape.rows()) {}

Batch make_batch(const Corpus& corpus, const Plan& plan, std::span<const Pack> packs) {
  Batch batch{.packs = std::ssize(packs)};
  for (const Pack& pack : packs) {
    for (const Segment& segment : pack.segments) {
      batch.tokens += segment.length;
      batch.length_squares += static_cast<double>(segment.length * segment.length);
    }
  }
  const Index replicas = plan.mesh.size(Group::data);
  const Index per_round = plan.shape.packs * replicas;
  DealtPacks dealt(ceil_div(batch.packs, per_round) * replicas);
  for (Index i = 0; i < batch.packs; ++i) dealt[i / per_round * replicas + i % replicas].push_back(packs[i]);
  for (Index own = plan.mesh.rank(Group::data); own < std::ssize(dealt); own += replicas) {
    PassData& pass = batch.passes.emplace_back(plan.shape);
    pass.counts = lay_out(corpus, plan.deck.packing, dealt[own], input_of(pass));
    batch.own_targets += pass.counts.targets;
    if (plan.shape.looks_ahead) batch.own_mtp_targets += look_ahead(pass, PassData::first_ahead(plan.shape));
  }
  if (plan.decoder.encoder()) batch.images = prepare_images(corpus, plan, dealt, batch.passes);
  for (PassData& pass : batch.passes) sort_rows_by_token(input_of(pass), pass.array(PassData::by_token));
  return batch;
}

}  // namespace sheaf
