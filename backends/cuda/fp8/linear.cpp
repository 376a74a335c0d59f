#include "cuda/fp8/linear.hpp"

namespace sheaf::cuda::fp8 {
namespace {

/// The forward product's factors. Their transposes are saved, since the two gradients sum over the rows and
/// over the outputs.
struct Factors {
  Copies x;
  Copies weight;
  float* row_scratch;

  Factors(Arena& saved, Arena& scratch, const LinearShape& shape)
      : x(Copies::lay_out(Format::e4m3, shape.rows, shape.inputs, &scratch, &saved)),
        weight(Copies::lay_out(Format::e4m3, shape.outputs, shape.inputs, &scratch, &saved)),
        row_scratch(scratch.take<float>(shape.rows)) {}
};

Copies lay_out_gradient(Arena& scratch, const LinearShape& shape) {
  return Copies::lay_out(Format::e5m2, shape.rows, shape.outputs, &scratch, &scratch);
}

LinearShape shape_of(const LinearArgs& args, Index rows) {
  return {args.weight.cols, args.weight.rows, rows};
}

Factors factors_of(const LinearArgs& args, Index rows) {
  Arena saved(args.workspace.saved);
  Arena scratch(args.workspace.scratch);
  return {saved, scratch, shape_of(args, rows)};
}

class CudaLinear final : public Fp8Linear {
 public:
  CudaLinear(const Context& context, Products& products, const LinearShape& shape)
      : context_(context), products_(products) {
    Arena saved;
    Arena scratch;
    const Factors factors(saved, scratch, shape);
    scratch.rewind(0);
    lay_out_gradient(scratch, shape);
    saved_bytes_ = saved.peak();
    scratch_bytes_ = scratch.peak();
  }

  std::string name() const override { return "cuda (fp8)"; }
  Index saved_bytes() const override { return saved_bytes_; }
  Index scratch_bytes() const override { return scratch_bytes_; }

  void forward(const LinearArgs& args, const Matrix& y, const Matrix& addend) override {
    const Factors factors = factors_of(args, y.rows);
    quantize_input(context_, args.input, factors.x, factors.row_scratch);
    quantize(context_, args.weight, factors.weight);
    multiply(factors, y, addend);
  }

  void backward(const LinearArgs& args, const LinearGrads& grads) override {
    const Factors factors = factors_of(args, grads.y.rows);
    Arena scratch(args.workspace.scratch);
    const Copies dy = lay_out_gradient(scratch, shape_of(args, grads.y.rows));
    quantize(context_, grads.y, dy);
    products_.multiply(Product{dy.transposed, factors.x.transposed, grads.weight,
                               grads.accumulate ? grads.weight : Matrix{}});
    products_.multiply(Product{dy.plain, factors.weight.transposed, grads.x, grads.addend});
  }

  void repeat_product(const LinearArgs& args, const Matrix& y) override {
    multiply(factors_of(args, y.rows), y, {});
  }

 private:
  void multiply(const Factors& factors, const Matrix& y, const Matrix& addend) {
    constexpr Index longest_fast_sum = 8192;
    const auto summation = factors.x.plain.cols <= longest_fast_sum ? Summation::fast : Summation::promoted;
    products_.multiply(Product{factors.x.plain, factors.weight.plain, y, addend, summation});
  }

  Context context_;
  Products& products_;
  Index saved_bytes_ = 0;
  Index scratch_bytes_ = 0;
};

}  // namespace

Offer<Fp8Linear> make_linear(const Context& context, Products& products, const LinearShape& shape) {
  if (!is_available(context)) return {nullptr, "fp8 needs compute capability 9.0 or later"};
  if (shape.inputs % 8 != 0 || shape.outputs % 8 != 0) return {nullptr, "its sizes are no multiples of 8"};
  return {std::make_unique<CudaLinear>(context, products, shape), {}};
}

}  // namespace sheaf::cuda::fp8
