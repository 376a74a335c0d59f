#pragma once

#include <cstdint>

#include "backend/delta.hpp"
#include "cuda/context.hpp"

// What the kernels of the delta mixer share. For one chunk and one value head, with S the state before it:
//
//   γ = the running sum of the log decays g,  Γ_ij = exp(γ_i - γ_j) for i ≥ j,  e = exp(γ),  d = exp(γ_63 -
//   γ) M = (Γ ⊙ (I + strictly lower part of β K Kᵀ)⁻¹) β        the "solver" P = Γ ⊙ Q Kᵀ the "scores" U = M
//   (V - e K S)                                        the "updates" O = e Q S + P U,    S' = e_63 S + Kᵀ d U
//
// β, e and d scale rows. No exponent is positive, so no decay can overflow. Only the two scans walk a
// document in order; the other kernels take all chunks or all rows at once.

namespace sheaf::cuda::delta {

inline constexpr int chunk_size = static_cast<int>(chunk_rows);
inline constexpr int conv_taps = 4;  ///< a narrower convolution gets leading zeros

/// A lower triangle is stored as its 36 blocks of 8 x 8.
inline constexpr int triangle_elements = 36 * 64;

/// Rows past a chunk's length have no decay, and slopes of zero.
struct alignas(16) ChunkGates {
  float from_start[chunk_size];   ///< e
  float to_end[chunk_size];       ///< d
  float log2_decay[chunk_size];   ///< γ in base 2
  float a_slope[chunk_size];      ///< ∂g/∂a
  float a_log_slope[chunk_size];  ///< ∂g/∂A_log
  float b_slope[chunk_size];      ///< (1 - β) / β, which turns dV · U into the gradient of b
};

struct Triangles {
  Bf16 solver[triangle_elements];
  Bf16 scores[triangle_elements];
};

/// The rows of one chunk.
struct Span {
  int first_row;
  int length;
};

struct alignas(16) Document {
  std::int32_t first_row;
  std::int32_t length;
  std::int32_t first_chunk;
};

struct Saved {
  Document* documents;   ///< [slots], the longest first, so that the scans end together
  MatrixOf<Bf16> keys;   ///< [rows, all q | all k], normalised
  float* key_factors;    ///< [chunks, key_heads, q and k, chunk_size]: what normalised them
  ChunkGates* gates;     ///< [chunks, value_heads]
  Triangles* triangles;  ///< [chunks, value_heads]
  Bf16* states;          ///< Sᵀ between chunks; see `StateMap`
  MatrixOf<Bf16> updates;
  MatrixOf<Bf16> raw_out;  ///< O
};

/// Each block's share of a parameter's gradient: [count, width].
struct Partials {
  float* values;
  int count;
  int width;
};

struct Scratch {
  Bf16* d_states;
  MatrixOf<Bf16> d_activated;  ///< [rows, conv_channels]: the gradient of the convolution's SiLU
  Partials conv;
  Partials a_log;
  Partials dt_bias;
  Partials norm;
};

/// The argument of every kernel. The forward pass leaves the last three members empty.
struct Pass {
  DeltaShape shape;
  PieceTable table;
  DeltaParameters parameters;
  MatrixOf<Bf16> projected;
  MatrixOf<Bf16> out;
  Saved saved;
  Scratch scratch;
  MatrixOf<Bf16> d_out;
  MatrixOf<Bf16> d_projected;

  SHEAF_INLINE int key_heads() const { return static_cast<int>(shape.key_heads); }
  SHEAF_INLINE int value_heads() const { return static_cast<int>(shape.value_heads); }
  /// Value heads for each key head.
  SHEAF_INLINE int group() const { return value_heads() / key_heads(); }
  SHEAF_INLINE Index chunk_head(int chunk, int head) const { return chunk * shape.value_heads + head; }
  SHEAF_INLINE Index key_factors_offset(int chunk, int key_head) const {
    return (chunk * shape.key_heads + key_head) * 2 * chunk_size;
  }
};

// The stages, in order. Beside each are the kilobytes that it moves for a row, with 16 and 32 heads of 128.

/// Convolves and normalises q and k, and computes the gates, M and P. 21
void prepare_chunks(const Context& context, const Pass& pass);
/// Convolves v and runs the rule: the states, U and O. 53
void scan_forward(const Context& context, const Pass& pass);
/// The gated norm of O. 24
void norm_forward(const Context& context, const Pass& pass);

/// Turns `d_out` into dO in place, and writes the gradient of z. 40
void norm_backward(const Context& context, const Pass& pass);
/// The states' gradients and dV. 45
void scan_backward(const Context& context, const Pass& pass);
/// The gradients of q and k before their norms, and of the gates. 73
void chunk_backward(const Context& context, const Pass& pass);
/// The gradients of the convolution's input and weights. 48
void conv_backward(const Context& context, const Pass& pass);
void sum_partials(const Context& context, const Scratch& scratch, const DeltaGrads& grads);

}  // namespace sheaf::cuda::delta
