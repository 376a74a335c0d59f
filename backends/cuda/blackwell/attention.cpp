#include "cuda/blackwell/operations.hpp"

namespace sheaf::cuda::blackwell {
namespace {

using attention::Cudnn;

/// Leaves the forward pass, and the calls that cuDNN cannot take, to `own`.
class CudnnAttention final : public Attention {
 public:
  CudnnAttention(const Context& context, const AttentionShape& shape, std::unique_ptr<Attention> own,
                 Index spare_bytes)
      : context_(context),
        shape_(shape),
        own_(std::move(own)),
        cudnn_(context, shape),
        spare_bytes_(spare_bytes) {}

  std::string name() const override { return "cuda (cuDNN)"; }
  Index saved_bytes() const override { return own_->saved_bytes(); }
  Index scratch_bytes() const override { return footprint(context_, shape_, spare_bytes_).scratch_bytes; }

  void forward(const AttentionArgs& args) override {
    // A tile of the backward pass may reach the log sums of unused rows.
    check(cudaMemsetAsync(args.workspace.saved, 0, saved_bytes(), context_.stream), "clearing the log sums");
    own_->forward(args);
  }

  void backward(const AttentionArgs& args, const AttentionGrads& grads) override {
    if (!Cudnn::takes(args) || args.queries.rows == 0) return own_->backward(args, grads);
    for (const Matrix& grad : {grads.out, grads.q, grads.k, grads.v}) {
      gemm::require_aligned(grad, "a gradient of attention");
    }
    Arena arena(args.workspace.scratch);
    AttentionScratch scratch(arena, shape_, spare_bytes_);
    scratch.cudnn.workspace_bytes += scratch_bytes() - arena.used();  // it lies last
    cudnn_.backward(args, {grads.out, grads.q, scratch.k_grad, scratch.v_grad}, scratch.cudnn);
    copy(grads.k, scratch.k_grad, args.keys.rows);
    copy(grads.v, scratch.v_grad, args.keys.rows);
    attention::zero_unused_rows(context_.stream,
                                {{args.queries, grads.q}, {args.keys, grads.k}, {args.keys, grads.v}});
  }

 private:
  void copy(const Matrix& to, const Matrix& from, Index rows) const {
    const Index size = size_of(from.type);
    check(cudaMemcpy2DAsync(to.data, to.stride * size, from.data, from.stride * size, from.cols * size, rows,
                            cudaMemcpyDeviceToDevice, context_.stream),
          "copying attention's gradients");
  }

  Context context_;
  AttentionShape shape_;
  std::unique_ptr<Attention> own_;
  Cudnn cudnn_;
  Index spare_bytes_;
};

}  // namespace

Offer<Attention> make_attention(const Context& context, const AttentionShape& shape, Index spare_bytes) {
  Offer<Attention> own = cuda::make_attention(context, shape, {.cudnn_forward = true});
  if (!own.operation) return own;
  return {std::make_unique<CudnnAttention>(context, shape, std::move(own.operation), spare_bytes), {}};
}

}  // namespace sheaf::cuda::blackwell
