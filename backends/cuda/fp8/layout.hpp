#pragma once

#include "backend/fp8_linear.hpp"
#include "cuda/footprint.hpp"
#include "cuda/fp8/codes.hpp"

namespace sheaf::cuda::fp8 {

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

inline Copies lay_out_gradient(Arena& scratch, const LinearShape& shape) {
  return Copies::lay_out(Format::e5m2, shape.rows, shape.outputs, &scratch, &scratch);
}

inline Footprint footprint(const Context& context, const LinearShape& shape) {
  if (!is_available(context)) return {"fp8 needs compute capability 9.0 or later"};
  if (shape.inputs % 8 != 0 || shape.outputs % 8 != 0) return {"its sizes are no multiples of 8"};
  Arena saved;
  Arena scratch;
  const Factors factors(saved, scratch, shape);
  scratch.rewind(0);
  lay_out_gradient(scratch, shape);
  return {{}, saved.peak(), scratch.peak(), true};
}

}  // namespace sheaf::cuda::fp8
