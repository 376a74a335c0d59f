#pragma once

#include <functional>

#include "backend/experts.hpp"
#include "backend/fp8_linear.hpp"
#include "kernels/mx/codes.hpp"

// Linear layers and experts in MXFP8. Blackwell and its emulation differ only in who multiplies the codes.

namespace sheaf::mx {

struct Multiplier {
  std::string name;  ///< of the operation
  std::function<void(const Gemm&, void* scratch)> multiply;
  // Its scratch memory.
  Index fixed_bytes = 0;
  Index bytes_per_code = 0;
};

/// Both decline a frozen weight, which would need as many bytes in its two copies as in bf16.
Offer<Fp8Linear> make_linear(const Device& device, Multiplier multiplier, const LinearShape& shape);
Offer<Experts> make_experts(const Device& device, Multiplier multiplier, const ExpertsShape& shape);

}  // namespace sheaf::mx
