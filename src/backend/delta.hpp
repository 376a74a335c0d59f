#pragma once

#include "backend/operation.hpp"
#include "core/pieces.hpp"

namespace sheaf {

struct DeltaShape {
  DType type = DType::f32;
  Index key_heads = 0;
  Index value_heads = 0;  ///< consecutive value heads share one key head
  Index key_size = 0;
  Index value_size = 0;
  Index conv_width = 4;
  float norm_eps = 1e-6F;
  // Upper bounds for the table of a call.
  Index rows = 0;
  Index slots = 0;
  bool sigmoid_gate = false;  ///< the output's gate is sigmoid(z), and not SiLU(z)

  // The projection's columns are [all q | all k | all v | z | b | a].
  SHEAF_INLINE Index key_width() const { return key_heads * key_size; }
  SHEAF_INLINE Index value_width() const { return value_heads * value_size; }
  SHEAF_INLINE Index conv_channels() const { return 2 * key_width() + value_width(); }
  SHEAF_INLINE Index z_column() const { return conv_channels(); }
  SHEAF_INLINE Index b_column() const { return z_column() + value_width(); }
  SHEAF_INLINE Index a_column() const { return b_column() + value_heads; }
  SHEAF_INLINE Index projected_width() const { return a_column() + value_heads; }

  bool operator==(const DeltaShape&) const = default;
};

/// The mixer's small parameters, or their gradients. Always fp32.
struct DeltaParameters {
  float* conv = nullptr;     ///< [conv_channels, conv_width]; the last tap is the current row's
  float* a_log = nullptr;    ///< [value_heads]
  float* dt_bias = nullptr;  ///< [value_heads]
  float* norm = nullptr;     ///< [value_size], a plain factor
};

/// Every piece is a whole document: the convolution's history and the state start at zero.
struct DeltaArgs {
  PieceTable table;
  Matrix projected;  ///< [rows, projected_width]
  DeltaParameters parameters;
  Matrix out;  ///< [rows, value_width]; `backward` may read what `forward` left here
  Workspace workspace;
};

struct DeltaGrads {
  Matrix out;                  ///< the input of `backward`, which may overwrite it
  Matrix projected;            ///< overwritten
  DeltaParameters parameters;  ///< each may be absent
  bool accumulate = false;     ///< add to the parameters' gradients instead of overwriting them
};

/// Gated DeltaNet (Yang et al., arXiv:2412.06464) between its two projections: causal convolution with SiLU,
/// L2 norms of q and k, the gates, the delta rule, and the output's RMS norm gated by SiLU(z).
class DeltaMixer : public Operation {
 public:
  virtual void forward(const DeltaArgs& args) = 0;
  virtual void backward(const DeltaArgs& args, const DeltaGrads& grads) = 0;
};

}  // namespace sheaf
