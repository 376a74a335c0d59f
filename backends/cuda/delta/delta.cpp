#include "cuda/delta/delta.hpp"

#include <cstdint>
#include <limits>

#include "core/error.hpp"
#include "cuda/delta/pass.hpp"

namespace sheaf::cuda {
namespace delta {
namespace {

Index chunk_slots(const DeltaShape& shape) {
  return PieceTable{.slots = shape.slots, .rows = shape.rows}.chunk_slots();
}

Bf16* take_states(Arena& arena, const DeltaShape& shape) {
  return arena.take<Bf16>(ceil_div(shape.rows, chunk_rows) * shape.key_size * shape.value_width());
}

MatrixOf<Bf16> take_rows(Arena& arena, const DeltaShape& shape, Index cols) {
  return arena.matrix(DType::bf16, shape.rows, cols).as<Bf16>();
}

Partials take_partials(Arena& arena, Index count, Index width) {
  return {arena.take<float>(count * width), static_cast<int>(count), static_cast<int>(width)};
}

Saved lay_out_saved(Arena& arena, const DeltaShape& shape) {
  const Index chunks = chunk_slots(shape);
  return {.documents = arena.take<Document>(shape.slots),
          .keys = take_rows(arena, shape, 2 * shape.key_width()),
          .key_factors = arena.take<float>(chunks * 2 * shape.key_heads * chunk_rows),
          .gates = arena.take<ChunkGates>(chunks * shape.value_heads),
          .triangles = arena.take<Triangles>(chunks * shape.value_heads),
          .states = take_states(arena, shape),
          .updates = take_rows(arena, shape, shape.value_width()),
          .raw_out = take_rows(arena, shape, shape.value_width())};
}

Scratch lay_out_scratch(Arena& arena, const Context& context, const DeltaShape& shape) {
  return {
      .d_states = take_states(arena, shape),
      .d_activated = take_rows(arena, shape, shape.conv_channels()),
      .conv = take_partials(arena, conv_partials(context, shape), shape.conv_channels() * shape.conv_width),
      .a_log = take_partials(arena, chunk_slots(shape), shape.value_heads),
      .dt_bias = take_partials(arena, chunk_slots(shape), shape.value_heads),
      .norm = take_partials(arena, norm_partials(context), shape.value_size)};
}

MatrixOf<Bf16> aligned(const Matrix& matrix, const char* name) {
  if (matrix.stride % 8 != 0 || reinterpret_cast<std::uintptr_t>(matrix.data) % 16 != 0) {
    fail("cuda delta mixer: each row of `{}` must start on a 16-byte boundary, as an Arena's do", name);
  }
  return matrix.as<Bf16>();
}

class Mixer final : public DeltaMixer {
 public:
  Mixer(const Context& context, const DeltaShape& shape) : context_(context), shape_(shape) {}

  std::string name() const override {
    return context_.compute_capability == 90 ? "cuda (wgmma)" : "cuda (mma.sync)";
  }

  Index saved_bytes() const override {
    Arena arena;
    lay_out_saved(arena, shape_);
    return arena.peak();
  }

  Index scratch_bytes() const override {
    Arena arena;
    lay_out_scratch(arena, context_, shape_);
    return arena.peak();
  }

  void forward(const DeltaArgs& args) override {
    const Pass pass = bind(args);
    prepare_chunks(context_, pass);
    scan_forward(context_, pass);
    norm_forward(context_, pass);
  }

  void backward(const DeltaArgs& args, const DeltaGrads& grads) override {
    Pass pass = bind(args);
    Arena scratch(args.workspace.scratch);
    pass.scratch = lay_out_scratch(scratch, context_, shape_);
    pass.d_out = aligned(grads.out, "grads.out");
    pass.d_projected = aligned(grads.projected, "grads.projected");
    norm_backward(context_, pass);
    scan_backward(context_, pass);
    chunk_backward(context_, pass);
    conv_backward(context_, pass);
    sum_partials(context_, pass.scratch, grads);
  }

 private:
  Pass bind(const DeltaArgs& args) const {
    if (args.table.rows > shape_.rows || args.table.slots > shape_.slots) {
      fail("cuda delta mixer: made for {} rows in {} slots, but called with {} in {}", shape_.rows,
           shape_.slots, args.table.rows, args.table.slots);
    }
    Arena saved(args.workspace.saved);
    Pass pass{};
    pass.shape = shape_;
    pass.table = args.table;
    pass.parameters = args.parameters;
    pass.projected = aligned(args.projected, "projected");
    pass.out = aligned(args.out, "out");
    pass.saved = lay_out_saved(saved, shape_);
    return pass;
  }

  Context context_;
  DeltaShape shape_;
};

std::string reason_to_decline(const DeltaShape& shape) {
  if (shape.type != DType::bf16) return fmt::format("it needs bf16, not {}", name_of(shape.type));
  if (shape.key_size != shape.value_size || (shape.key_size != 64 && shape.key_size != 128)) {
    return fmt::format("it needs keys and values both of size 64 or both of 128, not {} and {}",
                       shape.key_size, shape.value_size);
  }
  if (shape.key_heads < 1 || shape.value_heads < 1 || shape.value_heads % shape.key_heads != 0) {
    return fmt::format("{} value heads cannot share {} key heads evenly", shape.value_heads, shape.key_heads);
  }
  if (shape.conv_width > conv_taps) {
    return fmt::format("it needs a convolution of at most {} taps, not {}", conv_taps, shape.conv_width);
  }
  if (chunk_slots(shape) * chunk_rows * shape.value_heads > std::numeric_limits<std::int32_t>::max() / 2) {
    return fmt::format("{} rows of {} heads are too many for one pass", shape.rows, shape.value_heads);
  }
  return {};
}

}  // namespace
}  // namespace delta

Offer<DeltaMixer> make_delta_mixer(const Context& context, const DeltaShape& shape) {
  std::string reason = delta::reason_to_decline(shape);
  if (!reason.empty()) return {nullptr, std::move(reason)};
  return {std::make_unique<delta::Mixer>(context, shape), {}};
}

}  // namespace sheaf::cuda
