#include "cuda/fp8/head.hpp"

#include "core/error.hpp"

namespace sheaf::cuda::fp8 {
namespace {

struct Scratch {
  Copies weight;  ///< first, so that it stays in place from one chunk to the next
  head::Chunk chunk;
  Copies x;
  RowScaling scaling;
  Copies d_logits;
  Copies scaled_x;  ///< times the rows' factors, which the sum over the rows cannot apply afterwards
  Matrix x_sums;    ///< the input's gradient before the rows' factors

  Scratch(Arena& arena, const HeadShape& shape, Index rows)
      : weight(Copies::lay_out(Format::e4m3, shape.vocabulary, shape.hidden, &arena, &arena)),
        chunk(head::lay_out_chunk(arena, shape, rows)),
        x(Copies::lay_out(Format::e4m3, rows, shape.hidden, &arena, nullptr)),
        scaling{nullptr, arena.take<float>(rows), arena.take<float>(rows)},
        d_logits{Codes(arena, Format::e5m2, rows, shape.vocabulary, nullptr),
                 Codes(arena, Format::e5m2, shape.vocabulary, rows, nullptr)},
        scaled_x(Copies::lay_out(Format::e4m3, rows, shape.hidden, nullptr, &arena)),
        x_sums(arena.matrix(DType::f32, rows, shape.hidden)) {
    chunk.x_codes = x.plain;
    chunk.weight_codes = weight.plain;
  }
};

class Fp8Head final : public Head {
 public:
  Fp8Head(const Context& context, Products& products, const HeadShape& shape, const HeadOptions& options)
      : context_(context),
        products_(products),
        shape_(shape),
        instruction_(options.instruction),
        chunk_rows_(head::chunk_rows_for(shape, options.chunk_bytes)) {}

  std::string name() const override {
    return fmt::format("cuda (fp8, softmax fused into a {} product, {} rows at a time)",
                       gemm::name_of(instruction_), chunk_rows_);
  }

  bool runs_in_fp8() const override { return true; }
  Index saved_bytes() const override { return 0; }

  Index scratch_bytes() const override {
    Arena arena;
    const Scratch scratch(arena, shape_, chunk_rows_);
    return arena.peak();
  }

  void forward(const HeadArgs& args) override {
    for (Index first = 0; first < args.x.rows; first += chunk_rows_) {
      Scratch scratch = bind(args, first);
      scratch.weight.transposed = {};
      scratch.chunk.powers = {};
      take_losses(scratch, args.losses, first);
    }
  }

  void forward_backward(const HeadArgs& args, const HeadGrads& grads) override {
    head::prepare_grads(context_, args, grads);
    for (Index first = 0; first < args.x.rows; first += chunk_rows_) {
      Scratch scratch = bind(args, first);
      const head::Chunk& chunk = scratch.chunk;
      take_losses(scratch, args.losses, first);

      scratch.scaling.scale = grads.scale;
      scale_powers(context_, chunk, scratch.scaling);
      quantize(context_, chunk.powers, scratch.d_logits, scratch.scaling.to_codes);
      quantize(context_, chunk.x, scratch.scaled_x, scratch.scaling.factors);

      products_.multiply(Product{scratch.d_logits.plain, scratch.weight.transposed, scratch.x_sums, {}});
      head::scale_rows(context_, scratch.x_sums, scratch.scaling.factors,
                       grads.x.row_range(first, chunk.x.rows));
      products_.multiply(Product{scratch.d_logits.transposed, scratch.scaled_x.transposed, grads.weight,
                                 grads.accumulate || first > 0 ? grads.weight : Matrix{}});
    }
  }

 private:
  Scratch bind(const HeadArgs& args, Index first) const {
    Arena arena(args.workspace.scratch);
    Scratch scratch(arena, shape_, std::min(chunk_rows_, args.x.rows - first));
    head::point_at(scratch.chunk, args, first);
    return scratch;
  }

  void take_losses(const Scratch& scratch, float* losses, Index first) const {
    if (first == 0) quantize(context_, scratch.chunk.weight, scratch.weight);
    quantize(context_, scratch.chunk.x, scratch.x);
    head::take_softmax(context_, instruction_, scratch.chunk);
    head::finish_rows(context_, scratch.chunk, losses + first, {});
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
