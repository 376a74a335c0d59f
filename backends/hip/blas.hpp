#pragma once

#include <hipblaslt/hipblaslt.h>

#include <array>
#include <map>
#include <optional>

#include "backend/gemm.hpp"
#include "core/device.hpp"

namespace sheaf::hip {

/// Dense GEMMs through hipBLASLt. The algorithm for a shape is the library's first suggestion, never the
/// winner of a timing, so that results repeat from one process to the next.
class Blas {
 public:
  Blas(const Device& device, hipStream_t stream);
  ~Blas();
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;

  /// Returns false, and does nothing, if the library has no algorithm for it.
  bool multiply(const Gemm& product);

 private:
  using Operands = std::array<Matrix, 4>;  ///< b, a, the addend and out

  struct Plan {
    hipblasLtMatmulDesc_t operation = nullptr;
    std::array<hipblasLtMatrixLayout_t, 4> layouts{};
    std::optional<hipblasLtMatmulAlgo_t> algorithm;
  };

  void make_plan(const Gemm& product, const Operands& operands, Plan& plan) const;

  hipStream_t stream_;
  Device::Block workspace_;
  hipblasLtHandle_t handle_ = nullptr;
  std::map<std::array<Index, 18>, Plan> plans_;
};

}  // namespace sheaf::hip
