#pragma once

#include "backend/backend.hpp"
#include "cuda/context.hpp"
#include "cuda/gemm/cublas.hpp"
#include "cuda/plan.hpp"

namespace sheaf::cuda {

/// What a backend lends to its operations.
struct Runtime {
  const Device& device;
  Context context;
  Cublas cublas{device, context};
};

template <class Op, class Shape>
class CudaOperation : public Planned<Op> {
 public:
  CudaOperation(Runtime& runtime, const Shape& shape, const Plan& plan)
      : Planned<Op>(plan),
        device_(runtime.device),
        context_(runtime.context),
        cublas_(runtime.cublas),
        shape_(shape) {}

 protected:
  const Device& device_;
  const Context context_;
  Cublas& cublas_;
  const Shape shape_;
};

/// Leaves room for the messages that the experts' GEMMs may run beside.
inline Context context_for(Context context, const ExpertsShape& shape) {
  if (shape.beside_messages && context.multiprocessors > 2 * message_multiprocessors)
    context.multiprocessors -= message_multiprocessors;
  return context;
}

// Each is in its operation's folder, and takes a plan without an objection.
std::unique_ptr<Attention> make_operation(Runtime& runtime, const AttentionShape& shape, const Plan& plan);
std::unique_ptr<DeltaMixer> make_operation(Runtime& runtime, const DeltaShape& shape, const Plan& plan);
std::unique_ptr<Experts> make_operation(Runtime& runtime, const ExpertsShape& shape, const Plan& plan);
std::unique_ptr<Head> make_operation(Runtime& runtime, const HeadShape& shape, const Plan& plan);
std::unique_ptr<Fp8Linear> make_operation(Runtime& runtime, const LinearShape& shape, const Plan& plan);

}  // namespace sheaf::cuda
