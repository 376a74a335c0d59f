#pragma once

#include "kernels/affine.hpp"
#include "kernels/norm.hpp"
#include "model/block.hpp"

namespace sheaf {

/// RMSNorm (Zhang and Sennrich, arXiv:1910.07467) over each run of `size` columns, optionally followed by
/// RoPE; or LayerNorm over whole fp32 rows, whose backward pass always adds to its parameters' gradients.
class Norm {
 public:
  enum class Kind : std::uint8_t { rms, layer };

  struct Buffers {
    Matrix x;
    Matrix angles;                        ///< optional
    float* partials = nullptr;            ///< scratch
    RowStatistics* statistics = nullptr;  ///< for LayerNorm
  };

  /// The decoder's RMSNorm. With several `streams`, a row has so many runs, and each has its own factors.
  Norm(const ModelContext& context, const std::string& name, Index size, Index streams = 1);
  Norm(const ModelContext& context, const std::string& name, Index size, Kind kind, float eps,
       float offset = 0);

  Parameter& weight() const { return weight_; }

  /// For RMSNorm.
  Buffers lay_out(Arena& scratch, const Matrix& x, const Matrix& angles = {}) const;
  /// Instead of `forward`: RMSNorm over whole rows as the prologue of a `Linear`.
  LinearInput as_prologue(const Matrix& x) const {
    return {.x = x,
            .step = LinearInput::Step::rms_norm,
            .weight = weight_.floats(),
            .offset = offset_,
            .eps = eps_};
  }

  void forward(const Buffers& b, const Matrix& out) const;
  /// Overwrites `dx`, or with `add_to_dx` adds to it.
  void backward(const Buffers& b, bool accumulate, const Matrix& d_out, const Matrix& dx,
                bool add_to_dx = false) const;

 private:
  Matrix of_stream(const Matrix& all, Index stream) const {
    return all.col_range(all.cols / streams_ * stream, all.cols / streams_);
  }
  NormArgs args_of(const Buffers& b, Index stream) const;

  const Device& device_;
  Index streams_ = 1;
  float eps_;
  float offset_;  ///< the factor is offset + weight
  Parameter& weight_;
  const Parameter* bias_;
};

/// RoPE on each head of the queries or the keys, after an RMSNorm of the head if `normed`.
class Rotary {
 public:
  Rotary(const ModelContext& context, const std::string& norm_name, Index head_size, bool normed)
      : device_(context.device()), head_size_(head_size) {
    if (normed) norm_.emplace(context, norm_name, head_size);
  }

  Norm::Buffers lay_out(Arena& scratch, const Matrix& x, const Matrix& angles) const {
    return norm_ ? norm_->lay_out(scratch, x, angles) : Norm::Buffers{x, angles};
  }
  void forward(const Norm::Buffers& b, const Matrix& out) const {
    norm_ ? norm_->forward(b, out) : rotate(b.x, b.angles, false, out);
  }
  void backward(const Norm::Buffers& b, bool accumulate, const Matrix& d_out, const Matrix& dx) const {
    norm_ ? norm_->backward(b, accumulate, d_out, dx) : rotate(d_out, b.angles, true, dx);
  }

 private:
  void rotate(const Matrix& x, const Matrix& angles, bool inverse, const Matrix& out) const;

  const Device& device_;
  Index head_size_;
  std::optional<Norm> norm_;
};

}  // namespace sheaf
