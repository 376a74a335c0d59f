#include "kernels/linear_input.hpp"
#include "kernels/mx/operations.hpp"

namespace sheaf::mx {
namespace {

/// The transposes of the input and the weight are saved: the gradients sum over the rows and the outputs.
struct Buffers {
  Copies x;
  Copies weight;
  Matrix stepped;
  Copies dy;
  void* work;

  Buffers(Arena& saved, Arena& scratch, const LinearShape& shape, const Multiplier& multiplier, Index rows) {
    const auto copies = [&](Index count, Index cols, Arena& for_transposed) {
      return Copies{{scratch, count, cols}, {for_transposed, cols, count}};
    };
    const Index codes = Codes(shape.inputs, rows).size() + Codes(shape.outputs, rows).size() +
                        Codes(shape.outputs, shape.inputs).size();
    work = scratch.take<std::byte>(multiplier.fixed_bytes + multiplier.bytes_per_code * codes);
    const Index start = scratch.used();
    x = copies(rows, shape.inputs, saved);
    weight = copies(shape.outputs, shape.inputs, saved);
    stepped = scratch.matrix(DType::bf16, rows, shape.inputs);
    scratch.rewind(start);
    dy = copies(rows, shape.outputs, scratch);
  }
};

class Linear final : public Fp8Linear {
 public:
  Linear(const Device& device, Multiplier multiplier, const LinearShape& shape)
      : device_(device), multiplier_(std::move(multiplier)), shape_(shape) {
    Arena saved;
    Arena scratch;
    const Buffers counted(saved, scratch, shape_, multiplier_, shape_.rows);
    saved_bytes_ = saved.peak();
    scratch_bytes_ = scratch.peak();
  }

  std::string name() const override { return multiplier_.name; }
  Index saved_bytes() const override { return saved_bytes_; }
  Index scratch_bytes() const override { return scratch_bytes_; }

  void forward(const LinearArgs& args, const Matrix& y, const Matrix& addend) override {
    const Buffers b = bind(args, args.input.x.rows);
    run_step(device_, args.input, b.stepped);
    cast(device_, {args.input.step == LinearInput::Step::none ? args.input.x : b.stepped}, b.x);
    cast(device_, {args.weight}, b.weight);
    multiply(b, {b.x.plain, b.weight.plain, y, addend});
  }

  void backward(const LinearArgs& args, const LinearGrads& grads) override {
    const Buffers b = bind(args, grads.y.rows);
    cast(device_, {grads.y}, b.dy);
    multiply(b, {b.dy.transposed, b.x.transposed, grads.weight, grads.accumulate ? grads.weight : Matrix{}});
    multiply(b, {b.dy.plain, b.weight.transposed, grads.x, grads.addend});
  }

  void repeat_gemm(const LinearArgs& args, const Matrix& y) override {
    const Buffers b = bind(args, y.rows);
    multiply(b, {b.x.plain, b.weight.plain, y});
  }

 private:
  Buffers bind(const LinearArgs& args, Index rows) const {
    Arena saved(args.workspace.saved);
    Arena scratch(args.workspace.scratch);
    return {saved, scratch, shape_, multiplier_, rows};
  }

  void multiply(const Buffers& b, const Gemm& product) const {
    if (product.out) multiplier_.multiply(product, b.work);
  }

  const Device& device_;
  Multiplier multiplier_;
  LinearShape shape_;
  Index saved_bytes_ = 0;
  Index scratch_bytes_ = 0;
};

}  // namespace

Offer<Fp8Linear> make_linear(const Device& device, Multiplier multiplier, const LinearShape& shape) {
  if (shape.frozen) return {nullptr, "its weight is frozen"};
  if (shape.inputs % 16 != 0 || shape.outputs % 16 != 0) return {nullptr, "its sizes are no multiples of 16"};
  return {std::make_unique<Linear>(device, std::move(multiplier), shape)};
}

}  // namespace sheaf::mx
