#pragma once

#include "backend/backend.hpp"
#include "cuda/attention/plan.hpp"
#include "cuda/delta/plan.hpp"
#include "cuda/experts/plan.hpp"
#include "cuda/head/plan.hpp"
#include "cuda/linear/plan.hpp"
#include "kernels/chunked_head.hpp"
#include "kernels/mx/operations.hpp"

namespace sheaf::cuda {

/// What the real backend and the projected one share: every offer. `Self::make(shape, plan)` makes an
/// operation, and `Self::mx_products(shape)` the function that multiplies one's codes in MXFP8.
template <class Self>
class Planner : public Backend {
 public:
  // NOLINTNEXTLINE(bugprone-crtp-constructor-accessibility): a mixin lies between this and the real backend
  Planner(const Device& device, const Gpu& gpu) : Backend(device), gpu_(gpu) {}

  std::string name() const final { return "cuda"; }

  Offer<Attention> attention(const AttentionShape& shape) final { return offer<Attention>(shape); }
  Offer<DeltaMixer> delta_mixer(const DeltaShape& shape) final { return offer<DeltaMixer>(shape); }

  Offer<Experts> experts(const ExpertsShape& shape) final {
    Offer<Experts> scaled;
    // By the ratio of a GB300's products to its memory, so many rows repay the two casts of an expert's
    // weights.
    constexpr Index break_even = 512;
    if (gpu_.has_mxfp8() && shape.usual_choices() >= break_even * shape.experts) {
      const Index bytes = experts::grouped_workspace_bytes(shape.experts, gpu_.multiprocessors);
      scaled = mx::make_experts(
          device(), {"cuda (MXFP8, CUTLASS grouped products)", self().mx_products(shape), bytes}, shape);
    }
    return scaled.operation ? std::move(scaled) : offer<Experts>(shape);
  }

  /// What MXFP8 declines has one scale for each matrix, as on Hopper.
  Offer<Fp8Linear> fp8_linear(const LinearShape& shape) final {
    Offer<Fp8Linear> plain = offer<Fp8Linear>(shape);
    if (!plain.operation || !gpu_.has_mxfp8()) return plain;
    Offer<Fp8Linear> scaled = mx::make_linear(device(), {"cuda (MXFP8)", self().mx_products(shape)}, shape);
    return std::move(scaled.operation ? scaled : plain);
  }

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
  Self& self() { return static_cast<Self&>(*this); }

  template <class Op, class Shape>
  Offer<Op> offer(const Shape& shape) {
    const Plan plan = plan_for(gpu_, shape);
    if (!plan.objection.empty()) return {nullptr, plan.objection};
    return {self().make(shape, plan), {}};
  }

  Gpu gpu_;
};

}  // namespace sheaf::cuda
