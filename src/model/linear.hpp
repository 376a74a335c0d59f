#pragma once

#include "kernels/affine.hpp"
#include "model/adapter.hpp"

namespace sheaf {

/// y = prologue(x) · weightᵀ + bias + addend, where the prologue is a norm or a gate; see `LinearInput`.
///
/// Its GEMMs run in fp8 if the run allows that and the backend gains from it. The prologue is then fused with
/// the cast, unless an adapter reads its result too. The weight may have an adapter, or be frozen in part.
/// Callers see no difference.
class Linear {
 public:
  enum class Fp8 : std::uint8_t { allowed, never };

  struct Buffers {
    LinearInput input;
    Rounded x;  ///< the prologue's result; absent where that is fused with a cast
    // With a bias: fp32 scratch as large as y, so that y is rounded once, and the rows that get the bias.
    float* work = nullptr;
    UsedRows used;
    Workspace fp8;
    Adapter::Buffers adapter;
    Matrix branch;  ///< with an adapter: y before its addend
  };

  Linear(const ModelContext& context, Parameter& weight, Parameter* bias = nullptr, Fp8 fp8 = Fp8::allowed);

  Index inputs() const { return runs_.front().weight->cols; }
  Index outputs() const { return outputs_; }

  Buffers lay_out(const Microbatch& mb, Arenas& arenas, const LinearInput& input) const;
  /// Without a prologue or a table. A bias goes to the first `used` rows, through `work`.
  Buffers lay_out(Arenas& arenas, const Rounded& x, float* work, Index used) const;

  /// Without `y`, it only saves what `backward` needs. Both passes return whether their GEMM has applied the
  /// `activation` too; if not, that is left to the caller.
  bool forward(const Buffers& b, const Matrix& y, const Matrix& addend = {},
               const Activation& activation = {}) const;
  /// With a bias and without fp8: also writes `activation` = GELU(y).
  void forward_gelu(const Buffers& b, Gelu kind, const Matrix& y, const Rounded& activation) const;
  /// Forms the gradients of the parameters that train. If `dx` is present, it gets the gradient of the
  /// prologue's result, plus `addend`.
  bool backward(const Buffers& b, bool accumulate, const Matrix& dy, const Matrix& dx,
                const Matrix& addend = {}, const Activation& activation = {}) const;
  /// As `backward`. If it `defers`, it may leave the parameters' gradients to the function that it returns,
  /// so that they can run beside a message. `dy` must last until then.
  std::function<void()> backward_deferring(bool defers, const Buffers& b, bool accumulate, const Matrix& dy,
                                           const Matrix& dx) const;
  /// After `backward`, for a gate as the prologue: turns `dx` into the gradients of the gate's operands.
  /// A sigmoid gate leaves that of `x` in `dx`. For SwiGLU, `d_gate` is [gate | up].
  void gate_backward(const Buffers& b, const Matrix& dx, const Matrix& d_gate,
                     float* d_row_scales = nullptr) const;

 private:
  void run_prologue(const Buffers& b) const;
  LinearArgs fp8_args(const Buffers& b) const;
  void multiply(const Buffers& b, const Matrix& x, const Matrix& y, const Matrix& addend) const;
  void multiply_adapted(const Buffers& b, Gemm thin, const Matrix& y, const Matrix& addend) const;
  Matrix multiply_to_fp32(const Buffers& b, const Gemm& thin) const;
  /// Runs the adapter's first product.
  Epilogue start_forward(const Buffers& b, const Activation& activation) const;
  /// Runs the GEMM, if the backend can fuse it with the epilogue.
  bool fuses(const Gemm& gemm, const Epilogue& epilogue) const;
  Index bytes(Matrix (OutputRun::*matrix)() const) const;

  Backend& backend_;
  Index outputs_;
  bool has_bias_;
  bool joins_stream_;  ///< it may get an addend, which is only ever the residual stream
  std::optional<Adapter> adapter_;
  std::vector<OutputRun> runs_;  ///< one, unless only some of the fused tensors train
  bool is_frozen_;               ///< all of the weight
  Fp8Linear* fp8_ = nullptr;
};

/// The weight of a row-parallel layer (Shoeybi et al., arXiv:1909.08053): it takes this tensor rank's
/// `inputs`, of `all_inputs`, back to the residual stream.
Parameter& declare_row_parallel(const ModelContext& context, const std::string& name, Index all_inputs,
                                IndexRange inputs);

}  // namespace sheaf
