#include "kernels/step_state.hpp"

#include "kernels/launch.hpp"
#include "kernels/reduce.hpp"

namespace sheaf {

void add_pass_losses(const Device& device, const float* token_losses, const float* router_losses, Index rows,
                     bool accumulate, StepTotals* totals) {
  sum_values(device, token_losses, rows, &totals->pass_loss);
  sum_values(device, router_losses, rows, &totals->pass_router_loss);
  for_each(
      device, "Sheaf::Step::add_losses", 1, KOKKOS_LAMBDA(Index) {
        totals->loss = totals->pass_loss + (accumulate ? totals->loss : 0);
        totals->router_loss = totals->pass_router_loss + (accumulate ? totals->router_loss : 0);
      });
}

}  // namespace sheaf
