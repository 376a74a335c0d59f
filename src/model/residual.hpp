#pragma once

#include "model/stream_mixer.hpp"

// Sequence parallelism (Korthikanti et al., arXiv:2205.05198): tensor ranks each hold a part of the residual
// stream's rows, and a part of a branch's width. So the normed rows are all-gathered for the branch, and its
// partial results are reduce-scattered.

namespace sheaf {

/// The norm through which a branch or the LM head reads the residual stream, or the mixer of several.
class InputNorm {
 public:
  /// If one linear layer is its only reader, the norm can be that layer's prologue.
  enum class Readers : std::uint8_t { one_linear, any };

  struct Buffers {
    Norm::Buffers norm;
    LinearInput normed;  ///< with the rows of all tensor ranks
    Matrix d_normed;     ///< the reader writes its partial gradient
    StreamMixer::Buffers mixer;
  };

  /// `joins` says that the reader's result returns to the stream.
  InputNorm(const ModelContext& context, const std::string& name, bool joins = false);

  Buffers lay_out(Arenas& arenas, const Matrix& x, Readers readers) const;
  void forward(const Buffers& b) const;
  /// Overwrites `dx`, or with `add_to_dx` adds to it.
  void backward(const Buffers& b, bool accumulate, const Matrix& dx, bool add_to_dx = false) const;

 private:
  Communicator& ranks_;
  Index hidden_;
  // One of these.
  std::optional<Norm> norm_;
  std::optional<StreamMixer> mixer_;
};

/// Where a block leaves the residual stream and joins it again: out = x + scale × branch(norm(x)). With
/// several streams, the mixer's weights take the scale's place.
class Residual {
 public:
  struct Buffers : InputNorm::Buffers {
    Matrix
        partial;  ///< the branch's result or its gradient; absent if the branch can add to the stream itself
    Matrix branch;  ///< with several streams: own rows of the result, for the gradient of the mixer's weights

    // The branch writes its result plus `addend()`, which may be absent, to `target(out)`.
    Matrix target(const Matrix& out) const { return partial && (out || branch) ? partial : out; }
    Matrix addend() const { return partial ? Matrix{} : norm.x; }
    /// The gradient of the branch's result, after `enter_backward`.
    Matrix d_branch(const Matrix& grad) const { return partial ? partial : grad; }
  };

  Residual(const ModelContext& context, const std::string& norm_name)
      : context_(context), ranks_(context.mesh[Group::tensor]), norm_(context, norm_name, true) {}

  Buffers lay_out(Arenas& arenas, const Matrix& x,
                  InputNorm::Readers readers = InputNorm::Readers::one_linear) const;

  void enter(const Buffers& b) const { norm_.forward(b); }
  void leave(const Buffers& b, const Matrix& out) const;

  void enter_backward(const Buffers& b, const Matrix& grad) const;
  /// Adds the branch's gradient of `x` to `grad`.
  void leave_backward(const Buffers& b, bool accumulate, const Matrix& grad) const {
    norm_.backward(b, accumulate, grad, true);
  }

 private:
  const ModelContext& context_;
  Communicator& ranks_;
  InputNorm norm_;
};

}  // namespace sheaf
