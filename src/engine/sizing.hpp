#pragma once

#include "core/log.hpp"
#include "engine/rank_state.hpp"

// Chooses a run's shape. No choice depends on the memory that is free, only on the total, so results repeat.

namespace sheaf {

class Survey;

/// The sizes that trade memory for speed.
struct Sizes {
  Index packs = 1;          ///< in a microbatch
  Index chunk_eighths = 1;  ///< of a GPU's memory, for the vision encoder's activations
  Index recomputed = 0;     ///< the most blocks of each rank that run again in the backward pass
  bool shards_weights = false;
};

/// Gives the same answers on every rank.
class Sizer {
 public:
  /// `largest_image` is that of all the run's data, in patches; without one the encoder is not built. Throws
  /// as `choose_targets` does.
  Sizer(const Deck& deck, DeckUse use, const Backend& backend, Index largest_image);
  ~Sizer();

  RunShape shape(const Mesh& mesh, Sizes sizes) const;
  /// Those that `choose` tries first.
  Sizes fastest(const Mesh& mesh) const;
  /// Those that need the least memory, unless the fastest keep their activations in the gradients.
  Sizes smallest(const Mesh& mesh) const;
  /// Looks for the fastest sizes that fit, and says whether there are any. The last call of `fits` is with
  /// those, or else with the smallest. Throws `InputError` past the limit on rows.
  bool choose(const Mesh& mesh, const std::function<bool(Sizes)>& fits) const;

 private:
  const Survey& survey() const;
  Index all_blocks() const;
  Sizes smallest(const Mesh& mesh, bool shards_weights) const;
  Recompute recompute() const { return trains_ ? deck_.train.recompute : Recompute::never; }

  const Deck& deck_;
  bool trains_;
  const Backend& backend_;
  Index largest_image_;
  mutable std::unique_ptr<Survey> survey_;  ///< most runs need none
  Tuning tuning_;
};

/// An estimate of what NCCL allocates on each GPU.
Index nccl_bytes(const Deck& deck, const Mesh& mesh);

/// What a rank may take of its `memory_bytes`. The rest is left for the runtime and NCCL.
Index room_in(Index memory_bytes, const Deck& deck, const Mesh& mesh);

/// Advice for a rank that does not fit in `room` bytes.
std::string ways_to_fit(const RunShape& shape, const MemoryPlan& memory, Index room);

/// Takes the fastest sizes that fit on every rank, and allocates nothing. Throws `InputError`,
/// with what the run needs, if none do. If `sizes` holds any, those come first; it gets the ones that are
/// taken.
std::unique_ptr<RankState> plan_rank(const Deck& deck, DeckUse use, Backend& backend, const Mesh& mesh,
                                     Index largest_image = 0, std::optional<Sizes>* sizes = nullptr);

/// Logs the ranks, the hardware, the model, the kernels that run, and the memory.
void describe_run(const Deck& deck, const RankState& rank, const Log& log);

}  // namespace sheaf
