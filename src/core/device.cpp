#include "core/device.hpp"

#include <cstdlib>
#include <cstring>

#include "core/arena.hpp"
#include "core/borrowed_queue.hpp"
#include "core/error.hpp"
#include "core/runtime.hpp"

namespace sheaf {
namespace {

template <class MemorySpace>
Device::Block allocate_in(const std::string& label, Index bytes) {
  void* raw = Kokkos::kokkos_malloc<MemorySpace>("Sheaf::" + label, bytes + Arena::alignment);
  const Device::Block owner(raw, [](void* block) { Kokkos::kokkos_free<MemorySpace>(block); });
  const auto address = reinterpret_cast<Index>(raw);
  return {owner, static_cast<std::byte*>(raw) + (round_up(address, Arena::alignment) - address)};
}

struct alignas(16) Words {
  std::uint32_t word[4];
};

/// Until a queue has some level-1 scratch, Kokkos 5.0 allocates zero bytes for it at every team launch.
void reserve_team_scratch(const Exec& exec) {
  using Teams = Kokkos::TeamPolicy<Exec>;
  Kokkos::parallel_for("Sheaf::Device::reserve", Teams(exec, 1, 1).set_scratch_size(1, Kokkos::PerTeam(256)),
                       KOKKOS_LAMBDA(const Teams::member_type&){});
}

template <class Unit>
void copy_as(const Exec& exec, void* to, const void* from, Index bytes) {
  auto* const out = static_cast<Unit*>(to);
  const auto* const in = static_cast<const Unit*>(from);
  Kokkos::parallel_for(
      "Sheaf::Device::copy_staged", Range(exec, 0, bytes / Index{sizeof(Unit)}),
      KOKKOS_LAMBDA(Index i) { out[i] = in[i]; });
}

template <class Byte>
auto bytes_at(Byte* data, Index count) {
  return Kokkos::View<Byte*, Exec::memory_space, Kokkos::MemoryUnmanaged>(data, count);
}

}  // namespace

void start_kokkos(int host_threads) {
  if (Kokkos::is_finalized()) fail("Kokkos has been finalized; call Sheaf before Kokkos::finalize");
  if (Kokkos::is_initialized()) return;
  Kokkos::InitializationSettings settings;
  // Kokkos would advise binding threads, which is the job launcher's business.
  settings.set_disable_warnings(true);
  if (host_threads > 0) settings.set_num_threads(host_threads);
  Kokkos::initialize(settings);
  std::atexit([] {
    if (!Kokkos::is_finalized()) Kokkos::finalize();
  });
}

Device::Device() {
  start_kokkos();
  if constexpr (exec_is_host) {
    space_ = std::make_unique<Space>();
  } else {
    // A queue of our own: the default one cannot be captured into a graph.
    space_ = std::make_unique<Space>(Space{Kokkos::Experimental::partition_space(Exec(), 1)[0]});
  }
  reserve_team_scratch(space_->exec);
}

Device::~Device() = default;

std::unique_ptr<Device> device_on(const Exec& exec) {
  auto device = std::make_unique<Device>();
  const_cast<Device::Space&>(device->space()).exec = exec;  // nothing has seen the device's own queue yet
  reserve_team_scratch(exec);
  return device;
}

bool Device::is_host() { return exec_is_host; }

std::string Device::description() { return Exec::name(); }

Index Device::concurrency() const { return space_->exec.concurrency(); }

Device::Block Device::allocate(const std::string& label, Index bytes) const {
  return allocate_in<Exec::memory_space>(label, bytes);
}

Device::Block Device::allocate_staging(const std::string& label, Index bytes) const {
  return allocate_in<Kokkos::SharedHostPinnedSpace>(label, bytes);
}

void Device::copy(void* to, const void* from, Index bytes) const {
  // GPU runtimes find the direction from the addresses.
  Kokkos::deep_copy(space_->exec, bytes_at(static_cast<char*>(to), bytes),
                    bytes_at(static_cast<const char*>(from), bytes));
}

void Device::copy_staged(void* to, const void* from, Index bytes) const {
  const bool wide =
      (reinterpret_cast<Index>(to) | reinterpret_cast<Index>(from) | bytes) % Index{sizeof(Words)} == 0;
  (wide ? copy_as<Words> : copy_as<std::uint32_t>)(space_->exec, to, from, bytes);
}

void Device::fill(void* to, std::uint8_t byte, Index bytes) const {
  constexpr Index per_item = exec_is_host ? 4096 : sizeof(Words);
  auto* const out = static_cast<std::uint8_t*>(to);
  const bool aligned = reinterpret_cast<std::uintptr_t>(to) % sizeof(Words) == 0;
  const std::uint32_t word = byte * 0x01010101U;
  Kokkos::parallel_for(
      "Sheaf::Device::fill", Range(space_->exec, 0, ceil_div(bytes, per_item)), KOKKOS_LAMBDA(Index item) {
        const Index first = item * per_item;
        const Index count = bytes - first < per_item ? bytes - first : per_item;
        if (aligned && count == sizeof(Words)) {
          *reinterpret_cast<Words*>(out + first) = {{word, word, word, word}};
        } else {
          memset(out + first, byte, count);
        }
      });
}

void Device::fence() const { space_->exec.fence("Sheaf::Device::fence"); }

}  // namespace sheaf
