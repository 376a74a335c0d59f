#include "kernels/stand_in.hpp"

#include "core/device_clock.hpp"
#include "core/error.hpp"
#include "core/random.hpp"
#include "kernels/launch.hpp"

namespace sheaf {
namespace {

/// Few enough to be a kernel's argument, which a graph holds.
struct Movements {
  static constexpr int most = 8;
  Movement all[most];
  int count = 0;
};

struct alignas(16) Words {
  std::uint32_t word[4];
};

/// A few multiprocessors reach a link's rate only with many loads in flight.
template <class Word>
SHEAF_INLINE void move_as(const Movement& movement, Index thread, Index threads) {
  constexpr int at_once = 8;
  auto* const to = static_cast<Word*>(movement.to);
  const auto* const from = static_cast<const Word*>(movement.from);
  const Index count = movement.bytes / Index{sizeof(Word)};
  const Index period = movement.period / Index{sizeof(Word)};
  const Index step = threads % period;
  Index source = thread % period;
  for (Index first = thread; first < count; first += at_once * threads) {
    Word words[at_once];
    SHEAF_UNROLL(8)
    for (int i = 0; i < at_once; ++i) {
      words[i] = from[source];
      source += source + step < period ? step : step - period;
    }
    SHEAF_UNROLL(8)
    for (int i = 0; i < at_once; ++i) {
      if (first + i * threads < count) to[first + i * threads] = words[i];
    }
  }
}

SHEAF_INLINE void make_movement(const Movement& movement, Index thread, Index threads) {
  const auto bits = reinterpret_cast<std::uintptr_t>(movement.to) |
                    reinterpret_cast<std::uintptr_t>(movement.from) |
                    static_cast<std::uintptr_t>(movement.bytes | movement.period);
  if (bits % sizeof(Words) == 0) {
    move_as<Words>(movement, thread, threads);
  } else if (bits % sizeof(std::uint32_t) == 0) {
    move_as<std::uint32_t>(movement, thread, threads);
  } else {
    move_as<std::uint8_t>(movement, thread, threads);
  }
}

void launch_message(const Device& device, const Movements& movements, Index multiprocessors,
                    Index nanoseconds) {
  constexpr int threads = exec_is_host ? 1 : 512;
  // With scratch memory, as NCCL's kernels have, a block leaves a product no room beside it.
  const League league{exec_is_host ? 1 : multiprocessors, threads, 1, exec_is_host ? 0U : 32U << 10};
  for_teams<Kokkos::LaunchBounds<threads, 1>>(
      device, "Sheaf::StandIn::message", league, KOKKOS_LAMBDA(const Team& team) {
        const Index start = nanoseconds_now();
        const Index thread = Index{team.league_rank()} * team.team_size() + team.team_rank();
        for (int i = 0; i < movements.count; ++i)
          make_movement(movements.all[i], thread, Index{team.league_size()} * team.team_size());
        if (team.team_rank() == 0) {
          while (nanoseconds_now() - start < nanoseconds) {
          }
        }
        team.team_barrier();
      });
}

template <class T>
void scale(const Device& device, T* values, Index count, int ranks) {
  const auto view = view_of(values, count);
  for_each(device, "Sheaf::StandIn::sum", count, KOKKOS_LAMBDA(Index i) { view(i) *= ranks; });
}

}  // namespace

void pass_message(const Device& device, std::span<const Movement> movements, Index multiprocessors,
                  double seconds) {
  if (device.is_absent()) return;
  if (!has_device_clock) reject_input("the links of absent ranks can be timed only on CPUs and NVIDIA GPUs");
  double all_bytes = 0;
  for (const Movement& movement : movements) all_bytes += static_cast<double>(movement.bytes);
  Movements some;
  double bytes = 0;
  const auto launch = [&] {
    launch_message(device, some, multiprocessors, static_cast<Index>(1e9 * seconds * bytes / all_bytes));
    some.count = 0;
    bytes = 0;
  };
  for (const Movement& movement : movements) {
    if (movement.bytes == 0) continue;
    some.all[some.count++] = movement;
    bytes += static_cast<double>(movement.bytes);
    if (some.count == Movements::most) launch();
  }
  if (some.count > 0) launch();
}

void scale_values(const Device& device, double* values, Index count, int ranks) {
  scale(device, values, count, ranks);
}

void scale_values(const Device& device, std::int32_t* values, Index count, int ranks) {
  scale(device, values, count, ranks);
}

void force_choices(const Device& device, const Choices& choices, Index rows, const ForcedRouting& routing,
                   Index layer) {
  const auto chosen = view_of(choices.expert, rows * routing.top_k);
  const Random random(layer);
  const auto top_k = static_cast<int>(routing.top_k);
  const auto own = static_cast<int>(routing.experts / routing.ranks);
  const auto others = static_cast<int>(routing.experts) - own;
  const float share = routing.load / static_cast<float>(routing.ranks);
  for_each(
      device, "Sheaf::StandIn::route", rows, KOKKOS_LAMBDA(Index row) {
        const Index first = row * top_k;
        if (chosen(first) < 0) return;
        int own_taken = 0;
        for (int k = 0; k < top_k; ++k) {
          const bool is_own =
              own_taken < own && (k - own_taken == others || random.uniform(2 * (first + k)) < share);
          own_taken += is_own ? 1 : 0;
          const int start = is_own ? 0 : own;
          const int count = is_own ? own : others;
          auto place = static_cast<int>(static_cast<std::uint32_t>(random.bits(2 * (first + k) + 1)) % count);
          // The next one that this row has not chosen yet.
          for (int earlier = 0; earlier < k;) {
            const bool is_taken = chosen(first + earlier) == start + place;
            place = is_taken ? (place + 1) % count : place;
            earlier = is_taken ? 0 : earlier + 1;
          }
          chosen(first + k) = start + place;
        }
      });
}

}  // namespace sheaf
