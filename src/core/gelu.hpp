#pragma once

#include "core/scalar.hpp"

namespace sheaf {

/// GELU (Hendrycks and Gimpel, arXiv:1606.08415) is x × Φ(x), for the normal distribution or its
/// approximation by tanh.
template <class V>
struct Distribution {
  V below;    ///< Φ
  V density;  ///< Φ′
};

/// (1 + tanh u) / 2 is the sigmoid of 2u, so Φ is that of `logit(x)`.
struct TanhDistribution {
  static constexpr float slope = 1.59576912F;
  static constexpr float cubic = 0.044715F * slope;

  template <class V>
  SHEAF_INLINE static V logit(const V& x) {
    return x * (float{slope} + float{cubic} * x * x);
  }

  template <class V>
  SHEAF_INLINE static Distribution<V> at(const V& x, const V& below) {
    return {below, below * (1.0F - below) * (float{slope} + 3 * cubic * x * x)};
  }
};

}  // namespace sheaf
