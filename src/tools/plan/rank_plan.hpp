#pragma once

#include "engine/sizing.hpp"
#include "tools/plan/absent_world.hpp"

namespace sheaf {

/// A job that is not here, as each of its ranks would plan it.
struct PlannedJob {
  const Deck& deck;
  Backend& backend;
  Index ranks = 1;
  Index largest_image = 0;
  Index memory_bytes = 0;  ///< of each rank's device; 0 for no limit
  Links links;

  PlannedJob with(const Deck& other) const {
    return {other, backend, ranks, largest_image, memory_bytes, links};
  }
  bool has_room_for(const RankState& rank) const;
};

/// One rank of such a job.
class RankPlan {
 public:
  /// Throws as `check_layout` does.
  RankPlan(const PlannedJob& job, Index rank);

  const Mesh& mesh() const { return mesh_; }
  /// Replaces the state before.
  const RankState& make(const Sizer& sizer, Sizes sizes);
  RankState& state() const { return *state_; }
  /// For an engine, in which the other ranks are stand-ins. This must outlive it.
  std::unique_ptr<RankState> take_state();

 private:
  PlannedJob job_;
  std::unique_ptr<AbsentWorld> world_;
  Mesh mesh_;
  std::unique_ptr<RankState> state_;
};

/// The first rank of each pipeline stage. No other needs more memory, since uneven splits give it the
/// remainder.
using StagePlans = std::vector<std::unique_ptr<RankPlan>>;

/// With the sizes that `plan_rank` would take. Empty if none fit.
StagePlans fit_stages(const PlannedJob& job);
/// Whether any do, which is quicker to find.
bool fits_at_all(const PlannedJob& job);
/// With the smallest that it would try.
StagePlans smallest_stages(const PlannedJob& job);
/// Why they do not fit; empty if they do.
std::string misfit_of(const PlannedJob& job, const StagePlans& stages);

}  // namespace sheaf
