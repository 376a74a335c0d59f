#include "core/error.hpp"
#include "kernels/mx/operations.hpp"
#include "kernels/rows.hpp"
#include "kernels/swiglu.hpp"

namespace sheaf::mx {
namespace {

using Kind = Gemm::Kind;

/// Each has a row for every slot, but for the weights. Those that are never needed together share memory.
struct Buffers {
  Matrix projections;  ///< saved; the gate first
  Matrix narrow;       ///< the activations, or their gradient
  Matrix projection_grads;
  Matrix results;   ///< of a pass's last product
  Copies gathered;  ///< the input, or the output's gradient
  Copies of_narrow;
  Copies of_projection_grads;
  Copies gate_up;
  Copies down;
  void* work;

  Buffers(Arena& saved, Arena& scratch, const ExpertsShape& shape, const Multiplier& multiplier, Index slots)
      : projections(saved.matrix(DType::bf16, slots, 2 * shape.width)),
        narrow(scratch.matrix(DType::bf16, slots, shape.width)),
        projection_grads(scratch.matrix(DType::bf16, slots, 2 * shape.width)) {
    const auto place = [&](Index start) -> Arena& {
      scratch.rewind(start);
      return scratch;
    };
    const auto both = [&](Index start, Index cols) {
      return Copies{{place(start), slots, cols}, {scratch, cols, slots}};
    };
    const auto either = [&](Index start, Index rows, Index cols) {
      return Copies{{place(start), rows, cols}, {place(start), cols, rows}};
    };
    Index start = scratch.used();
    results = scratch.matrix(DType::bf16, slots, shape.hidden);
    gathered = both(start, shape.hidden);
    start = scratch.used();
    of_narrow = either(start, slots, shape.width);
    of_projection_grads = both(start, 2 * shape.width);
    start = scratch.used();
    down = either(start, shape.experts * shape.hidden, shape.width);
    gate_up = either(start, shape.experts * 2 * shape.width, shape.hidden);
    const Index codes = gathered.plain.size() + of_projection_grads.plain.size() + gate_up.plain.size();
    work = scratch.take<std::byte>(multiplier.fixed_bytes + multiplier.bytes_per_code * codes);
  }
};

/// Six grouped products. The casts gather the rows; SwiGLU is a pass of its own, which also runs over the
/// slots that no expert owns. What it writes there is never read.
class GroupedExperts final : public Experts {
 public:
  GroupedExperts(const Device& device, Multiplier multiplier, const ExpertsShape& shape)
      : device_(device), multiplier_(std::move(multiplier)), shape_(shape) {
    Arena saved;
    Arena scratch;
    const Buffers counted(saved, scratch, shape_, multiplier_, shape_.slots(tile));
    saved_bytes_ = saved.peak();
    scratch_bytes_ = scratch.peak();
  }

  std::string name() const override { return multiplier_.name; }
  Index saved_bytes() const override { return saved_bytes_; }
  Index scratch_bytes() const override { return scratch_bytes_; }
  bool runs_in_fp8() const override { return true; }
  Index slot_alignment() const override { return tile; }

  void forward(const ExpertsArgs& args) override {
    const Call call = bind(args);
    const Buffers& b = call.buffers;
    call.cast_rows(args.x, {b.gathered.plain});
    call.forward(b.gathered, args.gate_up, b.gate_up, b.projections);
    if (!args.out) return;
    swiglu(device_, {b.projections, args.dispatch.prob}, b.narrow);
    call.cast_slots(b.narrow, {b.of_narrow.plain});
    call.forward(b.of_narrow, args.down, b.down, b.results);
    call.combine(args.add ? args.out : Matrix{}, args.out);
  }

  void backward(const ExpertsArgs& args, const ExpertsGrads& grads) override {
    if (grads.parts == ExpertsGrads::Parts::weights) return;  // the first part has done it all
    const Call call = bind(args);
    const Buffers& b = call.buffers;
    const SwigluArgs activation{b.projections, args.dispatch.prob};
    call.cast_rows(grads.out, b.gathered);
    if (grads.down) {
      swiglu(device_, activation, b.narrow);
      call.cast_slots(b.narrow, {.transposed = b.of_narrow.transposed});
      call.weight_grad(b.gathered, b.of_narrow, grads.down, grads.accumulate);
    }
    call.input_grad(b.gathered, args.down, b.down, b.narrow);
    swiglu_backward(device_, activation, {b.narrow, b.projection_grads, grads.prob});

    call.cast_slots(b.projection_grads, b.of_projection_grads);
    if (grads.gate_up) {
      call.cast_rows(args.x, {.transposed = b.gathered.transposed});
      call.weight_grad(b.of_projection_grads, b.gathered, grads.gate_up, grads.accumulate);
    }
    call.input_grad(b.of_projection_grads, args.gate_up, b.gate_up, b.results);
    call.combine({}, grads.x);
  }

 private:
  struct Call {
    const Device& device;
    const Multiplier& multiplier;
    const Dispatch& dispatch;
    Buffers buffers;

    void cast_rows(const Matrix& rows, const Copies& to) const {
      cast(device, {rows, dispatch.row_of_slot, dispatch.first_slot + dispatch.experts}, to);
    }

    void cast_slots(const Matrix& slots, const Copies& to) const {
      cast(device, {slots, nullptr, dispatch.first_slot + dispatch.experts}, to);
    }

    void forward(const Copies& x, const Matrix& weights, const Copies& codes, const Matrix& y) const {
      cast(device, {weights}, {codes.plain});
      multiply({x.plain, codes.plain, y, {}, Kind::forward});
    }

    void input_grad(const Copies& dy, const Matrix& weights, const Copies& codes, const Matrix& dx) const {
      cast(device, {weights}, {.transposed = codes.transposed});
      multiply({dy.plain, codes.transposed, dx, {}, Kind::input_grad});
    }

    void weight_grad(const Copies& dy, const Copies& x, const Matrix& grad, bool accumulate) const {
      multiply({dy.transposed, x.transposed, grad, accumulate ? grad : Matrix{}, Kind::weight_grad});
    }

    void multiply(Gemm product) const {
      product.experts = dispatch.experts;
      product.first_slot = dispatch.first_slot;
      multiplier.multiply(product, buffers.work);
    }

    void combine(const Matrix& addend, const Matrix& out) const {
      gather_rows(device, {buffers.results, dispatch.slot_of, dispatch.top_k, addend}, out);
    }
  };

  Call bind(const ExpertsArgs& args) const {
    if (args.dispatch.alignment != tile)
      fail("experts in MXFP8 need slots aligned to {}, not {}", tile, args.dispatch.alignment);
    Arena saved(args.workspace.saved);
    Arena scratch(args.workspace.scratch);
    const Index slots = std::min(args.dispatch.slots, shape_.slots(tile));
    return {device_, multiplier_, args.dispatch, {saved, scratch, shape_, multiplier_, slots}};
  }

  const Device& device_;
  Multiplier multiplier_;
  ExpertsShape shape_;
  Index saved_bytes_ = 0;
  Index scratch_bytes_ = 0;
};

}  // namespace

Offer<Experts> make_experts(const Device& device, Multiplier multiplier, const ExpertsShape& shape) {
  if (!shape.fp8 || shape.type != DType::bf16) return {nullptr, "they may not run in fp8"};
  if (shape.frozen || shape.rank > 0) return {nullptr, "they are frozen or have adapters"};
  if (shape.biases || shape.clamped.limit > 0) return {nullptr, "they have biases or clamps"};
  if (shape.hidden % tile != 0 || 2 * shape.width % tile != 0)
    return {nullptr, "their matrices do not start at the edges of tiles"};
  return {std::make_unique<GroupedExperts>(device, std::move(multiplier), shape)};
}

}  // namespace sheaf::mx
