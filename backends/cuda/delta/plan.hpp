#pragma once

#include <algorithm>
#include <limits>

#include "cuda/delta/kernels.hpp"
#include "cuda/plan.hpp"

namespace sheaf::cuda {
namespace delta {

inline Index chunk_slots(const DeltaShape& shape) {
  return PieceTable{.slots = shape.slots, .rows = shape.rows}.chunk_slots();
}

/// Enough blocks for the hardware to balance them, but not one for each of many slots that are often empty.
inline Index scan_blocks(const Gpu& gpu, const DeltaShape& shape) {
  const Index ranks = ceil_div(Index{8} * gpu.multiprocessors, shape.value_heads);
  return std::min(shape.slots, ranks) * shape.value_heads;
}

/// Each has a block for each key head, and all blocks run at once.
inline int count_stretches(const Gpu& gpu, const DeltaShape& shape) {
  return static_cast<int>(
      std::max<Index>(1, std::min(gpu.multiprocessors / shape.key_heads, chunk_slots(shape))));
}

inline Bf16* take_states(Arena& arena, const DeltaShape& shape, Index places) {
  return arena.take<Bf16>(places * shape.key_size * shape.value_width());
}

inline MatrixOf<Bf16> take_rows(Arena& arena, const DeltaShape& shape, Index cols) {
  return typed<Bf16>(arena.matrix(DType::bf16, shape.rows, cols));
}

inline Partials take_partials(Arena& arena, Index count, Index width) {
  return {arena.take<float>(count * width), static_cast<int>(count), static_cast<int>(width)};
}

inline Saved lay_out_saved(Arena& arena, const Gpu& gpu, const DeltaShape& shape) {
  const Index chunks = chunk_slots(shape);
  const int stretches = count_stretches(gpu, shape);
  const Index saved_in_each = Stretches::of(static_cast<int>(chunks), stretches).saved_in_each();
  return {.documents = arena.take<Document>(shape.slots),
          .keys = take_rows(arena, shape, 2 * shape.key_width()),
          .key_factors = arena.take<float>(chunks * 2 * shape.key_heads * chunk_rows),
          .gates = arena.take<ChunkGates>(chunks * shape.value_heads),
          .triangles = arena.take<Triangles>(chunks * shape.value_heads),
          .states = take_states(arena, shape, stretches * saved_in_each),
          .updates = take_rows(arena, shape, shape.value_width()),
          .out_factors = arena.take<float>(chunks * shape.value_heads * chunk_rows)};
}

inline Scratch lay_out_scratch(Arena& arena, const Gpu& gpu, const DeltaShape& shape) {
  const Index stretches = count_stretches(gpu, shape);
  return {.d_states = take_states(arena, shape, ceil_div(shape.rows, chunk_rows)),
          .states = take_states(arena, shape, stretches),
          .halos = typed<Bf16>(arena.matrix(DType::bf16, stretches * conv_history, shape.conv_channels())),
          .channels = arena.take<ConvChannel>(stretches * shape.conv_channels()),
          .conv = take_partials(arena, stretches, shape.conv_channels() * shape.conv_width),
          .a_log = take_partials(arena, chunk_slots(shape), shape.value_heads),
          .dt_bias = take_partials(arena, chunk_slots(shape), shape.value_heads),
          .norm = take_partials(arena, scan_blocks(gpu, shape), shape.value_size)};
}

inline std::string objection(const Gpu& gpu, const DeltaShape& shape) {
  if (shape.type != DType::bf16) return fmt::format("it needs bf16, not {}", name_of(shape.type));
  if (gpu.compute_capability < 90) return "it needs compute capability 9.0 or later";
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

}  // namespace delta

inline Plan plan_for(const Gpu& gpu, const DeltaShape& shape) {
  if (std::string reason = delta::objection(gpu, shape); !reason.empty()) return {std::move(reason)};
  Arena saved;
  Arena scratch;
  delta::lay_out_saved(saved, gpu, shape);
  delta::lay_out_scratch(scratch, gpu, shape);
  return {{},           Path::own,     false, fmt::format("cuda ({})", gpu.instruction_name()),
          saved.peak(), scratch.peak()};
}

}  // namespace sheaf::cuda
