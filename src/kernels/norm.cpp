#include "kernels/norm.hpp"

#include "kernels/launch.hpp"
#include "kernels/reduce.hpp"
#include "kernels/rotation.hpp"

namespace sheaf {
namespace {

/// A matrix as a list of the runs that are normalised one by one.
template <class T>
struct Runs {
  MatrixOf<T> matrix;
  int size;
  std::uint32_t per_row;

  Runs(const Matrix& m, Index run_size)
      : matrix(m.as<T>()),
        size(static_cast<int>(run_size)),
        per_row(static_cast<std::uint32_t>(m.cols / run_size)) {}

  Index count() const { return matrix.rows * per_row; }
};

/// Where a run lies. Whole rows, the common case, pay neither for the division nor for RoPE.
template <bool Heads>
struct Place {
  Index row;
  Index col = 0;
  Rotation rotation;

  template <class T>
  SHEAF_INLINE Place(const Runs<T>& runs, Index run, const MatrixOf<const float>& angles, float direction)
      : row(run) {
    if constexpr (Heads) {
      row = static_cast<std::uint32_t>(run) / runs.per_row;
      col = (run - row * runs.per_row) * runs.size;
      rotation = {angles.row(row), static_cast<int>(angles.cols / 2), direction};
    }
  }

  template <class T>
  SHEAF_INLINE T* in(const MatrixOf<T>& matrix) const {
    return &matrix(row, col);
  }

  template <class V, class Read>
  SHEAF_INLINE V turned(int c, Read read) const {
    if constexpr (Heads) {
      return rotation.apply<V>(c, read);
    } else {
      return read(c);
    }
  }
};

template <bool Heads, class T, class V>
void forward(T, V, const Device& device, const NormArgs& args, const Matrix& result) {
  const Runs<const T> runs(args.x, args.size);
  const auto out = result.as<T>();
  const auto angles = args.angles.as<const float>();
  for_items(
      device, "Sheaf::Norm::forward", runs.count(), lanes_for(runs.size / width_of<V>),
      KOKKOS_LAMBDA(const Lanes& lanes, Index run) {
        const Place<Heads> place(runs, run, angles, 1.0F);
        const T* __restrict__ x = place.in(runs.matrix);
        T* __restrict__ y = place.in(out);
        const float* __restrict__ weight = args.weight;
        const int size = runs.size;
        const int first = lanes.index() * width_of<V>;
        const int step = lanes.count() * width_of<V>;
        V squares{};
        SHEAF_UNROLL(4)
        for (int c = first; c < size; c += step) squares += load<V>(x + c) * load<V>(x + c);
        const float scale = Kokkos::rsqrt(lanes.sum(sum_of(squares)) / static_cast<float>(size) + args.eps);
        const auto normed = [&, offset = args.offset](int c) {
          return load<V>(x + c) * scale * (load<V>(weight + c) + offset);
        };
        SHEAF_UNROLL(4)
        for (int c = first; c < size; c += step) store(y + c, place.template turned<V>(c, normed));
      });
}

/// The backward pass takes a strip of runs at a time: first by runs for their two sums, then by columns,
/// from the cache, so that a thread keeps its columns' share of the weight's gradient.
constexpr int strip_runs = 8;
constexpr int max_team_threads = 256;

struct TeamShape {
  int lanes;
  int groups;
  int teams;
};

TeamShape team_shape(const Device& device, Index size) {
  if (exec_is_host) return {1, 1, static_cast<int>(device.concurrency())};
  const Index packets = ceil_div(size, packet_size);
  const int threads =
      static_cast<int>(std::clamp<Index>(std::bit_ceil<std::uint64_t>(packets), 32, max_team_threads));
  const int lanes = threads / strip_runs;
  return {lanes, strip_runs, static_cast<int>(device.concurrency() / 2 / threads)};
}

template <bool Heads, class T, class V>
void backward(T, V, const Device& device, const NormArgs& args, const NormGrads& grads) {
  const Runs<const T> runs(args.x, args.size);
  const auto d_out = grads.out.as<const T>();
  const auto d_x = grads.x.as<T>();
  const auto angles = args.angles.as<const float>();
  const Index run_count = runs.count();
  const TeamShape shape = team_shape(device, args.size);
  const Index per_team = round_up(ceil_div(run_count, shape.teams), strip_runs);
  const auto teams = static_cast<int>(ceil_div(run_count, per_team));
  constexpr std::size_t scratch_bytes = sizeof(float) * 2 * strip_runs;
  Kokkos::TeamPolicy<Exec, Kokkos::LaunchBounds<max_team_threads, 4>> policy(exec_of(device), teams,
                                                                             shape.groups, shape.lanes);
  Kokkos::parallel_for(
      "Sheaf::Norm::backward", policy.set_scratch_size(0, Kokkos::PerTeam(scratch_bytes)),
      KOKKOS_LAMBDA(const Team& team) {
        const Lanes lanes(team, shape.lanes);
        auto* const scales = static_cast<float*>(team.team_shmem().get_shmem(scratch_bytes));
        float* const pulls = scales + strip_runs;
        const int size = runs.size;
        const int column_step = team.team_size() * lanes.count() * width_of<V>;
        const int own_column = (team.team_rank() * lanes.count() + lanes.index()) * width_of<V>;
        float* const partial = grads.partials + Index{team.league_rank()} * size;
        const Index begin = team.league_rank() * per_team;
        const Index end = Kokkos::min(begin + per_team, run_count);
        const auto factor = [weight = args.weight, offset = args.offset](int c) {
          return load<V>(weight + c) + offset;
        };
        const auto gradient = [&](const Place<Heads>& place, int c) {
          return place.template turned<V>(c, [&](int i) { return load<V>(place.in(d_out) + i); });
        };
        // A thread with one column keeps its sum in registers from strip to strip.
        const bool one_column = column_step >= size;
        V d_weight{};

        for (Index strip = begin; strip < end; strip += strip_runs) {
          const int count = static_cast<int>(Kokkos::min<Index>(strip_runs, end - strip));
          for (int i = team.team_rank(); i < count; i += team.team_size()) {
            const Place<Heads> place(runs, strip + i, angles, -1.0F);
            V squares{};
            V along{};
            SHEAF_UNROLL(4)
            for (int c = lanes.index() * width_of<V>; c < size; c += lanes.count() * width_of<V>) {
              const V x = load<V>(place.in(runs.matrix) + c);
              squares += x * x;
              along += gradient(place, c) * factor(c) * x;
            }
            const float scale =
                Kokkos::rsqrt(lanes.sum(sum_of(squares)) / static_cast<float>(size) + args.eps);
            const float pull = lanes.sum(sum_of(along)) * scale * scale / static_cast<float>(size);
            if (lanes.index() == 0) {
              scales[i] = scale;
              pulls[i] = pull;
            }
          }
          team.team_barrier();
          for (int c = own_column; c < size; c += column_step) {
            if (!one_column) d_weight = strip == begin ? V{} : load<V>(partial + c);
            const V weight = factor(c);
            for (int i = 0; i < count; ++i) {
              const Place<Heads> place(runs, strip + i, angles, -1.0F);
              const V residual = grads.add_to_x ? load<V>(place.in(d_x) + c) : V{};
              const V x = load<V>(place.in(runs.matrix) + c);
              const V grad = gradient(place, c);
              d_weight += grad * x * scales[i];
              store(place.in(d_x) + c, (grad * weight - x * pulls[i]) * scales[i] + residual);
            }
            if (!one_column || strip + strip_runs >= end) store(partial + c, d_weight);
          }
          team.team_barrier();
        }
      });
  sum_rows(device, {grads.partials, DType::f32, teams, args.size, args.size}, grads.weight, grads.accumulate);
}

/// Calls `function(heads, t, v)` with the kernel's compile-time choices.
template <class Function>
void with_variant(const NormArgs& args, bool packets, Function function) {
  with_values(args.x.type, packets && rotates_packets(args.size, args.angles), [&](auto t, auto v) {
    args.angles || args.x.cols != args.size ? function(std::true_type{}, t, v)
                                            : function(std::false_type{}, t, v);
  });
}

}  // namespace

void rms_norm(const Device& device, const NormArgs& args, const Matrix& out) {
  with_variant(args, holds_packets({args.x, out}),
               [&](auto heads, auto t, auto v) { forward<decltype(heads)::value>(t, v, device, args, out); });
}

Index norm_partials(const Device& device, Index size) { return team_shape(device, size).teams * size; }

void rms_norm_backward(const Device& device, const NormArgs& args, const NormGrads& grads) {
  with_variant(args, holds_packets({args.x, grads.out, grads.x}), [&](auto heads, auto t, auto v) {
    backward<decltype(heads)::value>(t, v, device, args, grads);
  });
}

}  // namespace sheaf
