#include "kernels/reduce.hpp"

#include "kernels/sums.hpp"

namespace sheaf {
namespace {

using DeviceScalar = Kokkos::View<double, Exec::memory_space, Kokkos::MemoryUnmanaged>;

/// A whole team takes a few columns: the matrix is tall and narrow, and the time goes into latency.
template <class V>
void sum_columns(const Device& device, const MatrixOf<const float>& partials, float* out, bool accumulate) {
  constexpr int width = width_of<V>;
  const int lanes_each = lanes_for(partials.rows, 1);
  const int groups = exec_is_host ? 1 : 8;
  const std::size_t scratch_bytes = sizeof(float) * groups * width;
  Teams teams(exec_of(device), static_cast<int>(partials.cols / width), groups, lanes_each);
  Kokkos::parallel_for(
      "Sheaf::Reduce::rows", teams.set_scratch_size(0, Kokkos::PerTeam(scratch_bytes)),
      KOKKOS_LAMBDA(const Team& team) {
        const Lanes lanes(team, lanes_each);
        auto* const sums = static_cast<Sums<width>*>(team.team_shmem().get_shmem(scratch_bytes));
        const Index col = Index{team.league_rank()} * width;
        const int thread = team.team_rank() * lanes.count() + lanes.index();
        const int threads = groups * lanes.count();
        V sum{};
        SHEAF_UNROLL(4)
        for (int row = thread; row < partials.rows; row += threads) sum += load<V>(&partials(row, col));
        const auto of_group = lanes.sum(bits_as<Sums<width>>(sum));
        if (lanes.index() == 0) sums[team.team_rank()] = of_group;
        team.team_barrier();
        for (int i = thread; i < width; i += threads) {
          float total = accumulate ? out[col + i] : 0.0F;
          for (int group = 0; group < groups; ++group) total += sums[group][i];
          out[col + i] = total;
        }
      });
}

}  // namespace

void sum_rows(const Device& device, const Matrix& partials, float* out, bool accumulate) {
  const auto sum = holds_packets({partials}) ? sum_columns<Packet> : sum_columns<float>;
  sum(device, partials.as<const float>(), out, accumulate);
}

void sum_values(const Device& device, const float* values, Index count, double* out) {
  Kokkos::parallel_reduce(
      "Sheaf::Reduce::values", Range(exec_of(device), 0, count),
      KOKKOS_LAMBDA(Index i, double& sum) { sum += values[i]; }, DeviceScalar(out));
}

void sum_squares(const Device& device, const float* values, Index count, double* out) {
  constexpr Index per_item = Index{exec_is_host ? 64 : 2} * packet_size;
  Kokkos::parallel_reduce(
      "Sheaf::Reduce::squares", Range(exec_of(device), 0, ceil_div(count, per_item)),
      KOKKOS_LAMBDA(Index item, double& sum) {
        Packet squares{};
        for (Index i = 0; i < per_item; i += packet_size) {
          const Index at = item * per_item + i;
          const Packet value = at < count ? load<Packet>(values + at) : Packet{};
          squares += value * value;
        }
        sum += sum_of(squares);
      },
      DeviceScalar(out));
}

}  // namespace sheaf
