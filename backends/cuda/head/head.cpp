#include "cuda/head/head.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "cuda/head/kernels.hpp"

namespace sheaf::cuda {
namespace {

using namespace head;

struct Scratch {
  Chunk chunk;
  Scaling scaling;
  Matrix x_sums;  ///< the input's gradient before it is scaled

  Scratch(Arena& arena, const HeadShape& shape, Index rows) : chunk(lay_out_chunk(arena, shape, rows)) {
    scaling.factors = arena.take<float>(rows);
    scaling.x = arena.matrix(DType::bf16, rows, shape.hidden);
    x_sums = arena.matrix(DType::f32, rows, shape.hidden);
  }
};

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

  Index scratch_bytes() const override {
    Arena arena;
    const Scratch scratch(arena, shape_, chunk_rows_);
    return arena.peak();
  }

  void forward(const HeadArgs& args) override {
    for (Index first = 0; first < args.x.rows; first += chunk_rows_) {
      Chunk chunk = bind(args, first).chunk;
      chunk.powers = {};
      take_softmax(context_, instruction_, chunk);
      finish_rows(context_, chunk, args.losses + first, {});
    }
  }

  void forward_backward(const HeadArgs& args, const HeadGrads& grads) override {
    prepare_grads(context_, args, grads);
    for (Index first = 0; first < args.x.rows; first += chunk_rows_) {
      auto [chunk, scaling, x_sums] = bind(args, first);
      scaling.scale = grads.scale;
      take_softmax(context_, instruction_, chunk);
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
    point_at(scratch.chunk, args, first);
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
  if (const char* obstacle = gemm::obstacle(context, shape.type, options.instruction)) {
    return {nullptr, obstacle};
  }
  if (shape.hidden % 8 != 0) {
    return {nullptr, fmt::format("the hidden size {} must be a multiple of 8", shape.hidden)};
  }
  return {std::make_unique<CudaHead>(context, products, shape, options), {}};
}

}  // namespace sheaf::cuda
