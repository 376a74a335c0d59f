#include "tools/plan/run_start.hpp"

#include <algorithm>

#include "backend/registry.hpp"
#include "train/origin.hpp"
#include "train/resume.hpp"

namespace sheaf {
namespace {

/// Its tensors stay closed.
Checkpoint manifest_of(const RunFolder& run, Index step) {
  return {run.checkpoint(step), read_manifest(run.checkpoint(step)), SavedTensors({})};
}

}  // namespace

RunState state_before(Index step, const Deck& deck, const DataSet& data, const Log& log) {
  const Index edge = deck.train.phase_after;
  if (step <= edge)
    reject_input("step {} is of an earlier phase than this deck's; give that phase's deck", step);
  const RunFolder run(deck.output.dir);
  std::optional<RunOrigin> now;
  for (const Index saved : run.path().empty() ? std::deque<Index>() : run.own_steps()) {
    Checkpoint checkpoint = manifest_of(run, saved);
    const RunState& state = checkpoint.manifest.state;
    const auto later = std::ranges::upper_bound(state.phases, edge);
    if (later != state.phases.end() && *later < step)
      reject_input("step {} is of the phase that began after step {}; give that phase's deck", step, *later);
    if (saved != edge && state.phase_after() != edge) continue;
    // A checkpoint after the step is compared too, since the run's data may have changed.
    if (!now) now = origin_of(*single_world(), deck, *data.corpus);
    RunState resumed = take_up(checkpoint, deck, data, *now, log);
    if (saved < step) return resumed;
  }
  return first_state(deck);
}

std::optional<RunState> phase_start(const Deck& deck, const DataSet& data, const Log& log) {
  const Index edge = deck.train.phase_after;
  if (edge == 0) return RunState();
  const RunFolder run(deck.output.dir);
  if (run.path().empty() || std::ranges::count(run.steps(), edge) == 0) return std::nullopt;
  Checkpoint checkpoint = manifest_of(run, edge);
  RunOrigin now = origin_of(*single_world(), deck, *data.corpus);
  return take_up(checkpoint, deck, data, now, log);
}

}  // namespace sheaf
