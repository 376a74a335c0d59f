#include "cuda/gemm/launch.hpp"
#include "cuda/head/plan.hpp"
#include "cuda/operation.hpp"
#include "kernels/cross_entropy.hpp"

namespace sheaf::cuda {
namespace head {
namespace {

/// Cuts a call's rows into chunks, which take turns in the same scratch memory.
class ByChunks : public CudaOperation<Head, HeadShape> {
 public:
  using CudaOperation::CudaOperation;

  void forward(const HeadArgs& args) final {
    for (Index first = 0; first < args.x.rows; first += chunk_rows(args))
      run(chunk_of(args, first), {}, first == 0);
  }

  void forward_backward(const HeadArgs& args, const HeadGrads& grads) final {
    require_aligned(grads.x, "the gradient of the head's input");
    if (args.x.rows == 0 && !grads.accumulate) clear(context_, grads.weight);
    for (Index first = 0; first < args.x.rows; first += chunk_rows(args)) {
      const HeadArgs chunk = chunk_of(args, first);
      run(chunk,
          {grads.scale, grads.x.row_range(first, chunk.x.rows), grads.weight, grads.accumulate || first > 0},
          first == 0);
    }
  }

 private:
  /// Without `grads.scale`, only the losses. What the first chunk makes of the weight may serve the later
  /// ones.
  virtual void run(const HeadArgs& args, const HeadGrads& grads, bool is_first) const = 0;

  Index chunk_rows(const HeadArgs& args) const {
    return even_chunk_rows(args.x.rows, most_rows_, chunk_unit);
  }

  HeadArgs chunk_of(HeadArgs args, Index first) const {
    args.x = args.x.row_range(first, std::min(chunk_rows(args), args.x.rows - first));
    args.targets += first;
    args.losses += first;
    return args;
  }

  Index most_rows_ = chunk_rows_for(context_, shape_);
};

/// The first GEMM's epilogue exponentiates the logits, so no kernel but the three GEMMs touches them.
class FusedHead final : public ByChunks {
 public:
  using ByChunks::ByChunks;

 private:
  void run(const HeadArgs& args, const HeadGrads& grads, bool /*is_first*/) const override {
    require_aligned(args.x, "the head's input");
    require_aligned(args.weight, "the head's weight");
    Arena arena(args.workspace.scratch);
    auto [chunk, scaling, x_sums] = Scratch(arena, shape_, args.x.rows);
    chunk.x = args.x;
    chunk.weight = args.weight;
    chunk.targets = args.targets;
    scaling.scale = grads.scale;
    if (grads.scale == nullptr) chunk.exps = {};

    find_target_logits(context_, chunk);
    exponentiate({context_, chunk.control->counters}, chunk, Round::first);
    sum_parts(context_, chunk, Round::first);
    // These four return at once unless a row has overflowed.
    find_maxima({context_, chunk.control->counters + 1}, chunk);
    raise_references(context_, chunk);
    exponentiate({context_, chunk.control->counters + 2}, chunk, Round::repair);
    sum_parts(context_, chunk, Round::repair);
    finish_rows(context_, chunk, args.losses, scaling);
    if (grads.scale == nullptr) return;

    cublas_.multiply(linear_dgrad(chunk.exps, args.weight, x_sums));
    scale_rows(context_, x_sums, scaling.factors, grads.x);
    if (!grads.weight) return;

    cublas_.multiply(linear_wgrad(chunk.exps, scaling.x, grads.weight, grads.accumulate));
  }
};

/// The same in fp8. A logit above 65,504 makes the loss and the gradients non-finite.
class FusedFp8Head final : public ByChunks {
 public:
  using ByChunks::ByChunks;

 private:
  void run(const HeadArgs& args, const HeadGrads& grads, bool is_first) const override {
    Arena arena(args.workspace.scratch);
    auto [chunk, scaled_x, counters] = Fp8Scratch(arena, shape_, args.x.rows);
    chunk.targets = args.targets;
    chunk.scale = grads.scale;
    if (grads.scale == nullptr) chunk.exps = chunk.weight.transposed = {};

    check(cudaMemsetAsync(counters, 0, Fp8Scratch::gemms * sizeof(std::int32_t), context_.stream),
          "clearing the fp8 head's counters");
    if (is_first) fp8::quantize(context_, args.weight, chunk.weight);
    fp8::quantize(context_, args.x, {chunk.x});
    fp8::head::exponentiate({context_, counters}, chunk);
    fp8::head::finish_rows(context_, chunk, args.losses);
    if (grads.scale == nullptr) return;

    fp8::head::sum_spans({context_, counters + 1}, chunk);
    fp8::head::finish_input_grad(context_, chunk, grads.x);
    if (!grads.weight) return;

    fp8::head::transpose_gradient(context_, chunk);
    fp8::quantize(context_, args.x, scaled_x, chunk.factors);
    cublas_.multiply(fp8::weight_grad(chunk.dlogits, scaled_x.transposed, grads.weight, grads.accumulate));
  }
};

/// cuBLASLt's fp8 GEMMs around the row kernel, with the logits in bf16. Each row of their gradient is
/// divided by its entry at the target before the cast. That entry is then a power of two, which e5m2 holds
/// exactly, so rounding cannot bias it against the rest of its row.
class CublasFp8Head final : public ByChunks {
 public:
  using ByChunks::ByChunks;

 private:
  void run(const HeadArgs& args, const HeadGrads& grads, bool is_first) const override {
    Arena arena(args.workspace.scratch);
    CublasFp8Scratch b(arena, shape_, args.x.rows);
    if (grads.scale == nullptr) b.weight.transposed = {};
    const Matrix logits = b.logits.col_range(0, shape_.vocabulary);

    if (is_first) fp8::quantize(context_, args.weight, b.weight);
    fp8::quantize(context_, args.x, b.x);
    cublas_.multiply(fp8::Gemm{b.x.plain, b.weight.plain, b.logits});
    cross_entropy(device_, {logits, args.targets, args.losses, grads.scale});
    if (grads.scale == nullptr) return;

    fp8::head::find_row_factors(context_, b.logits, args.targets, b.factors, b.inverses);
    fp8::quantize(context_, logits, b.dlogits, b.inverses);
    cublas_.multiply(fp8::Gemm{b.dlogits.plain, b.weight.transposed, b.x_sums});
    scale_rows(context_, b.x_sums, b.factors, grads.x);
    if (!grads.weight) return;

    fp8::quantize(context_, args.x, b.scaled_x, b.factors);
    cublas_.multiply(
        fp8::weight_grad(b.dlogits.transposed, b.scaled_x.transposed, grads.weight, grads.accumulate));
  }
};

}  // namespace
}  // namespace head

std::unique_ptr<Head> make_operation(Runtime& runtime, const HeadShape& shape, const Plan& plan) {
  if (plan.path == Path::library) return std::make_unique<head::CublasFp8Head>(runtime, shape, plan);
  if (plan.fp8) return std::make_unique<head::FusedFp8Head>(runtime, shape, plan);
  return std::make_unique<head::FusedHead>(runtime, shape, plan);
}

}  // namespace sheaf::cuda
