#include "parallel/pipeline.hpp"

#include "backend/profiling.hpp"
#include "kernels/rows.hpp"

namespace sheaf {
namespace {

/// Microbatches enter in groups of one for each rank, and a group goes round the ranks `virtual_stages` times
/// before the next one starts.
Index entry_of(const ParallelKeys& keys, Index microbatch) {
  return microbatch / keys.pipeline * keys.stages() + microbatch % keys.pipeline;
}

/// With one stage on each rank, a rank's ticks are forward and backward in turn, which keeps the fewest
/// microbatches in flight. Round a ring they cannot alternate so, and each tick has a pass of both kinds.
Index tick_of(const ParallelKeys& keys, const Pass& pass) {
  const Index period = keys.virtual_stages == 1 ? 2 : 1;
  return period * entry_of(keys, pass.microbatch) +
         (pass.is_backward ? 2 * (keys.stages() - 1) + (period - 1) - pass.stage : pass.stage);
}

}  // namespace

Timetable timetable(const ParallelKeys& keys, Index rank, Index microbatches, bool with_backward) {
  Timetable ticks;
  for (const bool is_backward : {false, true}) {
    if (is_backward && !with_backward) break;
    for (Index stage = rank; stage < keys.stages(); stage += keys.pipeline) {
      for (Index microbatch = 0; microbatch < microbatches; ++microbatch) {
        const Pass pass{stage, microbatch, is_backward};
        const Index tick = tick_of(keys, pass);
        ticks.resize(std::max(std::ssize(ticks), tick + 1));
        ticks[tick].push_back(pass);
      }
    }
  }
  return ticks;
}

Index microbatches_in_flight(const ParallelKeys& keys, Index stage, Index microbatches) {
  Index count = 0;
  while (count < microbatches && tick_of(keys, {stage, count}) <= tick_of(keys, {stage, 0, true})) ++count;
  return count;
}

double step_length(const ParallelKeys& keys, Index microbatches) {
  return static_cast<double>(entry_of(keys, microbatches - 1) + keys.stages()) /
         static_cast<double>(keys.virtual_stages);
}

void run_timetable(const Mesh& mesh, const Timetable& ticks, StageRunner& stages) {
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  const auto add = [&](std::vector<Transfer>& list, Index stage, const Matrix& rows) {
    if (stage >= 0 && stage < mesh.keys().stages())
      list.push_back({static_cast<int>(stage % mesh.keys().pipeline), rows.data, bytes_of(rows)});
  };
  const auto exchange = [&] {
    if (sends.empty() && receives.empty()) return;
    const PartScope part(Part::exchange);
    mesh[Group::pipeline].exchange(sends, receives);
    sends.clear();
    receives.clear();
  };
  for (const std::vector<Pass>& tick : ticks) {
    for (const Pass& pass : tick) add(receives, pass.stage + (pass.is_backward ? 1 : -1), stages.input(pass));
    exchange();
    for (const Pass& pass : tick) {
      stages.run(pass);
      add(sends, pass.stage + (pass.is_backward ? -1 : 1), stages.output(pass));
    }
  }
  exchange();
}

}  // namespace sheaf
