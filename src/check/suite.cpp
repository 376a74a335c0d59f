#include "check/suite.hpp"

#include <fmt/core.h>

#include <limits>

#include "check/attention.hpp"
#include "check/delta.hpp"
#include "check/experts.hpp"
#include "check/head.hpp"
#include "check/linear.hpp"

namespace sheaf::check {
namespace {

/// Operations choose their kernels by the rows that they are made for, so use a real microbatch's count.
constexpr Index real_rows = 16384;

class Suite {
 public:
  Suite(Backend& backend, Backend& reference, const std::function<void(const Finding&)>& report)
      : backend_(backend), reference_(reference), report_(report) {}

  void products(const LinearShape& shape) {
    LinearProblem problem({shape, DType::f32});
    begin<LinearRun>("products", fmt::format("{} to {}", shape.inputs, shape.outputs),
                     *make_plain_linear(reference_), problem);
    in_both_types<LinearRun>(problem, linear_bound,
                             [&] { return Offer<Fp8Linear>{make_plain_linear(backend_)}; });
    in_fp8<LinearRun>(problem, fp8_gradient_error,
                      [&] { return backend_.fp8_linear({shape.inputs, shape.outputs, real_rows}); });
  }

  void attention(AttentionProblem problem) {
    const AttentionShape& shape = problem.shape;
    const char* kind = !shape.causal           ? ", not causal"
                       : !problem.one_table    ? ", sharded"
                       : shape.index.heads > 0 ? ", sparse"
                       : shape.sinks           ? ", window, sinks"
                                               : "";
    begin<AttentionRun>(
        "attention",
        fmt::format("{}/{} heads of {}{}", shape.query_heads, shape.kv_heads, shape.head_size, kind),
        *reference_.attention(shape).operation, problem);
    in_both_types<AttentionRun>(problem, attention_bound, [&] { return backend_.attention(shape); });
  }

  void delta_mixer(DeltaProblem problem) {
    const DeltaShape& shape = problem.shape;
    begin<DeltaRun>("delta mixer",
                    fmt::format("{}/{} heads of {}", shape.key_heads, shape.value_heads, shape.key_size),
                    *reference_.delta_mixer(shape).operation, problem);
    in_both_types<DeltaRun>(problem, delta_bound, [&] { return backend_.delta_mixer(shape); });
  }

  /// The loads are uneven, and the first expert is idle.
  void experts(const ExpertsShape& sizes) {
    std::vector<float> appeal(sizes.experts);
    for (Index e = 1; e < sizes.experts; ++e) appeal[e] = static_cast<float>(1 + e * e % 11);
    ExpertsProblem problem(sizes, pieces_of({sizes.rows / 3, 0, sizes.rows / 2}, 3), appeal);
    begin<ExpertsRun>("experts",
                      fmt::format("{} of {}, {} by {}{}", sizes.top_k, sizes.experts, sizes.hidden,
                                  sizes.width, sizes.biases ? ", biases" : ""),
                      *reference_.experts(sizes).operation, problem);
    in_both_types<ExpertsRun>(problem, experts_bound, [&] { return backend_.experts(problem.shape); });
    in_fp8<ExpertsRun>(problem, fp8_experts_bound(),
                       [&] { return backend_.experts(for_fp8(problem.shape)); });
  }

  void head(const HeadShape& sizes) {
    HeadProblem problem(sizes);
    begin<HeadRun>("head", fmt::format("{} to {}", sizes.hidden, sizes.vocabulary),
                   *reference_.head(sizes).operation, problem);
    in_both_types<HeadRun>(problem, head_bound, [&] { return backend_.head(problem.shape); });
    in_fp8<HeadRun>(problem, fp8_gradient_error, [&] { return backend_.head(for_fp8(problem.shape)); });
  }

 private:
  template <class Shape>
  static Shape for_fp8(Shape shape) {
    shape.rows = real_rows;
    shape.fp8 = true;
    return shape;
  }

  template <class Run, class Op, class Problem>
  void begin(const char* operation, const std::string& shape, Op& reference, const Problem& in_fp32) {
    subject_ = {operation, shape};
    expected_ = results_of<Run>(reference_.device(), reference, in_fp32);
  }

  /// Leaves the problem in bf16.
  template <class Run, class Problem, class Make>
  void in_both_types(Problem& problem, double (*bound)(DType), Make make) {
    for (const DType type : {DType::f32, DType::bf16}) {
      problem.shape.type = type;
      try_offer<Run>(std::string(name_of(type)), make(), problem, bound(type));
    }
  }

  /// A shape that stays in bf16 has been tried already.
  template <class Run, class Problem, class Make>
  void in_fp8(const Problem& problem, double bound, Make make) {
    if (!backend_.hardware().fp8) return;
    const auto offer = make();
    if (offer.operation && offer.operation->runs_in_fp8()) try_offer<Run>("fp8", offer, problem, bound);
  }

  template <class Run, class Op, class Problem>
  void try_offer(const std::string& precision, const Offer<Op>& offer, const Problem& problem, double bound) {
    Finding finding = subject_;
    finding.precision = precision;
    finding.path = offer.operation ? offer.operation->name() : offer.reason;
    if (offer.operation) {
      try {
        finding.verdict = hold<Run>(backend_, *offer.operation, problem, expected_, bound);
      } catch (const std::exception& error) {
        finding.verdict = {std::numeric_limits<double>::infinity(), bound, error.what()};
      }
      // The operation stands in for one that failed its self-test.
      if (finding.verdict->fault.empty()) finding.verdict->fault = offer.reason;
    }
    report_(finding);
  }

  Backend& backend_;
  Backend& reference_;
  const std::function<void(const Finding&)>& report_;
  Finding subject_;
  std::vector<Tensor> expected_;
};

/// Lengths on and off the kernels' tiles, with empty slots. They leave some of `rows` unused.
std::vector<Index> lengths_in(Index rows) { return {0, 1, rows / 2 + 3, 0, 64, rows / 8 - 1, 2, 0}; }

AttentionProblem pack_of(const AttentionShape& heads, Index rows) {
  return whole_documents(heads, lengths_in(rows), 1, rows);
}

constexpr const char* columns = "{:<14}  {:<31}  {:<4}  {:>7}  {:>7}  {:<6}  {}";

}  // namespace

void run_suite(Backend& backend, Backend& reference, const std::function<void(const Finding&)>& report) {
  constexpr DType fp32 = DType::f32;
  const Index less = Device::is_host() ? 4 : 1;
  const Index rows = 2048 / less;
  if (const Hardware hardware = backend.hardware(); hardware.failed_self_test)
    report({"self-test", "", "", backend.name(), Verdict{INFINITY, 0, hardware.name}});
  Suite suite(backend, reference, report);
  suite.products({2048 / less, 3072 / less, rows});
  suite.products({768 / less, 1003, rows - 5});
  suite.attention(pack_of({fp32, 8 / less, 1, 256, true}, rows));
  suite.attention(pack_of({fp32, 16 / less, 2, 128, true}, rows));
  suite.attention(pack_of({fp32, 3, 1, 64, true}, rows));
  suite.attention(pack_of({fp32, 4 / less, 4 / less, 64, false}, rows));
  suite.attention(pack_of({fp32, 4 / less, 4 / less, 72, false}, rows));
  suite.attention(
      pack_of({.query_heads = 8 / less, .kv_heads = 1, .head_size = 64, .window = 128, .sinks = true}, rows));
  suite.attention(
      pack_of({.query_heads = 4 / less, .kv_heads = 1, .head_size = 256, .index = {4, 256, 4, 50}}, rows));
  // A rank without a pack runs such a table.
  suite.attention(whole_documents({fp32, 2, 1, 128, true}, {0, 0}, 1, rows));
  suite.attention(shard_of({fp32, 8 / less, 1, 256, true}, lengths_in(rows), rows));
  suite.delta_mixer({{fp32, 4 / less, 8 / less, 128, 128}, pieces_of(lengths_in(rows), 1)});
  suite.delta_mixer({{fp32, 4 / less, 4 / less, 64, 64}, pieces_of(lengths_in(rows), 1)});
  suite.experts({fp32, 6, 4, 2048 / less, 512 / less, rows / 2});
  suite.experts({fp32, 256 / less, 8, 256 / less, 32, rows / 2});
  ExpertsShape biased{fp32, 6, 4, 576 / less, 320 / less, rows / 2};
  biased.biases = true;
  biased.clamped = {1.702F, 30};  // out of reach: rounding would move values across the limit
  suite.experts(biased);
  suite.head({fp32, 50'257 / less / less, 128, rows / 2});
  suite.head({fp32, 4096 / less / less, 1024 / less / less, 4500});
}

std::string table_heading() {
  return fmt::format(columns, "operation", "shape", "type", "error", "bound", "result", "path");
}

std::string table_row(const Finding& finding) {
  const auto row = [&](const std::string& error, const std::string& bound, const char* result,
                       const std::string& path) {
    return fmt::format(columns, finding.operation, finding.shape, finding.precision, error, bound, result,
                       path);
  };
  if (!finding.verdict) return row("", "", "", "portable, since " + finding.path);
  const auto& [error, bound, fault] = *finding.verdict;
  return row(fmt::format("{:.1e}", error), fmt::format("{:.1e}", bound), fault.empty() ? "ok" : "MISS",
             fault.empty() ? finding.path : finding.path + ": " + fault);
}

}  // namespace sheaf::check
