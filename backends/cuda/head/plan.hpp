#pragma once

#include <algorithm>

#include "backend/head.hpp"
#include "cuda/head/fp8_kernels.hpp"
#include "cuda/head/kernels.hpp"
#include "cuda/plan.hpp"
#include "kernels/chunked_head.hpp"

namespace sheaf::cuda {
namespace head {

struct Scratch {
  Chunk chunk;
  Scaling scaling;
  Matrix x_sums;  ///< the input's gradient before it is scaled

  Scratch(Arena& arena, const HeadShape& shape, Index rows) {
    // Whole cache lines for each row of a box.
    chunk.exps = arena.matrix(DType::bf16, rows, round_up(shape.vocabulary, gemm::panel))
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

struct Fp8Scratch {
  static constexpr Index gemms = 2;

  fp8::head::Chunk chunk;
  fp8::Copies scaled_x;  ///< times the rows' factors, which a sum over the rows cannot apply afterwards
  std::int32_t* counters;

  Fp8Scratch(Arena& arena, const HeadShape& shape, Index rows) {
    using namespace fp8;
    // First, so that it stays in place from one chunk to the next.
    chunk.weight = Copies::lay_out(Format::e4m3, shape.vocabulary, shape.hidden, &arena, &arena);
    chunk.x = Copies::lay_out(Format::e4m3, rows, shape.hidden, &arena, nullptr).plain;
    chunk.spans = ceil_div(shape.vocabulary, fp8::head::span);
    chunk.sums = arena.take<fp8::head::SpanSum>(chunk.spans * rows);
    chunk.target_logits = arena.take<float>(rows);
    chunk.exps = Codes(arena, Format::e4m3, rows, shape.vocabulary, nullptr);
    chunk.shares = arena.take<float>(chunk.spans * rows);
    chunk.factors = arena.take<float>(rows);
    chunk.dlogits = Codes(arena, Format::e5m2, shape.vocabulary, rows, nullptr);
    chunk.x_sums = arena.matrix(DType::f32, rows, shape.hidden);
    scaled_x = Copies::lay_out(Format::e4m3, rows, shape.hidden, nullptr, &arena);
    counters = arena.take<std::int32_t>(gemms);
  }
};

struct CublasFp8Scratch {
  fp8::Copies weight;
  fp8::Copies x;
  fp8::Copies scaled_x;  ///< times the rows' factors, which a sum over the rows cannot apply afterwards
  fp8::Copies dlogits;   ///< divided by them
  Matrix logits;         ///< with columns in eights; those past the vocabulary hold anything
  Matrix x_sums;
  float* factors;
  float* inverses;

  CublasFp8Scratch(Arena& arena, const HeadShape& shape, Index rows) {
    using fp8::Format;
    const Index tokens = round_up(shape.vocabulary, 8);
    // First, so that it stays in place from one chunk to the next.
    weight = fp8::Copies::lay_out(Format::e4m3, tokens, shape.hidden, &arena, &arena);
    x = fp8::Copies::lay_out(Format::e4m3, rows, shape.hidden, &arena, nullptr);
    scaled_x = fp8::Copies::lay_out(Format::e4m3, rows, shape.hidden, nullptr, &arena);
    dlogits = fp8::Copies::lay_out(Format::e5m2, rows, shape.vocabulary, &arena, &arena);
    logits = arena.matrix(DType::bf16, rows, tokens);
    x_sums = arena.matrix(DType::f32, rows, shape.hidden);
    factors = arena.take<float>(rows);
    inverses = arena.take<float>(rows);
  }
};

inline constexpr Index chunk_unit = 2 * gemm::tile_rows;

/// Equal chunks of whole tiles, as few as the memory allows: each reads and writes the weight's gradient.
inline Index chunk_rows_for(const Gpu& gpu, const HeadShape& shape) {
  constexpr Index enough = 16384;
  const Index most =
      std::clamp(gpu.tuning.logit_bytes / (shape.vocabulary * size_of(shape.type)) / chunk_unit * chunk_unit,
                 chunk_unit, enough);
  return even_chunk_rows(shape.rows, most, chunk_unit);
}

}  // namespace head

/// Declines where cuBLASLt's bf16 GEMMs should run, which need no head of this backend's.
inline Plan plan_for(const Gpu& gpu, const HeadShape& shape) {
  if (const char* reason = gemm::objection(gpu, shape.type)) return {reason};
  if (shape.hidden % 8 != 0) return {"the hidden size is no multiple of 8"};
  const Path path = gpu.has_tcgen05() ? Path::library : Path::own;
  const Index break_even = path == Path::own ? fp8::head_break_even : fp8::linear_break_even;
  const bool fp8 = shape.fp8 && fp8::gains(gpu, shape.rows, shape.hidden, shape.vocabulary, break_even);
  if (path == Path::library && !fp8) return {"cuBLASLt uses tcgen05"};

  const Index rows = head::chunk_rows_for(gpu, shape);
  Arena scratch;
  std::string kernels;
  if (path == Path::library) {
    kernels = "fp8, cuBLASLt products";
    const head::CublasFp8Scratch counted(scratch, shape, rows);
  } else if (fp8) {
    kernels = fmt::format("fp8, softmax and cast fused into a {} product", gpu.instruction_name());
    const head::Fp8Scratch counted(scratch, shape, rows);
  } else {
    kernels = fmt::format("softmax fused into a {} product", gpu.instruction_name());
    const head::Scratch counted(scratch, shape, rows);
  }
  return {{}, path, fp8, fmt::format("cuda ({}, {} rows at a time)", kernels, rows), 0, scratch.peak()};
}

}  // namespace sheaf::cuda
