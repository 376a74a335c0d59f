#pragma once

#include <algorithm>

#include "core/error.hpp"
#include "cuda/footprint.hpp"
#include "cuda/head/head.hpp"
#include "cuda/head/kernels.hpp"

namespace sheaf::cuda::head {

struct Scratch {
  Chunk chunk;
  Scaling scaling;
  Matrix x_sums;  ///< the input's gradient before it is scaled

  Scratch(Arena& arena, const HeadShape& shape, Index rows) {
    // Whole cache lines for each row of a box.
    chunk.powers = arena.matrix(DType::bf16, rows, round_up(shape.vocabulary, gemm::panel))
                       .col_range(0, shape.vocabulary);
    chunk.parts = arena.matrix(DType::f32, ceil_div(shape.vocabulary, gemm::tile_cols), rows);
    chunk.target_logits = arena.take<float>(rows);
    chunk.references = arena.take<float>(rows);
    chunk.others = arena.take<float>(rows);
    chunk.control = arena.take<Control>(1);
    scaling.factors = arena.take<float>(rows);
    scaling.x = arena.matrix(DType::bf16, rows, shape.hidden);
    x_sums = arena.matrix(DType::f32, rows, shape.hidden);
  }
};

/// Equal chunks of whole tiles, as few as the memory allows: each reads and writes the weight's gradient.
inline Index chunk_rows_for(const HeadShape& shape, Index chunk_bytes) {
  constexpr Index unit = 2 * gemm::tile_rows;
  constexpr Index enough = 16384;
  const Index most =
      std::clamp(chunk_bytes / (shape.vocabulary * size_of(shape.type)) / unit * unit, unit, enough);
  const Index rows = std::max(shape.rows, Index{1});
  return round_up(ceil_div(rows, ceil_div(rows, most)), unit);
}

template <class Buffers>
inline Index bytes_of_chunk(const HeadShape& shape, Index rows) {
  Arena arena;
  const Buffers buffers(arena, shape, rows);
  return arena.peak();
}

inline std::string objection(const Context& context, const HeadShape& shape, const HeadOptions& options) {
  if (const char* obstacle = gemm::obstacle(context, shape.type, options.instruction)) return obstacle;
  if (shape.hidden % 8 != 0) return fmt::format("the hidden size {} must be a multiple of 8", shape.hidden);
  return {};
}

/// `Buffers` is this head's `Scratch`, or that of the head in fp8.
template <class Buffers = Scratch>
Footprint footprint(const Context& context, const HeadShape& shape) {
  const HeadOptions options{best_instruction(context)};
  return {objection(context, shape, options), 0,
          bytes_of_chunk<Buffers>(shape, chunk_rows_for(shape, options.chunk_bytes))};
}

}  // namespace sheaf::cuda::head
