#pragma once

#include "backend/fp8_linear.hpp"
#include "cuda/plan.hpp"
#include "cuda/quant/codes.hpp"

namespace sheaf::cuda {
namespace fp8 {

/// The forward GEMM's operands. Their transposes are saved, since the two gradients sum over the rows and
/// over the outputs. A frozen layer saves nothing.
struct Operands {
  Copies x;
  Copies weight;
  float* row_scratch;

  Operands(Arena& saved, Arena& scratch, const LinearShape& shape)
      : x(Copies::lay_out(Format::e4m3, shape.rows, shape.inputs, &scratch, shape.frozen ? nullptr : &saved)),
        weight(shape.frozen ? Copies()
                            : Copies::lay_out(Format::e4m3, shape.outputs, shape.inputs, &scratch, &saved)),
        row_scratch(scratch.take<float>(shape.rows)) {}
};

struct BackwardScratch {
  Copies dy;
  Codes weight;  ///< a frozen one's transpose

  BackwardScratch(Arena& arena, const LinearShape& shape)
      : dy(Copies::lay_out(Format::e5m2, shape.rows, shape.outputs, &arena, shape.frozen ? nullptr : &arena)),
        weight(shape.frozen ? Codes(arena, Format::e4m3, shape.inputs, shape.outputs, nullptr) : Codes()) {}
};

/// Runs the input's step and casts its result to e4m3. `row_scratch` has a value for each row.
void quantize_input(const Context& context, const LinearInput& input, const Copies& to, float* row_scratch);

}  // namespace fp8

inline Plan plan_for(const Gpu& gpu, const LinearShape& shape) {
  if (!fp8::gains(gpu, shape.rows, shape.inputs, shape.outputs, fp8::linear_break_even))
    return {"it is too small to gain"};
  if (!gpu.has_fp8()) return {"fp8 needs compute capability 9.0 or later"};
  if (shape.inputs % 8 != 0 || shape.outputs % 8 != 0) return {"its sizes are no multiples of 8"};
  Arena saved;
  Arena scratch;
  const fp8::Operands counted(saved, scratch, shape);
  scratch.rewind(0);
  const fp8::BackwardScratch backward(scratch, shape);
  return {{},           Path::library, true, shape.frozen ? "cuda (fp8, held so)" : "cuda (fp8)",
          saved.peak(), scratch.peak()};
}

}  // namespace sheaf::cuda
