#include "kernels/cross_entropy.hpp"

#include <cfloat>

#include "kernels/launch.hpp"
#include "kernels/math.hpp"

namespace sheaf {
namespace {

constexpr int most_threads = 512;
/// Packets that a thread loads before it uses the first.
constexpr int batch = 4;

SHEAF_INLINE Packet larger(Packet a, const Packet& b) {
  for (int i = 0; i < packet_size; ++i) a[i] = a[i] > b[i] ? a[i] : b[i];
  return a;
}

/// A team takes a row. It reads it once for the softmax's peak and total, and once more to overwrite it.
template <class T>
struct ScoreRow {
  MatrixOf<T> logits;
  const std::int32_t* targets;
  float* losses;
  const float* scale;

  int first_token = 0;
  SoftmaxPart* own_part = nullptr;     ///< if given, only this is written
  const SoftmaxPart* parts = nullptr;  ///< if given, the row is not measured again
  int ranks = 1;

  KOKKOS_FUNCTION void operator()(const Team& team) const {
    const Index index = team.league_rank();
    T* const row = logits.row(index);
    if (targets[index] < 0) {
      if (own_part) return;
      if (team.team_rank() == 0) losses[index] = 0.0F;
      if (!scale) return;
      for (int col = first_col(team); col < cols(); col += step(team)) store(row + col, Packet{});
      return;
    }
    const int target = targets[index] - first_token;
    const bool holds_target = target >= 0 && target < cols();
    const SoftmaxPart softmax =
        parts ? combine(index) : measure(team, row, holds_target ? load<float>(row + target) : 0.0F);
    if (own_part) {
      if (team.team_rank() == 0) own_part[index] = softmax;
      return;
    }
    if (team.team_rank() == 0) losses[index] = logf(softmax.total) + (softmax.peak - softmax.target_logit);
    if (!scale) return;

    const float factor = *scale / softmax.total;
    for (int first = first_col(team); first < cols(); first += batch * step(team)) {
      Packet values[batch];
      for (int i = 0; i < batch; ++i) values[i] = load_padded(row, first + i * step(team));
      for (int i = 0; i < batch; ++i) {
        const int col = first + i * step(team);
        if (col < cols()) store(row + col, exp_of(values[i] - softmax.peak) * factor);
      }
    }
    // By the thread that has just stored there.
    if (holds_target && target / packet_size % team.team_size() == team.team_rank()) {
      store(row + target, exp_of(softmax.target_logit - softmax.peak) * factor - *scale);
    }
  }

  SHEAF_INLINE int cols() const { return static_cast<int>(logits.cols); }
  SHEAF_INLINE static int first_col(const Team& team) { return team.team_rank() * packet_size; }
  SHEAF_INLINE static int step(const Team& team) { return team.team_size() * packet_size; }

  /// Columns past the end get no weight.
  SHEAF_INLINE Packet load_padded(const T* row, int col) const {
    if (col + packet_size <= cols()) return load<Packet>(row + col);
    Packet values{};
    for (int i = 0; i < packet_size; ++i)
      values[i] = col + i < cols() ? load<float>(row + col + i) : -FLT_MAX;
    return values;
  }

  SHEAF_INLINE SoftmaxPart combine(Index index) const {
    SoftmaxPart all = parts[index];
    for (int rank = 1; rank < ranks; ++rank) {
      const SoftmaxPart part = parts[rank * logits.rows + index];
      const float peak = part.peak > all.peak ? part.peak : all.peak;
      all = {peak, all.total * exp_of(all.peak - peak) + part.total * exp_of(part.peak - peak),
             all.target_logit + part.target_logit};
    }
    return all;
  }

  SHEAF_INLINE SoftmaxPart measure(const Team& team, const T* row, float target_logit) const {
    Packet peaks = Packet{} - FLT_MAX;
    Packet totals{};
    for (int first = first_col(team); first < cols(); first += batch * step(team)) {
      Packet values[batch];
      for (int i = 0; i < batch; ++i) values[i] = load_padded(row, first + i * step(team));
      Packet raised = peaks;
      for (const Packet& value : values) raised = larger(raised, value);
      totals *= exp_of(peaks - raised);
      for (const Packet& value : values) totals += exp_of(value - raised);
      peaks = raised;
    }
    const auto threads = Kokkos::TeamThreadRange(team, team.team_size());
    SoftmaxPart softmax{0, 0, target_logit};
    Kokkos::parallel_reduce(
        threads,
        [&](int, float& peak) {
          for (int i = 0; i < packet_size; ++i) peak = peak > peaks[i] ? peak : peaks[i];
        },
        Kokkos::Max<float>(softmax.peak));
    Kokkos::parallel_reduce(
        threads, [&](int, float& total) { total += sum_of(totals * exp_of(peaks - softmax.peak)); },
        softmax.total);
    return softmax;
  }
};

void score_rows(const Device& device, const CrossEntropy& args, Index first_token, SoftmaxPart* own,
                const SoftmaxPart* parts, int ranks) {
  const auto wanted = static_cast<unsigned>(ceil_div(args.logits.cols, Index{batch} * packet_size));
  const int threads =
      exec_is_host ? 1 : std::clamp(static_cast<int>(std::bit_ceil(wanted)), 64, most_threads);
  const Kokkos::TeamPolicy<Exec, Kokkos::LaunchBounds<most_threads, 2>> rows(
      exec_of(device), static_cast<int>(args.logits.rows), threads);
  with_scalar(args.logits.type, [&]<class T>(T) {
    Kokkos::parallel_for("Sheaf::Head::cross_entropy", rows,
                         ScoreRow<T>{args.logits.as<T>(), args.targets, args.losses, args.scale,
                                     static_cast<int>(first_token), own, parts, ranks});
  });
}

}  // namespace

void cross_entropy(const Device& device, const CrossEntropy& args) {
  score_rows(device, args, 0, nullptr, nullptr, 1);
}

void measure_softmax(const Device& device, const CrossEntropy& args, Index first_token, SoftmaxPart* own) {
  score_rows(device, args, first_token, own, nullptr, 1);
}

void cross_entropy(const Device& device, const CrossEntropy& args, Index first_token,
                   const SoftmaxPart* parts, int ranks) {
  score_rows(device, args, first_token, nullptr, parts, ranks);
}

}  // namespace sheaf
