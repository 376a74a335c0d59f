#include "cuda/blackwell/misses.hpp"
#include "cuda/blackwell/operations.hpp"
#include "kernels/cross_entropy.hpp"

// The logits pass through memory in bf16. Each row of their gradient is divided by its entry at the target
// before the cast. That entry is then a power of two, and e5m2 cannot tilt it against the rest of its row.

namespace sheaf::cuda::blackwell {
namespace {

class ChunkedFp8Head final : public Head {
 public:
  ChunkedFp8Head(const Device& device, const Context& context, Products& products, const HeadShape& shape,
                 Index chunk_bytes)
      : device_(device),
        context_(context),
        products_(products),
        shape_(shape),
        chunk_rows_(head::chunk_rows_for(shape, chunk_bytes)) {}

  std::string name() const override {
    return fmt::format("cuda (fp8, cuBLASLt products, {} rows at a time)", chunk_rows_);
  }

  bool runs_in_fp8() const override { return true; }
  Index saved_bytes() const override { return 0; }
  Index scratch_bytes() const override { return head::bytes_of_chunk<HeadScratch>(shape_, chunk_rows_); }

  void forward(const HeadArgs& args) override {
    for (Index first = 0; first < args.x.rows; first += chunk_rows_) score(args, first, nullptr);
  }

  void forward_backward(const HeadArgs& args, const HeadGrads& grads) override {
    prepare_head_grads(context_, args, grads);
    for (Index first = 0; first < args.x.rows; first += chunk_rows_) {
      const HeadScratch b = score(args, first, grads.scale);
      const Index rows = b.logits.rows;
      find_misses(context_, b.logits, args.targets + first, b.misses, b.inverses);
      fp8::quantize(context_, b.logits.col_range(0, shape_.vocabulary), b.d_logits, b.inverses);
      products_.multiply(fp8::Product{b.d_logits.plain, b.weight.transposed, b.x_sums});
      head::scale_rows(context_, b.x_sums, b.misses, grads.x.row_range(first, rows));

      fp8::quantize(context_, args.x.row_range(first, rows), b.scaled_x, b.misses);
      products_.multiply(fp8::Product{b.d_logits.transposed, b.scaled_x.transposed, grads.weight,
                                      grads.accumulate || first > 0 ? grads.weight : Matrix{}});
    }
  }

 private:
  /// Writes the losses of the chunk from row `first` on. With a `scale`, the logits become their gradient.
  HeadScratch score(const HeadArgs& args, Index first, const float* scale) const {
    const Matrix x = args.x.row_range(first, std::min(chunk_rows_, args.x.rows - first));
    Arena arena(args.workspace.scratch);
    const HeadScratch b(arena, shape_, x.rows);
    if (first == 0) {
      fp8::quantize(context_, args.weight,
                    {b.weight.plain, scale != nullptr ? b.weight.transposed : fp8::Codes()});
    }
    fp8::quantize(context_, x, b.x);
    products_.multiply(fp8::Product{b.x.plain, b.weight.plain, b.logits});
    cross_entropy(device_, {b.logits.col_range(0, shape_.vocabulary), args.targets + first,
                            args.losses + first, scale});
    return b;
  }

  const Device& device_;
  Context context_;
  Products& products_;
  HeadShape shape_;
  Index chunk_rows_;
};

}  // namespace

Offer<Head> make_fp8_head(const Device& device, const Context& context, Products& products,
                          const HeadShape& shape, Index chunk_bytes) {
  std::string objection = footprint(context, shape).objection;
  if (!objection.empty()) return {nullptr, std::move(objection)};
  return {std::make_unique<ChunkedFp8Head>(device, context, products, shape, chunk_bytes), {}};
}

}  // namespace sheaf::cuda::blackwell
