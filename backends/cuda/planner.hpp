#pragma once

#include "backend/backend.hpp"
#include "cuda/attention/plan.hpp"
#include "cuda/delta/plan.hpp"
#include "cuda/experts/plan.hpp"
#include "cuda/head/plan.hpp"
#include "cuda/linear/plan.hpp"
#include "kernels/chunked_head.hpp"

namespace sheaf::cuda {

/// What the real backend and the projected one share: every offer. `Self::make(shape, plan)` makes an
/// operation.
template <class Self>
class Planner : public Backend {
 public:
  // NOLINTNEXTLINE(bugprone-crtp-constructor-accessibility): a mixin lies between this and the real backend
  Planner(const Device& device, const Gpu& gpu) : Backend(device), gpu_(gpu) {}

  std::string name() const final { return "cuda"; }

  Offer<Attention> attention(const AttentionShape& shape) final { return offer<Attention>(shape); }
  Offer<DeltaMixer> delta_mixer(const DeltaShape& shape) final { return offer<DeltaMixer>(shape); }
  Offer<Experts> experts(const ExpertsShape& shape) final { return offer<Experts>(shape); }
  Offer<Fp8Linear> fp8_linear(const LinearShape& shape) final { return offer<Fp8Linear>(shape); }

  Index fp8_bytes(Index rows, Index cols) const final {
    Arena counter;
    fp8::Copies::lay_out(fp8::Format::e4m3, rows, cols, &counter, nullptr);
    return counter.peak();
  }

  /// Takes any shape: the head that every backend has runs its GEMMs through `multiply`.
  Offer<Head> head(const HeadShape& shape) final {
    Offer<Head> own = offer<Head>(shape);
    return {own.operation ? std::move(own.operation) : make_chunked_head(*this, shape), {}};
  }

 private:
  template <class Op, class Shape>
  Offer<Op> offer(const Shape& shape) {
    const Plan plan = plan_for(gpu_, shape);
    if (!plan.objection.empty()) return {nullptr, plan.objection};
    return {static_cast<Self&>(*this).make(shape, plan), {}};
  }

  Gpu gpu_;
};

}  // namespace sheaf::cuda
