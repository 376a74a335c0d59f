#pragma once

#include "core/device.hpp"
#include "core/matrix.hpp"

namespace sheaf {

/// out = x ⊙ sigmoid(gate).
void sigmoid_gate(const Device& device, const Matrix& x, const Matrix& gate, const Matrix& out);

/// `grad` holds the output's gradient before, and that of `x` after.
void sigmoid_gate_backward(const Device& device, const Matrix& x, const Matrix& gate, const Matrix& grad,
                           const Matrix& d_gate);

}  // namespace sheaf
