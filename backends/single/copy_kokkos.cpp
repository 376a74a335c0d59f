#include <cstring>

#include "core/kokkos.hpp"
#include "single/copy.hpp"

namespace sheaf {
namespace {

struct alignas(16) Words {
  std::uint32_t word[4];
};

}  // namespace

void copy_on_device(const Device& device, void* to, const void* from, Index bytes) {
  if (to == from || bytes == 0) return;
  constexpr Index per_item = exec_is_host ? 65536 : sizeof(Words);
  auto* const out = static_cast<char*>(to);
  const auto* const in = static_cast<const char*>(from);
  const bool aligned =
      (reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from)) % sizeof(Words) == 0;
  Kokkos::parallel_for(
      "Sheaf::Communicator::copy", Range(exec_of(device), 0, ceil_div(bytes, per_item)),
      KOKKOS_LAMBDA(Index item) {
        const Index first = item * per_item;
        const Index count = bytes - first < per_item ? bytes - first : per_item;
        if (!exec_is_host && aligned && count == sizeof(Words)) {
          *reinterpret_cast<Words*>(out + first) = *reinterpret_cast<const Words*>(in + first);
        } else {
          memcpy(out + first, in + first, count);
        }
      });
}

}  // namespace sheaf
