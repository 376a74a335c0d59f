#pragma once

#include <string>

#include "core/error.hpp"
#include "cuda/gpu.hpp"

// Each operation's folder has a `plan.hpp`, with its buffers and a function `plan_for(gpu, shape)`. Those
// headers include nothing of CUDA, so `sheaf plan --gpu` uses them in any build. docs/gb300.md has a table of
// their choices.

namespace sheaf::cuda {

/// Whose tensor-core kernels run: ours, or those of cuDNN, CUTLASS or cuBLASLt, which can use `tcgen05`.
enum class Path : std::uint8_t { own, library_forward, library };

/// How an operation runs a shape on a GPU.
struct Plan {
  std::string objection;  ///< why it cannot; empty if it can
  Path path = Path::own;
  bool fp8 = false;
  std::string name;
  Index saved_bytes = 0;
  Index scratch_bytes = 0;
  Index pooled_bytes = 0;  ///< of the experts
};

/// The part of an `Operation` that its plan answers.
template <class Op>
class Planned : public Op {
 public:
  explicit Planned(Plan plan) : plan_(std::move(plan)) {}

  std::string name() const final { return plan_.name; }
  Index saved_bytes() const final { return plan_.saved_bytes; }
  Index scratch_bytes() const final { return plan_.scratch_bytes; }
  bool runs_in_fp8() const final { return plan_.fp8; }

 protected:
  const Plan plan_;
};

}  // namespace sheaf::cuda
