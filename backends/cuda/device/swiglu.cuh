#pragma once

#include "core/clamped_swiglu.hpp"
#include "cuda/device/fast_exp.cuh"

// SwiGLU and its derivative, for one value in a GEMM's epilogue.

namespace sheaf::cuda {

__device__ __forceinline__ float sigmoid(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + fast_exp(-value)));
  return result;
}

/// The activation is g × sigmoid(alpha × g) × u. The plain SwiGLU has no clamps, and alpha is 1.
template <bool Clamps>
struct Factors {
  float g;
  float u;
  float steep;  ///< alpha × g
  bool gate_is_free = true;
  bool up_is_free = true;

  __device__ __forceinline__ Factors(ClampedSwiglu kind, float gate, float up) : g(gate), u(up), steep(gate) {
    if constexpr (Clamps) {
      gate_is_free = !(gate > kind.limit);  // a NaN stays one
      up_is_free = !(fabsf(up) > kind.limit);
      g = gate_is_free ? gate : kind.limit;
      u = (up_is_free ? up : copysignf(kind.limit, up)) + 1;
      steep = kind.alpha * g;
    }
  }

  __device__ __forceinline__ float activation() const { return g * sigmoid(steep) * u; }
};

struct SwigluGradient {
  float activation;
  float gate_grad;
  float up_grad;
};

/// Of `prob` times the activation.
template <bool Clamps>
__device__ __forceinline__ SwigluGradient differentiate(Factors<Clamps> f, float grad, float prob,
                                                        float& prob_grad) {
  const float open = sigmoid(f.steep);
  const float silu = f.g * open;
  const float weighted_up = f.u * prob;
  const float grad_silu = grad * silu;
  prob_grad = fmaf(grad_silu, f.u, prob_grad);
  return {silu * weighted_up, f.gate_is_free ? grad * weighted_up * fmaf(f.steep * open, 1 - open, open) : 0,
          f.up_is_free ? grad_silu * prob : 0};
}

}  // namespace sheaf::cuda
