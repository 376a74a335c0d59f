#pragma once

#include "kernels/affine.hpp"
#include "model/block.hpp"

// The layers of the vision encoder. Every rank holds all of their parameters, and their backward passes add
// to the gradients. The residual stream is fp32, and its gradient has the run's type.

namespace sheaf {

struct EncoderContext {
  const VisionConfig& config;
  DType type;
  Tower tower;
  Backend& backend;
  Parameters& parameters;
  Attention& attention;

  const Device& device() const { return backend.device(); }

  /// `name` follows "model.visual.". The matrix has a row for each entry of the shape's first extent.
  const Parameter& declare_matrix(const std::string& name, const std::vector<Index>& shape) const;
  const Parameter& declare_vector(const std::string& name, Index size, float value) const;
};

/// A linear layer with a bias. `work` is scratch for its output in fp32, which is then rounded only once.
class Affine {
 public:
  /// `shape` is that of the stored weight, outputs first.
  Affine(const EncoderContext& context, const std::string& name, const std::vector<Index>& shape);

  /// y = x · weightᵀ + bias + addend in the first `used` rows, and zero in the others.
  void forward(const Rounded& x, Index used, float* work, const Matrix& y, const Matrix& addend = {}) const;
  /// The same without an addend, and `activation` = GELU(y).
  void activate(Gelu kind, const Rounded& x, Index used, float* work, const Matrix& y,
                const Rounded& activation) const;
  /// `dx` is optional.
  void backward(const Matrix& x, const Matrix& dy, float* work, const Matrix& dx) const;

 private:
  Matrix multiply(const Rounded& x, float* work) const;

  Backend& backend_;
  const Parameter& weight_;
  const Parameter& bias_;
};

class LayerNorm {
 public:
  struct Buffers {
    Matrix out;  ///< without a gap between its rows, so that several can be read as one
    Matrix d_out;
    RowStatistics* statistics = nullptr;
  };

  LayerNorm(const EncoderContext& context, const std::string& name);

  Buffers lay_out(Arenas& arenas, Index rows) const;
  /// With `work`, which is scratch for the output in fp32, `d_out` gets the output's rest.
  void forward(const Buffers& buffers, const Matrix& x, float* work = nullptr) const;
  /// Adds the input's gradient to `grad`, or overwrites it.
  void backward(const Buffers& buffers, const Matrix& x, float* work, const Matrix& grad, bool add) const;

 private:
  LayerNormArgs args(const Buffers& buffers, const Matrix& x) const;

  const EncoderContext& context_;
  const Parameter& weight_;
  const Parameter& bias_;
};

/// second(GELU(first(norm(x)))), where `group` normed rows form one row of the rest.
class GeluMlp {
 public:
  struct Shape {
    Index group = 1;
    Index width = 0;
    Index outputs = 0;
    Gelu kind = Gelu::tanh;
    bool two_parts = false;  ///< whether the forward products also take the rests of their inputs
  };

  struct Buffers {
    LayerNorm::Buffers norm;
    Matrix raised;
    Matrix activation;
    Matrix d_activation;
    float* work = nullptr;
  };

  GeluMlp(const EncoderContext& context, const std::string& norm_name, const std::string& prefix,
          const Shape& shape);

  Buffers lay_out(Arenas& arenas, Index rows) const;
  void forward(const Buffers& buffers, const Matrix& x, Index used, const Matrix& out,
               const Matrix& addend) const;
  /// `d_out` may be `grad`, which then gains the input's gradient. Otherwise it is overwritten.
  void backward(const Buffers& buffers, const Matrix& x, const Matrix& d_out, const Matrix& grad) const;

 private:
  Matrix grouped(const Matrix& normed) const;

  const EncoderContext& context_;
  Shape shape_;
  LayerNorm norm_;
  Affine first_;
  Affine second_;
};

/// The frames that go through the encoder together.
struct PatchRows {
  PieceTable table;
  Index used = 0;  ///< the rows that the frames fill, from the first on
  Matrix angles;
};

/// Attention within each frame, and an MLP.
class EncoderLayer {
 public:
  EncoderLayer(const EncoderContext& context, const std::string& prefix);

  void plan(Arenas& arenas, const PatchRows& rows) const { lay_out(arenas, rows); }
  /// `out` may be `x`, if no backward pass follows.
  void forward(const PatchRows& rows, Arenas arenas, const Matrix& x, const Matrix& out) const;
  /// `grad` holds the output's gradient before, and the input's after.
  void backward(const PatchRows& rows, Arenas arenas, const Matrix& x, const Matrix& grad) const;

 private:
  struct Buffers {
    LayerNorm::Buffers norm;
    Matrix qkv;
    Matrix d_qkv;
    Matrix turned;  ///< the queries and the keys after RoPE
    Matrix d_turned;
    AttentionArgs core;
    AttentionGrads d_core;
    Matrix middle;  ///< the residual stream between the two halves
    float* work = nullptr;
    GeluMlp::Buffers mlp;
  };

  Buffers lay_out(Arenas& arenas, const PatchRows& rows) const;

  const EncoderContext& context_;
  LayerNorm norm_;
  Affine project_;
  Affine output_;
  GeluMlp mlp_;
};

}  // namespace sheaf
