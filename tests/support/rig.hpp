#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/device.hpp"
#include "core/dispatch.hpp"
#include "core/matrix.hpp"
#include "core/pieces.hpp"

namespace sheaf::test {

/// The device of all tests. Skips the running test where the build's hardware is missing.
const Device& device();

/// Normal values that bf16 holds exactly, so that both types get the same inputs.
std::vector<float> normal_values(Index count, std::uint64_t seed, float deviation = 1);

/// ‖a − b‖₂ / max(‖b‖₂, floor). Infinite if anything is not finite or the sizes differ.
double relative_error(std::span<const float> a, std::span<const float> b, double floor = 1e-12);

bool same_bits(std::span<const float> a, std::span<const float> b);

/// Whole documents in row order; a length of 0 is an empty slot. `gap` unused rows follow each.
std::vector<Piece> pieces_of(const std::vector<Index>& lengths, Index gap = 0);

/// Owns a test's device memory.
class Rig {
 public:
  /// Filled with 0xff, which is a NaN in every float type and -1 in every integer type.
  void* poisoned(Index bytes);

  template <class T>
  T* array(const std::vector<T>& values) {
    auto* data = static_cast<T*>(poisoned(static_cast<Index>(values.size() * sizeof(T))));
    device().upload<T>(data, values);
    return data;
  }

  /// Poisoned, with rows aligned as an `Arena` aligns them.
  Matrix matrix(DType type, Index rows, Index cols);
  Matrix matrix(DType type, Index rows, Index cols, std::span<const float> values);

  PieceTable table(const std::vector<Piece>& pieces, Index rows);

  /// `experts_of` and `shares` are [rows, top_k].
  Dispatch dispatch(const PieceTable& table, const std::vector<std::int32_t>& experts_of,
                    const std::vector<float>& shares, Index experts, Index alignment);

 private:
  std::vector<Device::Block> blocks_;
};

// Values are dense and row-major on the host.
void write(const Matrix& matrix, std::span<const float> values);
std::vector<float> read(const Matrix& matrix);

/// Gives a table or a dispatch new content at the same addresses, as between replays of a graph.
void write(const PieceTable& table, const std::vector<Piece>& pieces);
void write(const Dispatch& dispatch, const PieceTable& table, const std::vector<std::int32_t>& experts_of,
           const std::vector<float>& shares);

}  // namespace sheaf::test
