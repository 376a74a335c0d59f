#pragma once

#include "cuda/footprint.hpp"
#include "cuda/fp8/head/kernels.hpp"
#include "cuda/head/layout.hpp"

namespace sheaf::cuda::fp8::head {

struct Scratch {
  static constexpr Index products = 2;

  Chunk chunk;
  Copies scaled_x;  ///< times the rows' factors, which a sum over the rows cannot apply afterwards
  std::int32_t* counters;

  Scratch(Arena& arena, const HeadShape& shape, Index rows) {
    // First, so that it stays in place from one chunk to the next.
    chunk.weight = Copies::lay_out(Format::e4m3, shape.vocabulary, shape.hidden, &arena, &arena);
    chunk.x = Copies::lay_out(Format::e4m3, rows, shape.hidden, &arena, nullptr).plain;
    chunk.spans = ceil_div(shape.vocabulary, span);
    chunk.sums = arena.take<SpanSum>(chunk.spans * rows);
    chunk.target_logits = arena.take<float>(rows);
    chunk.powers = Codes(arena, Format::e4m3, rows, shape.vocabulary, nullptr);
    chunk.shares = arena.take<float>(chunk.spans * rows);
    chunk.factors = arena.take<float>(rows);
    chunk.d_logits = Codes(arena, Format::e5m2, shape.vocabulary, rows, nullptr);
    chunk.x_sums = arena.matrix(DType::f32, rows, shape.hidden);
    scaled_x = Copies::lay_out(Format::e4m3, rows, shape.hidden, nullptr, &arena);
    counters = arena.take<std::int32_t>(products);
  }
};

inline Footprint footprint(const Context& context, const HeadShape& shape) {
  Footprint needs = cuda::head::footprint<Scratch>(context, shape);
  needs.runs_in_fp8 = true;
  return needs;
}

}  // namespace sheaf::cuda::fp8::head
