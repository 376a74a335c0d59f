#pragma once

#include "kernels/launch.hpp"

namespace sheaf {

/// Several sums that `Lanes::sum` adds up together, so that their latencies overlap.
template <int Count>
struct Sums {
  float value[Count];

  SHEAF_INLINE float& operator[](int i) { return value[i]; }
  SHEAF_INLINE float operator[](int i) const { return value[i]; }

  SHEAF_INLINE Sums& operator+=(const Sums& other) {
    for (int i = 0; i < Count; ++i) value[i] += other.value[i];
    return *this;
  }
};

}  // namespace sheaf

template <int Count>
struct Kokkos::reduction_identity<sheaf::Sums<Count>> {
  SHEAF_INLINE static sheaf::Sums<Count> sum() { return {}; }
};
