#pragma once

#include "cuda/device/typed_matrix.hpp"
#include "cuda/experts/kernels.hpp"

namespace sheaf::cuda::experts {

/// A `Bias` for kernels.
struct BiasRows {
  MatrixOf<float> values;
  int first;
  const float* prob;

  explicit BiasRows(const Bias& bias)
      : values(typed<float>(bias.values)), first(static_cast<int>(bias.first)), prob(bias.prob) {}

  __device__ __forceinline__ bool covers(int output) const {
    return static_cast<unsigned>(output - first) < static_cast<unsigned>(values.cols);
  }
  __device__ __forceinline__ float& place(int expert, int output) const {
    return values(expert, output - first);
  }
  __device__ __forceinline__ float value(int expert, int output) const {
    return covers(output) ? __ldg(&place(expert, output)) : 0.0F;
  }
  __device__ __forceinline__ float weight(int slot) const {
    return prob != nullptr ? __ldg(prob + slot) : 1.0F;
  }
};

}  // namespace sheaf::cuda::experts
