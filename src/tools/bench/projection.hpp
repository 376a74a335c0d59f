#pragma once

#include "tools/bench/bench.hpp"
#include "tools/plan/absent_world.hpp"

namespace sheaf {

struct ProjectionOptions {
  std::optional<Index> ranks;
  Links links;
  // The rows that reach a rank's experts, over the mean of all ranks.
  double mean_load = 1;   ///< on average over its layers
  double worst_load = 0;  ///< in one layer; 0 for the same
};

/// A job that is not here, from one rank of each pipeline stage on this device.
struct Projection {
  struct Stage {
    Index rank = 0;
    Index memory_bytes = 0;  ///< with NCCL's
    double pass_seconds = 0;
    double other_seconds = 0;   ///< once in a step, such as the update
    std::vector<double> loads;  ///< as counted, for each layer with experts on other ranks
  };

  /// With one kind of links, and overlap on or off.
  struct Setting {
    std::string name;
    std::vector<Stage> stages;
    double seconds = 0;  ///< of a step
    double bubble_seconds = 0;
    Index steps = 0;  ///< that ran
    Index redone = 0;
  };

  std::string device;
  Index passes = 0;  ///< in a step
  Index tokens = 0;
  std::vector<Setting> settings;  ///< the deck's own; then, if they ran, free links and no overlap

  double tokens_per_s(const Setting& setting, Index ranks) const {
    return static_cast<double>(tokens) / setting.seconds / static_cast<double>(ranks);
  }
  /// The share of a step that free links would save.
  std::optional<double> exposed() const {
    return settings.size() > 1 ? std::optional(1 - settings[1].seconds / settings[0].seconds) : std::nullopt;
  }
};

/// Of `bench` it takes the steps and `deck_only`. Throws `InputError` if the job does not fit.
Projection project_deck(const Device& device, const Deck& deck, const ProjectionOptions& options,
                        const BenchOptions& bench, const Log& log);

void print_projection(const Projection& projection, const ProjectionOptions& options, const Log& out);
std::string projection_json(const Projection& projection, const ProjectionOptions& options);
bool is_projection_file(const std::filesystem::path& path);

}  // namespace sheaf
