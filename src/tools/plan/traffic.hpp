#pragma once

#include <array>
#include <numeric>
#include <span>

#include "data/corpus.hpp"
#include "engine/rank_state.hpp"
#include "pack/pack.hpp"
#include "tools/plan/absent_world.hpp"

namespace sheaf {

/// The bytes that a rank sends to other ranks in one training step. Collectives count as a ring sends them.
struct Traffic {
  /// `totals` are the step's few sums, such as its loss and the experts' loads.
  enum Kind : std::uint8_t { context, tensor, expert, pipeline, images, gradients, weights, totals };
  static constexpr std::array names{"context", "tensor",    "expert",  "pipeline",
                                    "images",  "gradients", "weights", "totals"};

  std::array<Index, names.size()> bytes{};
  double seconds = 0;  ///< on the links, one message after the other

  Index total() const { return std::accumulate(bytes.begin(), bytes.end(), Index{0}); }
};

// Both count by enqueuing the real step on an absent device, where kernels do nothing.

/// In a step on `packs` that is not redone. It decodes no image.
Traffic traffic_of(const Deck& deck, const RankState& rank, const Corpus& corpus,
                   std::span<const Pack> packs);
/// The same for so many full packs without images.
Traffic traffic_of(const Deck& deck, const RankState& rank, Index packs, const Links& links = {});

}  // namespace sheaf
