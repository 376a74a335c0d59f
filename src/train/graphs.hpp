#pragma once

#include <map>
#include <set>
#include <vector>

#include "train/plan.hpp"

namespace sheaf {

/// The scopes to capture. Logs a line for each that cannot be.
std::set<Scope> scopes_to_capture(const Plan& plan, const Log& log);

/// Replays the regions of some scopes from graphs, and runs the others as they are.
class Graphs final : public RegionRunner {
 public:
  Graphs(Backend& backend, std::set<Scope> scopes) : backend_(backend), scopes_(std::move(scopes)) {}

  /// Runs `rehearse` twice, to warm up and to capture. Throws unless that gave a graph for each region of
  /// `expected` in our scopes.
  void capture(const std::function<void()>& rehearse, const std::vector<Region>& expected, const Log& log);

  void run(const Region& region, const std::function<void()>& enqueue) override;

  Index replays() const { return replays_; }

 private:
  enum class Mode : std::uint8_t { replay, warm_up, capture };

  Backend& backend_;
  std::set<Scope> scopes_;
  Mode mode_ = Mode::replay;
  std::map<Region, std::unique_ptr<Graph>> graphs_;
  Index replays_ = 0;
};

}  // namespace sheaf
