#pragma once

#include "engine/sizing.hpp"

namespace sheaf {

/// The whole model, laid out for one pack on one rank and never allocated. Choices that all ranks must share
/// are made from it, since a rank's own part differs from the others'.
class Survey {
 public:
  Survey(const Deck& deck, DType type, const Device& device);

  const Parameters& parameters() const { return state_.model.parameters; }
  /// The blocks by the work that recomputing them costs for each byte that it frees.
  const std::vector<Index>& cheapest_first() const { return cheapest_first_; }
  /// An estimate for one token, in the time of a FLOP.
  double time(const Tuning& tuning, const Mesh& mesh, const Sizes& sizes) const;

 private:
  double forward_flops(Index block) const;

  const ModelSpec& model_;
  std::unique_ptr<World> world_;
  Mesh mesh_;
  std::unique_ptr<Backend> backend_;
  RankState state_;
  std::vector<Index> cheapest_first_;
};

}  // namespace sheaf
