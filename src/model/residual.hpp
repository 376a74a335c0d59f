#pragma once

#include "model/layers.hpp"

namespace sheaf {

/// Where a block leaves the residual stream and joins it again: out = x + branch(norm(x)).
///
/// Tensor ranks each hold a part of the stream's rows, and a part of the branch's width. So the normed rows
/// are gathered for the branch, and its partial results are summed and scattered.
class Residual {
 public:
  struct Buffers {
    Matrix normed;    ///< the branch's input; absent if its only reader makes it
    Matrix d_normed;  ///< the branch writes its gradient
    Matrix partial;   ///< the branch's output or its gradient; absent on one tensor rank
    float* norm_partials = nullptr;
  };

  /// The branch writes its result, plus `addend` if that is present, to `target`.
  struct Sum {
    Matrix target;
    Matrix addend;
  };

  Residual(const ModelContext& context, const std::string& norm_name);

  /// `only_reader` is given if nothing else reads the normed rows.
  Buffers lay_out(Arenas& arenas, const Pass& pass, const Linear* only_reader = nullptr) const;

  /// Returns the branch's input.
  LinearInput enter(const Pass& pass, const Buffers& buffers, const Matrix& x) const;
  static Sum sum(const Buffers& buffers, const Matrix& x, const Matrix& out);
  void leave(const Pass& pass, const Buffers& buffers, const Matrix& x, const Matrix& out) const;

  /// Fills the matrix that `d_branch` returns.
  void enter_backward(const Pass& pass, const Buffers& buffers, const Matrix& grad) const;
  static Matrix d_branch(const Buffers& buffers, const Matrix& grad) {
    return buffers.partial ? buffers.partial : grad;
  }
  /// Adds the input's gradient to `grad`, or overwrites it.
  void leave_backward(const Pass& pass, const Buffers& buffers, const Matrix& x, const Matrix& grad,
                      bool add = true) const;

 private:
  const ModelContext& context_;
  Communicator& ranks_;
  Norm norm_;
};

}  // namespace sheaf
