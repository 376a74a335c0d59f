#pragma once

#include "train/plan.hpp"

namespace sheaf {

/// A job that is not here, as each of its ranks would plan it.
struct PlannedJob {
  const Deck& deck;
  Backend& backend;
  Index ranks = 1;
  Index largest_image = 0;
  Index memory_bytes = 0;  ///< of each rank's device; 0 for no limit

  bool has_room_for(const Plan& plan) const;
};

/// The plan that one rank of such a job makes.
class RankPlan {
 public:
  /// Throws as `check_layout` does.
  RankPlan(const PlannedJob& job, Index rank);

  const Mesh& mesh() const { return mesh_; }
  /// Replaces the plan before.
  const Plan& make(Index packs_per_pass);
  const Plan& plan() const { return *plan_; }

 private:
  PlannedJob job_;
  std::unique_ptr<World> world_;
  Mesh mesh_;
  std::unique_ptr<Plan> plan_;
};

/// The first rank of each pipeline stage. No other needs more memory, since the first takes the odd heads.
using StagePlans = std::vector<std::unique_ptr<RankPlan>>;

/// With the packs in a pass that `plan_run` would take. Empty if none fit.
StagePlans fit_stages(const PlannedJob& job);
/// With the fewest that it would try.
StagePlans smallest_stages(const PlannedJob& job);

}  // namespace sheaf
