#include "cuda/head/head.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "cuda/head/layout.hpp"

namespace sheaf::cuda {
namespace {

using namespace head;

class CudaHead final : public Head {
 public:
  CudaHead(const Context& context, Products& products, const HeadShape& shape, const HeadOptions& options)
      : context_(context),
        products_(products),
        shape_(shape),
        instruction_(options.instruction),
        chunk_rows_(chunk_rows_for(shape, options.chunk_bytes)) {}

  std::string name() const override {
    return fmt::format("cuda (softmax fused into a {} product, {} rows at a time)",
                       gemm::name_of(instruction_), chunk_rows_);
  }

  Index saved_bytes() const override { return 0; }
  Index scratch_bytes() const override { return bytes_of_chunk<Scratch>(shape_, chunk_rows_); }

  void forward(const HeadArgs& args) override {
    for (Index first = 0; first < args.x.rows; first += chunk_rows_) {
      Chunk chunk = bind(args, first).chunk;
      chunk.powers = {};
      take_softmax(chunk);
      finish_rows(context_, chunk, args.losses + first, {});
    }
  }

  void forward_backward(const HeadArgs& args, const HeadGrads& grads) override {
    prepare_head_grads(context_, args, grads);
    for (Index first = 0; first < args.x.rows; first += chunk_rows_) {
      auto [chunk, scaling, x_sums] = bind(args, first);
      scaling.scale = grads.scale;
      take_softmax(chunk);
      finish_rows(context_, chunk, args.losses + first, scaling);
      products_.multiply(linear_input_grad(chunk.powers, args.weight, x_sums));
      scale_rows(context_, x_sums, scaling.factors, grads.x.row_range(first, chunk.x.rows));
      products_.multiply(
          linear_weight_grad(chunk.powers, scaling.x, grads.weight, grads.accumulate || first > 0));
    }
  }

 private:
  Scratch bind(const HeadArgs& args, Index first) const {
    const Index rows = std::min(chunk_rows_, args.x.rows - first);
    Arena arena(args.workspace.scratch);
    Scratch scratch(arena, shape_, rows);
    gemm::require_aligned(args.x, "the head's input");
    gemm::require_aligned(args.weight, "the head's weight");
    scratch.chunk.x = args.x.row_range(first, rows);
    scratch.chunk.weight = args.weight;
    scratch.chunk.targets = args.targets + first;
    return scratch;
  }

  void take_softmax(const Chunk& chunk) const {
    const auto launch = [&](int product) {
      return gemm::Launch{context_, instruction_, chunk.control->counters + product};
    };
    find_target_logits(context_, chunk);
    exponentiate(launch(0), chunk, Round::first);
    sum_parts(context_, chunk, Round::first);
    // These four return at once unless a row has overflowed.
    find_maxima(launch(1), chunk);
    raise_references(context_, chunk);
    exponentiate(launch(2), chunk, Round::repair);
    sum_parts(context_, chunk, Round::repair);
  }

  Context context_;
  Products& products_;
  HeadShape shape_;
  gemm::Instruction instruction_;
  Index chunk_rows_;
};

}  // namespace

void prepare_head_grads(const Context& context, const HeadArgs& args, const HeadGrads& grads) {
  gemm::require_aligned(grads.x, "the gradient of the head's input");
  if (args.x.rows > 0 || grads.accumulate) return;
  const Matrix& grad = grads.weight;
  check(cudaMemset2DAsync(grad.data, grad.stride * sizeof(float), 0, grad.cols * sizeof(float), grad.rows,
                          context.stream),
        "clearing the head's gradient");
}

Offer<Head> make_head(const Context& context, Products& products, const HeadShape& shape,
                      const HeadOptions& options) {
  if (std::string reason = objection(context, shape, options); !reason.empty())
    return {nullptr, std::move(reason)};
  return {std::make_unique<CudaHead>(context, products, shape, options), {}};
}

}  // namespace sheaf::cuda
