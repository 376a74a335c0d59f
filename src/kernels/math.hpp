#pragma once

#include <cmath>

#include "kernels/packet.hpp"

namespace sheaf {

#ifdef SHEAF_GPU_COMPILER

SHEAF_INLINE float exp_of(float x) { return approximate_exp(x); }
SHEAF_INLINE float inverse_of(float x) { return approximate_inverse(x); }
SHEAF_INLINE float sigmoid(float x) { return inverse_of(1.0F + exp_of(-x)); }

SHEAF_INLINE Packet exp_of(const Packet& x) {
  return make_packet([&](int i) { return exp_of(x[i]); });
}

SHEAF_INLINE Packet sigmoid(const Packet& x) {
  return make_packet([&](int i) { return sigmoid(x[i]); });
}

#else

/// Within two units in the last place, and without a branch or a call, so that loops over it vectorise.
/// It is 0 below -87 and saturates at exp(88). The range is reduced as by Cody and Waite (1980).
template <class V>
SHEAF_INLINE V exp_of(V x) {
  using Bits = std::conditional_t<width_of<V> == 1, std::uint32_t, PacketBits>;
  constexpr float rounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  const V bounded = x > 88.0F ? 88.0F : x;
  const V shifted = bounded * 1.44269504F + rounder;
  const V power = shifted - rounder;
  const V r = bounded - power * 0.693359375F + power * 2.12194440e-4F;  // ln 2 in two parts
  V series = r * (1.0F / 5040) + 1.0F / 720;
  series = series * r + 1.0F / 120;
  series = series * r + 1.0F / 24;
  series = series * r + 1.0F / 6;
  series = series * r + 0.5F;
  series = (series * r + 1.0F) * r + 1.0F;
  const V scaled = series * bits_as<V>((bits_as<Bits>(shifted) + 127U) << 23);
  return x < -87.0F ? 0.0F : scaled;
}

SHEAF_INLINE float inverse_of(float x) { return 1.0F / x; }

template <class V>
SHEAF_INLINE V sigmoid(V x) {
  return 1.0F / (1.0F + exp_of(-x));
}

#endif

template <class V>
SHEAF_INLINE V silu(const V& x) {
  return x * sigmoid(x);
}

/// The derivative of SiLU at `x`, given `s = sigmoid(x)`.
template <class V>
SHEAF_INLINE V silu_slope(const V& x, const V& s) {
  return s * (1.0F + x * (1.0F - s));
}

}  // namespace sheaf
