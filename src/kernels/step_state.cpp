#include "kernels/step_state.hpp"

#include "kernels/launch.hpp"
#include "kernels/reduce.hpp"

namespace sheaf {

void start_step(const Device& device, StepScalars* scalars, StepTotals* totals) {
  const auto given = view_of(scalars);
  const auto state = view_of(totals);
  for_each(
      device, "Sheaf::Step::start", 1, KOKKOS_LAMBDA(Index) {
        StepScalars& in = given();
        StepTotals& step = state();
        in.inverse_targets = in.targets > 0 ? static_cast<float>(1 / in.targets) : 0;
        step.targets = in.targets;
        if (in.mtp_targets > 0) in.mtp_scale /= static_cast<float>(in.mtp_targets);
        step.mtp_targets = in.mtp_targets;
        step.sums = {};
        step.sums.votes = in.votes;
        step.sums.image_digests = in.image_digest;
      });
}

void clip_and_gate(const Device& device, double clip, const StepScalars* scalars, StepTotals* totals) {
  const auto given = view_of(scalars);
  const auto state = view_of(totals);
  for_each(
      device, "Sheaf::Step::clip", 1, KOKKOS_LAMBDA(Index) {
        StepTotals& step = state();
        const double norm = Kokkos::sqrt(step.sums.gradient_squares);
        step.applied =
            given().warm_up == 0 && step.sums.overflow.lost == 0 && Kokkos::isfinite(norm + step.sums.loss);
        if (step.applied == 0) return;
        ++step.updates;
        step.gradient_scale = static_cast<float>(clip > 0 ? Kokkos::min(1.0, clip / (norm + 1e-6)) : 1.0);
        step.learning_rate = given().learning_rate;
      });
}

void add_sum(const Device& device, const float* values, Index count, Terms terms, StepTotals* totals,
             double* sum) {
  (terms == Terms::values ? sum_values : sum_squares)(device, values, count, &totals->partial);
  const auto from = view_of<const double>(&totals->partial);
  const auto to = view_of(sum);
  for_each(device, "Sheaf::Step::add", 1, KOKKOS_LAMBDA(Index) { to() += from(); });
}

void keep_loads(const Device& device, const StepTotals* totals, const std::int32_t* loads, Index count,
                std::int32_t* previous) {
  const auto state = view_of(totals);
  const auto from = view_of(loads, count);
  const auto to = view_of(previous, count);
  for_each(
      device, "Sheaf::Step::keep_loads", count, KOKKOS_LAMBDA(Index i) {
        if (state().applied != 0) to(i) = from(i);
      });
}

}  // namespace sheaf
