#pragma once

#include "cuda/gemm/outbox.cuh"

namespace sheaf::cuda::gemm {

/// An epilogue that multiplies the sums by the scales of two fp8 factors, and passes them on.
template <class Epilogue>
struct Scaled {
  static constexpr int pieces = Epilogue::pieces;

  struct Held {
    typename Epilogue::Held inner;
    float scale;
  };

  Epilogue inner;
  const float* left_scale;
  const float* right_scale;

  __device__ __forceinline__ void prepare(Held& held, Place place, Outbox outbox) const {
    inner.prepare(held.inner, place, outbox);
    held.scale = *left_scale * *right_scale;
  }

  __device__ __forceinline__ void hold(Held& held, const Sums& sums, Place place, Outbox outbox) const {
    Sums scaled;
#pragma unroll
    for (int i = 0; i < Sums::size; ++i) scaled.value[i] = sums.value[i] * held.scale;
    inner.hold(held.inner, scaled, place, outbox);
  }

  __device__ __forceinline__ void finish(int piece, Held& held, Place place, Outbox outbox) const {
    inner.finish(piece, held.inner, place, outbox);
  }
};

}  // namespace sheaf::cuda::gemm
