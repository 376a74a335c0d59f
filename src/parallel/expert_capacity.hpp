#pragma once

#include "backend/experts.hpp"
#include "kernels/step_state.hpp"
#include "parallel/mesh.hpp"

namespace sheaf {

/// The static sizes of an exchange within an expert group. Each rank's rows go in equal waves, and the sizes
/// are those of one wave.
struct ExpertCapacity {
  /// `whole` has all experts, and this rank's rows. Unless `is_static`, a call may have fewer.
  ExpertCapacity(const Mesh& mesh, const ExpertsShape& whole, bool is_static);

  Index waves = 1;
  Index rows = 0;
  Index to_peer = 0;       ///< rows in a message
  bool packs = true;       ///< whether a message has only the rows that its rank needs
  Index mean_choices = 0;  ///< that a rank can take in its layers on average
  ExpertsShape arrivals;   ///< for this rank's `Experts`
  ExpertRounds enough;     ///< for any routing
};

/// The saved slots of the layers that a microbatch goes through. Each layer adds its mean share, and on the
/// device takes what its load needs; so a busy layer uses what the others leave.
class SharedSlots {
 public:
  /// Only counts until `bind`. `most` is what the layer can need.
  void add(Index bytes_per_slot, Index mean, Index most);
  void bind(Arena& saved);

  bool is_bound() const { return used_ != nullptr; }
  void* data() const { return data_; }
  Index slots() const { return means_ + spare_; }
  std::int32_t* used() const { return used_; }

 private:
  Index bytes_per_slot_ = 0;
  Index means_ = 0;
  Index spare_ = 0;  ///< so that any one layer fits
  void* data_ = nullptr;
  std::int32_t* used_ = nullptr;
};

}  // namespace sheaf
