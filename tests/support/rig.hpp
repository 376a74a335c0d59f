#pragma once

#include "check/rig.hpp"

namespace sheaf::test {

/// The device of all tests. Skips the running test where the build's hardware is missing.
const Device& device();

using check::normal_values;
using check::pieces_of;
using check::relative_error;
using check::same_bits;

/// Owns a test's device memory.
struct Rig : check::Rig {
  Rig() : check::Rig(test::device()) {}
};

// As a rig's own, for memory that any rig owns.
inline void write(const Matrix& matrix, std::span<const float> values) { Rig().write(matrix, values); }
inline void write(const PieceTable& table, const std::vector<Piece>& pieces) { Rig().write(table, pieces); }
inline std::vector<float> read(const Matrix& matrix) { return Rig().read(matrix); }

}  // namespace sheaf::test
