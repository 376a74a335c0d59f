#include "cuda/fp8/head/head.hpp"

#include "core/error.hpp"
#include "cuda/fp8/head/layout.hpp"

namespace sheaf::cuda::fp8 {
namespace {

using namespace head;

class Fp8Head final : public Head {
 public:
  Fp8Head(const Context& context, Products& products, const HeadShape& shape, const HeadOptions& options)
      : context_(context),
        products_(products),
        shape_(shape),
        instruction_(options.instruction),
        chunk_rows_(cuda::head::chunk_rows_for(shape, options.chunk_bytes)) {}

  std::string name() const override {
    return fmt::format("cuda (fp8, softmax and cast fused into a {} product, {} rows at a time)",
                       gemm::name_of(instruction_), chunk_rows_);
  }

  bool runs_in_fp8() const override { return true; }
  Index saved_bytes() const override { return 0; }
  Index scratch_bytes() const override { return cuda::head::bytes_of_chunk<Scratch>(shape_, chunk_rows_); }

  void forward(const HeadArgs& args) override {
    for (Index first = 0; first < args.x.rows; first += chunk_rows_) take_losses(args, first, nullptr);
  }

  void forward_backward(const HeadArgs& args, const HeadGrads& grads) override {
    prepare_head_grads(context_, args, grads);
    for (Index first = 0; first < args.x.rows; first += chunk_rows_) {
      const auto [chunk, scaled_x, counters] = take_losses(args, first, grads.scale);
      sum_spans({context_, instruction_, counters + 1}, chunk);
      finish_input_grad(context_, chunk, grads.x.row_range(first, chunk.x.rows));

      transpose_gradient(context_, chunk);
      quantize(context_, args.x.row_range(first, chunk.x.rows), scaled_x, chunk.factors);
      products_.multiply(Product{chunk.d_logits, scaled_x.transposed, grads.weight,
                                 grads.accumulate || first > 0 ? grads.weight : Matrix{}});
    }
  }

 private:
  /// Of the chunk from row `first` on. With a `scale` it prepares the gradients too.
  Scratch take_losses(const HeadArgs& args, Index first, const float* scale) const {
    const Matrix x = args.x.row_range(first, std::min(chunk_rows_, args.x.rows - first));
    Arena arena(args.workspace.scratch);
    Scratch scratch(arena, shape_, x.rows);
    Chunk& chunk = scratch.chunk;
    chunk.targets = args.targets + first;
    chunk.scale = scale;
    if (scale == nullptr) chunk.powers = chunk.weight.transposed = {};

    check(cudaMemsetAsync(scratch.counters, 0, Scratch::products * sizeof(std::int32_t), context_.stream),
          "clearing the fp8 head's counters");
    if (first == 0) quantize(context_, args.weight, chunk.weight);
    quantize(context_, x, {chunk.x});
    exponentiate({context_, instruction_, scratch.counters}, chunk);
    finish_rows(context_, chunk, args.losses + first);
    return scratch;
  }

  Context context_;
  Products& products_;
  HeadShape shape_;
  gemm::Instruction instruction_;
  Index chunk_rows_;
};

}  // namespace

Offer<Head> make_head(const Context& context, Products& products, const HeadShape& shape,
                      const HeadOptions& options) {
  Offer<Head> offer = cuda::make_head(context, products, shape, options);
  if (offer.operation) offer.operation = std::make_unique<Fp8Head>(context, products, shape, options);
  return offer;
}

}  // namespace sheaf::cuda::fp8
