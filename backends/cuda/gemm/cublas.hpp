#pragma once

#include <memory>

#include "backend/gemm.hpp"
#include "core/device.hpp"
#include "cuda/context.hpp"
#include "cuda/quant/codes.hpp"
#include "kernels/mx/codes.hpp"

namespace sheaf::cuda {

/// Dense GEMMs through cuBLASLt. The algorithm for a shape is the library's first suggestion, never
/// the winner of a timing, so that results repeat from one process to the next.
class Cublas {
 public:
  Cublas(const Device& device, const Context& context);
  ~Cublas();

  void multiply(const Gemm& product);
  void multiply(const fp8::Gemm& product);
  /// A dense one, on Blackwell.
  void multiply(const mx::Gemm& product);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace sheaf::cuda
