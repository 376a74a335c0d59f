#include "check/self_test.hpp"

#include <fmt/core.h>

#include <map>
#include <type_traits>

#include "check/attention.hpp"
#include "check/delta.hpp"
#include "check/experts.hpp"
#include "check/linear.hpp"
#include "check/trial.hpp"

namespace sheaf::check {
namespace {

bool is_sharded(const AttentionShape& shape) { return shape.query_slots != shape.key_slots; }

/// The model's own heads. With so many slots, a library that needs memory for every slot's longest document
/// runs out of it here, and not in the run.
AttentionProblem sample_of(const AttentionShape& shape) {
  std::vector<Index> lengths{0, 1, 63, 0, 300, 64, 129, 2};
  lengths.resize(128);
  return is_sharded(shape) ? shard_of(shape, lengths, 601) : whole_documents(shape, lengths, 3, 601);
}

/// Several tiles each way, and an idle expert. The kernels are the same for any size.
ExpertsProblem sample_of(const ExpertsShape& shape, bool in_fp8) {
  const ExpertsShape sizes{shape.type, 5, 2, in_fp8 ? 384 : 328, in_fp8 ? 320 : 136, 600};
  return {sizes, pieces_of({200, 0, 390}, 3), {10, 0, 1, 0.1F, 3}};
}

/// An operation takes fp8 only if it is made for enough rows to gain from it.
constexpr Index gaining_rows = 8192;

template <class Run, class Op, class Problem>
std::string fault_in(Backend& backend, Op& operation, const Problem& problem,
                     const std::vector<Tensor>& expected, double bound) {
  try {
    return hold<Run>(backend, operation, problem, expected, bound).fault;
  } catch (const std::exception& error) {
    backend.device().fence();  // throws if the fault has left the device unusable
    return error.what();
  }
}

class SelfTested final : public Backend {
 public:
  SelfTested(std::unique_ptr<Backend> fast, std::unique_ptr<Backend> tested)
      : Backend(fast->device()), fast_(std::move(fast)), tested_(std::move(tested)) {}

  Offer<Attention> attention(const AttentionShape& shape) override {
    const std::string kind = fmt::format("attention {} {} {} {} {}", shape.query_heads, shape.kv_heads,
                                         shape.head_size, shape.causal, is_sharded(shape));
    return choose(&Backend::attention, shape, kind, [&](const Attention& tried) {
      const AttentionProblem problem = sample_of(shape);
      return fault_of<AttentionRun>(tried, fast_->attention(problem.shape), tested_->attention(problem.shape),
                                    problem, attention_bound(shape.type));
    });
  }

  Offer<Experts> experts(const ExpertsShape& shape) override {
    return choose(&Backend::experts, shape, "experts", [&](const Experts& tried) {
      const bool in_fp8 = tried.runs_in_fp8();
      const ExpertsProblem problem = sample_of(shape, in_fp8);
      ExpertsShape made_for = problem.shape;
      made_for.fp8 = in_fp8;
      if (in_fp8) made_for.rows = gaining_rows;
      return fault_of<ExpertsRun>(tried, fast_->experts(made_for), tested_->experts(problem.shape), problem,
                                  in_fp8 ? fp8_experts_bound() : experts_bound(shape.type));
    });
  }

  Offer<Fp8Linear> fp8_linear(const LinearShape& shape) override {
    return choose(&Backend::fp8_linear, shape, "linear", [&](const Fp8Linear& tried) {
      const LinearProblem problem({{1296, 1168, 333}, DType::bf16});
      return fault_of<LinearRun>(tried, fast_->fp8_linear({1296, 1168, gaining_rows}),
                                 {make_plain_linear(*tested_)}, problem, fp8_forward_error);
    });
  }

  std::string name() const override { return fast_->name(); }
  Hardware hardware() const override { return fast_->hardware(); }
  void multiply(const Gemm& product) override { fast_->multiply(product); }
  bool multiply_fused(const Gemm& gemm, const Epilogue& epilogue) override {
    return fast_->multiply_fused(gemm, epilogue);
  }
  Index fp8_bytes(Index rows, Index cols) const override { return fast_->fp8_bytes(rows, cols); }
  void hold_in_fp8(const Matrix& weight, void* codes) override { fast_->hold_in_fp8(weight, codes); }
  Offer<DeltaMixer> delta_mixer(const DeltaShape& shape) override { return fast_->delta_mixer(shape); }
  Offer<Head> head(const HeadShape& shape) override { return fast_->head(shape); }
  std::unique_ptr<Marker> marker() override { return fast_->marker(); }
  bool can_capture() const override { return fast_->can_capture(); }

  std::unique_ptr<Graph> capture(const std::function<void()>& enqueue) override {
    return fast_->capture(enqueue);
  }

 private:
  /// Shapes of one `kind` share their trial, which returns a fault.
  template <class Op, class Shape, class Trial>
  Offer<Op> choose(Offer<Op> (Backend::*make)(const Shape&), const Shape& shape, const std::string& kind,
                   const Trial& trial) {
    Offer<Op> offer = (*fast_.*make)(shape);
    Offer<Op> fallback = (*tested_.*make)(shape);
    if (!offer.operation || !fallback.operation) return offer;
    const std::string path = offer.operation->name();
    if (path == fallback.operation->name()) return offer;
    const std::string key = fmt::format("{} {}", kind, path);
    if (!faults_.contains(key)) faults_[key] = trial(*offer.operation);
    if (faults_[key].empty()) return offer;
    return {std::move(fallback.operation), fmt::format("{} failed its self-test: {}", path, faults_[key])};
  }

  template <class Run, class Op, class Problem>
  std::string fault_of(const Op& tried, const Offer<Op>& small, const Offer<Op>& reference,
                       const Problem& problem, double bound) {
    if (!small.operation || small.operation->name() != tried.name())
      return "the small problem takes another path";
    const auto expected = results_of<Run>(device(), *reference.operation, problem);
    return fault_in<Run>(*fast_, *small.operation, problem, expected, bound);
  }

  std::unique_ptr<Backend> fast_;
  std::unique_ptr<Backend> tested_;
  std::map<std::string, std::string> faults_;
};

}  // namespace

std::unique_ptr<Backend> with_self_test(std::unique_ptr<Backend> fast, std::unique_ptr<Backend> tested) {
  return std::make_unique<SelfTested>(std::move(fast), std::move(tested));
}

std::string fault_of_operations(Backend& fast, Backend& tested) {
  std::string fault;
  const auto try_out = [&]<class Run>(std::type_identity<Run>, auto problem, double (*bound)(DType),
                                      auto make) {
    const auto expected = results_of<Run>(tested.device(), *make(tested, problem.shape), problem);
    for (const DType type : {DType::f32, DType::bf16}) {
      problem.shape.type = type;
      if (fault.empty())
        fault = fault_in<Run>(fast, *make(fast, problem.shape), problem, expected, bound(type));
    }
  };
  // More than a tile each way, and no whole number of them.
  try_out(std::type_identity<LinearRun>{}, LinearProblem({{200, 328, 139}, DType::f32}), linear_bound,
          [](Backend& backend, const auto&) { return make_plain_linear(backend); });
  try_out(std::type_identity<AttentionRun>{}, sample_of(AttentionShape{DType::f32, 2, 1, 72}),
          attention_bound,
          [](Backend& backend, const auto& shape) { return backend.attention(shape).operation; });
  try_out(std::type_identity<DeltaRun>{}, DeltaProblem({DType::f32, 1, 2, 64, 64}, pieces_of({3, 0, 200}, 1)),
          delta_bound,
          [](Backend& backend, const auto& shape) { return backend.delta_mixer(shape).operation; });
  try_out(std::type_identity<ExpertsRun>{}, sample_of(ExpertsShape{}, false), experts_bound,
          [](Backend& backend, const auto& shape) { return backend.experts(shape).operation; });
  return fault;
}

}  // namespace sheaf::check
