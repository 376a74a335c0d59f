#pragma once

#include "tools/plan/first_packs.hpp"
#include "tools/plan/layouts.hpp"
#include "tools/plan/run_length.hpp"
#include "tools/plan/traffic.hpp"

namespace sheaf {

inline constexpr Index most_planned_ranks = 65536;

struct PlanOptions {
  std::optional<Index> ranks;  ///< by default, the fewest that the deck's layout takes
  std::string gpu;             ///< see `Target`
  Index packs = 3;             ///< to draw
  Index layouts = 10;          ///< to list
  Links links;
};

/// What a run would be like.
struct PlanReport {
  struct Source {
    std::string name;
    double share = 1;
    Index documents = 0;
    Index tokens = 0;
    std::string sample;  ///< the start of its first document, as it decodes
  };

  /// A pipeline stage, by its first rank.
  struct Stage {
    Index rank = 0;
    std::array<Index, owner_count> memory{};
    Index peak_bytes = 0;  ///< with the runtime's and NCCL's
    Index host_bytes = 0;  ///< for its share of a checkpoint; 0 if the run saves none
    Traffic traffic;       ///< in the first step
  };

  std::vector<std::string> description;  ///< what the run would log of its plan
  std::vector<Source> sources;           ///< none for synthetic data

  Index phase_after = 0;
  std::optional<RunLength> length;  ///< none for a phase whose run has not come that far

  Index pack_rows = 0;
  std::vector<PlacedPack> packs;
  double fill = 0;
  Index fill_packs = 0;  ///< over which it was taken

  std::string device;
  Index device_bytes = 0;  ///< 0 if unknown
  Index runtime_bytes = 0;
  Index nccl_bytes = 0;
  Index ranks = 1;
  Index packs_per_pass = 1;
  std::vector<Stage> stages;
  std::string misfit;                 ///< why the run would not fit; empty if it would
  std::optional<Index> fewest_ranks;  ///< that any layout fits; looked for along with the layouts
  std::string fewest_overrides;       ///< of such a layout, unless `layouts` are for so many ranks
  Index layout_ranks = 1;             ///< `ranks`, or those fewest if the user gave none and no layout fits
  std::optional<std::vector<FittingLayout>> layouts;
};

/// Takes no device memory, and writes only to the token cache. `log` gets what the run would say of the data.
/// Throws `InputError` for what would stop the run, except a lack of memory.
PlanReport plan_deck(const Deck& deck, const PlanOptions& options, const Log& log);

void print_plan(const PlanReport& report, const Log& out);
/// On one line.
std::string to_json(const PlanReport& report);

}  // namespace sheaf
