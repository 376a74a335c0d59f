#include "parallel/expert_capacity.hpp"

#include <cmath>
#include <limits>

#include "core/error.hpp"

namespace sheaf {
namespace {

Index scaled(Index count, double factor) {
  return static_cast<Index>(std::ceil(static_cast<double>(count) * factor));
}

/// What stays exposed of the messages falls with the waves, but each wave adds to all of the weights'
/// gradients again. So the best number grows as the root of the rows that an expert gets.
Index useful_waves(const Mesh& mesh, const ExpertsShape& whole) {
  if (!mesh.keys().overlap || !is_gpu(mesh.device())) return 1;
  const Index per_expert = whole.rows * whole.top_k * mesh.size(Group::expert) / whole.experts;
  return per_expert >= 4096 ? 4 : per_expert >= 1024 ? 2 : 1;
}

}  // namespace

ExpertCapacity::ExpertCapacity(const Mesh& mesh, const ExpertsShape& whole, bool is_static)
    : arrivals(whole) {
  const Index ranks = mesh.size(Group::expert);
  const double capacity = mesh.keys().expert_capacity;
  waves = std::min(whole.rows, mesh.keys().expert_waves.value_or(useful_waves(mesh, whole)));
  rows = ceil_div(whole.rows, waves);
  const Index even = rows * whole.top_k;
  to_peer = std::min(rows, ceil_div(scaled(even, capacity), ranks));
  packs = to_peer < rows || rows * waves != whole.rows || !is_static;

  arrivals.experts = whole.experts / ranks;
  arrivals.rows = ranks * to_peer;
  const Index worst = arrivals.rows * std::min(whole.top_k, arrivals.experts);
  // Only one layer's scratch is in use at a time, so room for a busy layer costs little.
  arrivals.choices = std::min(worst, scaled(even, 2 * capacity));
  arrivals.even_choices = even;
  arrivals.beside_messages = mesh.keys().overlap;
  mean_choices = std::min(worst, scaled(even, capacity));
  enough = {ceil_div(rows, to_peer), ceil_div(worst, arrivals.choices)};
  if (arrivals.rows * whole.top_k > std::numeric_limits<std::int32_t>::max())
    reject_input(
        "a pass brings an expert rank more than 2^31 choices; lower parallel.expert_capacity or the pass's "
        "rows");
}

void SharedSlots::add(Index bytes_per_slot, Index mean, Index most) {
  if (means_ > 0 && bytes_per_slot != bytes_per_slot_)
    fail("all routed layers must have experts of one width");
  bytes_per_slot_ = bytes_per_slot;
  means_ += mean;
  spare_ = std::max(spare_, most - mean);
}

void SharedSlots::bind(Arena& saved) {
  if (slots() > std::numeric_limits<std::int32_t>::max())
    reject_input(
        "a pass saves more than 2^31 rows for the experts; lower parallel.expert_capacity or the pass's "
        "rows");
  data_ = saved.take<std::byte>(slots() * bytes_per_slot_);
  used_ = saved.take<std::int32_t>(slots() > 0 ? 1 : 0);
}

}  // namespace sheaf
