#include "kernels/step_state.hpp"

#include "kernels/launch.hpp"
#include "kernels/reduce.hpp"

namespace sheaf {

void start_step(const Device& device, StepScalars* scalars, StepTotals* totals) {
  for_each(
      device, "Sheaf::Step::start", 1, KOKKOS_LAMBDA(Index) {
        scalars->inverse_targets = scalars->targets > 0 ? static_cast<float>(1 / scalars->targets) : 0;
        totals->targets = scalars->targets;
        if (scalars->mtp_targets > 0) scalars->mtp_scale /= static_cast<float>(scalars->mtp_targets);
        totals->mtp_targets = scalars->mtp_targets;
        totals->sums = {};
        totals->sums.votes = scalars->votes;
        totals->sums.image_digests = scalars->image_digest;
        if (scalars->redo != 0) totals->held = 0;
      });
}

void add_sum(const Device& device, const float* values, Index count, Terms terms, StepTotals* totals,
             double* sum) {
  (terms == Terms::values ? sum_values : sum_squares)(device, values, count, &totals->partial);
  for_each(device, "Sheaf::Step::add", 1, KOKKOS_LAMBDA(Index) { *sum += totals->partial; });
}

void keep_loads(const Device& device, const StepTotals* totals, const std::int32_t* loads, Index count,
                std::int32_t* previous) {
  for_each(
      device, "Sheaf::Step::keep_loads", count, KOKKOS_LAMBDA(Index i) {
        if (totals->applied != 0) previous[i] = loads[i];
      });
}

}  // namespace sheaf
