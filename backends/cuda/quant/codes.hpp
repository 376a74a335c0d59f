#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arena.hpp"
#include "cuda/gpu.hpp"

// Matrices in fp8 (Micikevicius et al., arXiv:2209.05433) with one scale for each, and the casts that make
// them. A code is one fp8 value before its scale. docs/precision.md has the recipe.

namespace sheaf::cuda::fp8 {

/// e4m3 is for weights and activations. e5m2 has twice its range of exponents, and is for gradients.
enum class Format : std::uint8_t { e4m3, e5m2 };

SHEAF_INLINE constexpr float largest(Format format) { return format == Format::e4m3 ? 448 : 57344; }

/// One matrix's scale, on the device.
struct Scale {
  float value;  ///< of the code 1: a power of two, or NaN if the matrix holds a value that is not finite
  std::uint32_t sampled;   ///< the bits of the largest magnitude in a sample of the rows
  std::uint32_t exceeded;  ///< those of the largest of all, if the sample's scale cannot hold it; else 0
};

/// A row-major operand in fp8. Hopper multiplies fp8 only along rows, so sums run over the columns of both
/// operands.
struct Codes {
  static constexpr int line = 128;

  std::uint8_t* data = nullptr;
  Format format = Format::e4m3;
  Index rows = 0;
  Index cols = 0;          ///< padded with zeros to a multiple of 16
  Index stride = 0;        ///< a multiple of `line`
  Scale* scale = nullptr;  ///< null stands for 1

  Codes() = default;
  Codes(Arena& arena, Format type, Index row_count, Index col_count, Scale* shared_scale)
      : format(type),
        rows(row_count),
        cols(round_up(std::max<Index>(col_count, 1), 16)),
        stride(round_up(cols, line)),
        scale(shared_scale) {
    data = arena.take<std::uint8_t>(rows * stride);
  }

  SHEAF_INLINE explicit operator bool() const { return data != nullptr; }

  /// The same bytes, for code that only moves them.
  Matrix pairs() const { return {data, DType::bf16, rows, cols / 2, stride / 2}; }
};

/// A matrix's codes in either layout or in both, with one format and one scale.
struct Copies {
  Codes plain;
  Codes transposed;

  /// Takes each layout from its arena, if it has one. The scale lies with the transposed copy, if any.
  static Copies lay_out(Format format, Index rows, Index cols, Arena* for_plain, Arena* for_transposed) {
    auto* scale = (for_transposed != nullptr ? for_transposed : for_plain)->take<Scale>(1);
    return {for_plain != nullptr ? Codes(*for_plain, format, rows, cols, scale) : Codes(),
            for_transposed != nullptr ? Codes(*for_transposed, format, cols, rows, scale) : Codes()};
  }

  SHEAF_INLINE const Codes& either() const { return plain ? plain : transposed; }
};

/// Of every `period` rows, a multiple of `Codes::line`, only the first `*count` hold values.
struct FilledRows {
  const std::int32_t* count = nullptr;  ///< on the device; null if all do
  int period = 0;
};

/// Rounds the bf16 matrix `from` to the nearest codes, and sets their scale. Each row is first multiplied by
/// its entry in `row_factors`, if given; a factor of zero gives zeros whatever the row holds. After the
/// filled rows come zeros, to the next multiple of `Codes::line` above their count, and the rest is not
/// written.
void quantize(const Context& context, const Matrix& from, const Copies& to,
              const float* row_factors = nullptr, FilledRows filled = {});

/// The codes of a frozen weight, in the block that holds them.
inline Codes held(const Matrix& weight, void* block) {
  Arena arena(block);
  return Copies::lay_out(Format::e4m3, weight.rows, weight.cols, &arena, nullptr).plain;
}

/// Fills `to`, and returns it with the scale of `from`.
Codes transpose(const Context& context, const Codes& from, Codes to);

/// Hopper's tensor cores keep about 14 bits of an fp8 sum, and cut off the rest. DeepSeek-V3
/// (arXiv:2412.19437, section 3.3.2) describes this, and promotion.
enum class Accumulation : std::uint8_t {
  fast,      ///< all of it in the tensor cores: for short sums of terms of like size
  promoted,  ///< short stretches of it, which are added in fp32
};

/// out = a · bᵀ + addend. At most one operand is e5m2.
struct Gemm {
  Codes a;
  Codes b;
  Matrix out;     ///< bf16 or fp32, with columns in multiples of 8
  Matrix addend;  ///< optional; of the type of `out`, and may be `out` itself
  Accumulation accumulation = Accumulation::promoted;
};

/// dweight = dyᵀ · x, from the transposed copies, added to what it holds if `accumulate`.
inline Gemm weight_grad(const Codes& dy, const Codes& x, const Matrix& dweight, bool accumulate) {
  return {dy, x, dweight, accumulate ? dweight : Matrix{}};
}

/// Whether a layer's three GEMMs save more time than the casts take. The saving grows with the product of
/// its three sizes, and the casts with the three matrices. `break_even` is where they meet on an H100.
inline bool gains(const Gpu& gpu, Index rows, Index inputs, Index outputs, Index break_even) {
  if (gpu.tuning.always_fp8) return true;
  const auto cost = [&](Index size) { return static_cast<double>(break_even) / static_cast<double>(size); };
  return rows > 0 && inputs > 0 && outputs > 0 && cost(rows) + cost(inputs) + cost(outputs) < 1;
}

inline constexpr Index linear_break_even = 512;
/// Lower, since the head's largest matrix is cast where it is made.
inline constexpr Index head_break_even = 384;

}  // namespace sheaf::cuda::fp8
