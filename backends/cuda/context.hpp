#pragma once

#include <cuda_runtime_api.h>

#include <sheaf/error.hpp>
#include <string>

#include "cuda/device/typed_matrix.hpp"
#include "cuda/gpu.hpp"

namespace sheaf::cuda {

/// What a launch needs, without Kokkos.
struct Context : Gpu {
  cudaStream_t stream = nullptr;
};

inline void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) throw Error(std::string(what) + ": " + cudaGetErrorString(status));
}

/// For kernels with 16-byte accesses.
inline bool is_aligned(const Matrix& matrix) {
  return reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0 &&
         matrix.stride * size_of(matrix.type) % 16 == 0;
}

inline void require_aligned(const Matrix& matrix, const char* name) {
  if (!is_aligned(matrix)) {
    throw Error(std::string(name) + ": the cuda backend needs rows that start on 16-byte boundaries");
  }
}

/// Enqueues zeros for the matrix, if it has any values.
inline void clear(const Context& context, const Matrix& matrix) {
  if (!matrix || matrix.rows == 0) return;
  const Index size = size_of(matrix.type);
  check(cudaMemset2DAsync(matrix.data, matrix.stride * size, 0, matrix.cols * size, matrix.rows,
                          context.stream),
        "clearing a gradient");
}

}  // namespace sheaf::cuda
