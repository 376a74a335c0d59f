#pragma once

#include <fmt/core.h>

#include <array>
#include <numeric>
#include <string>

#include "core/scalar.hpp"

namespace sheaf {

/// A rank's device memory has a part for each of these. The activations may reach into the gradients.
enum class Owner : std::uint8_t { weights, gradients, moments, activations, scratch, inputs };
inline constexpr std::array owner_names{"weights",     "gradients", "moments",
                                        "activations", "scratch",   "inputs"};
inline constexpr std::size_t owner_count = owner_names.size();

constexpr std::size_t index_of(Owner owner) { return static_cast<std::size_t>(owner); }

/// Such as "1.25 GiB".
inline std::string format_bytes(Index bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? fmt::format("{:.1f} MiB", mebibytes)
                          : fmt::format("{:.2f} GiB", mebibytes / 1024);
}

/// The sizes of the parts. Shared bytes count as gradients.
struct MemoryPlan {
  std::array<Index, owner_count> sizes{};

  Index bytes(Owner owner) const { return sizes.at(index_of(owner)); }
  Index total() const { return std::accumulate(sizes.begin(), sizes.end(), Index{0}); }

  /// The total, and each owner's part.
  std::string describe() const {
    std::string parts;
    for (std::size_t i = 0; i < owner_count; ++i) {
      if (sizes.at(i) > 0)
        parts +=
            fmt::format("{}{} {}", parts.empty() ? "" : ", ", owner_names.at(i), format_bytes(sizes.at(i)));
    }
    return fmt::format("{} ({})", format_bytes(total()), parts);
  }
};

}  // namespace sheaf
