#pragma once

#include "backend/fp8_linear.hpp"
#include "kernels/gate.hpp"
#include "kernels/norm.hpp"
#include "kernels/swiglu.hpp"

namespace sheaf {

/// The up projection's columns follow the gate's.
inline SwigluArgs swiglu_args(const LinearInput& input) {
  Matrix gate_up = input.gate;
  gate_up.cols *= 2;
  return {gate_up, input.row_scales};
}

/// Runs the input's step, if it has one, as a pass of its own.
inline void run_step(const Device& device, const LinearInput& in, const Matrix& out) {
  switch (in.step) {
    case LinearInput::Step::rms_norm:
      return rms_norm(device, {in.x, in.x.cols, in.weight, in.offset, in.eps}, out);
    case LinearInput::Step::sigmoid_gate:
      return sigmoid_gate(device, in.x, in.gate, out);
    case LinearInput::Step::silu_gate:
      return swiglu(device, swiglu_args(in), out);
    case LinearInput::Step::none:
      return;
  }
}

}  // namespace sheaf
