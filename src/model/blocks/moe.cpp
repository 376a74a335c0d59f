#include "model/blocks/moe.hpp"

#include "kernels/rows.hpp"
#include "model/residual.hpp"
#include "model/routed_experts.hpp"
#include "model/router.hpp"
#include "model/swiglu_mlp.hpp"

namespace sheaf {
namespace {

class MoeBlock final : public Block {
 public:
  MoeBlock(const MoeSpec& spec, const ModelContext& context, Index layer, const std::string& prefix)
      : device_(context.device()),
        layer_(layer),
        residual_(context, prefix + "post_attention_layernorm"),
        router_(spec, context, layer),
        experts_(spec, context, prefix + "mlp.experts.") {
    if (spec.shared_width > 0) shared_.emplace(context, prefix + "mlp.shared_expert.", spec.shared_width);
  }

  void plan(const Microbatch& mb, Arenas& arenas, const Matrix& x) const override { lay_out(mb, arenas, x); }

  void forward(const Microbatch& mb, Arenas arenas, const Matrix& x, const Matrix& out) const override {
    const Buffers b = lay_out(mb, arenas, x);
    const Matrix sum = b.residual.target(out);
    // The routed experts add to what this writes.
    const std::function<void()> start_sum = [&] {
      if (shared_) shared_->forward(b.shared, sum, b.residual.addend());
      if (!shared_ && sum) gather_rows(device_, {.per_row = 0, .addend = b.residual.addend()}, sum);
    };
    const std::optional<ExpertExchange>& exchange = b.experts.exchange;
    mb.forward_region(Scope::moe_router, layer_, [&] {
      residual_.enter(b.residual);
      router_.forward(b.router);
      if (!exchange) start_sum();
    });
    mb.forward_region(Scope::moe_preprocess, layer_, [&] {
      exchange ? exchange->permute() : router_.permute(b.router, b.experts.args.dispatch);
    });
    experts_.forward(b.experts, sum, start_sum);
    residual_.leave(b.residual, out);
  }

  void backward(const Microbatch& mb, Arenas arenas, const Matrix& x, const Matrix& grad) const override {
    const Buffers b = lay_out(mb, arenas, x);
    const Matrix d_sum = b.residual.d_branch(grad);
    const Matrix& d_normed = b.residual.d_normed;
    residual_.enter_backward(b.residual, grad);
    const auto shared_backward = [&](const Matrix& addend) {
      shared_->backward(b.shared, mb.accumulate, d_sum, d_normed, addend, b.router.d_shared_scale);
    };
    std::function<void()> meanwhile;
    if (shared_ && b.experts.exchange) meanwhile = [&] { shared_backward({}); };
    experts_.backward(mb, b.experts, d_sum, d_normed, meanwhile);
    mb.backward_region(Scope::moe_router, layer_, [&] {
      if (shared_ && !meanwhile) shared_backward(d_normed);
      router_.backward(mb, b.router, b.experts.args.dispatch, b.experts.d_weights, d_normed);
      residual_.leave_backward(b.residual, mb.accumulate, grad);
    });
  }

 private:
  struct Buffers {
    Residual::Buffers residual;
    Router::Buffers router;
    SwigluMlp::Buffers shared;
    RoutedExperts::Buffers experts;
  };

  Buffers lay_out(const Microbatch& mb, Arenas& arenas, const Matrix& x) const {
    const Residual::Buffers residual = residual_.lay_out(arenas, x, InputNorm::Readers::any);
    const Router::Buffers router = router_.lay_out(mb, arenas, residual.normed.x);
    return {residual, router,
            shared_ ? shared_->lay_out(mb, arenas, residual.normed, router.args.shared_scale)
                    : SwigluMlp::Buffers{},
            experts_.lay_out(mb, arenas, residual.normed.x, router.args.choices)};
  }

  const Device& device_;
  Index layer_;
  Residual residual_;
  Router router_;
  RoutedExperts experts_;
  std::optional<SwigluMlp> shared_;
};

}  // namespace

std::unique_ptr<Block> MoeSpec::build(const ModelContext& context, Index layer) const {
  return std::make_unique<MoeBlock>(*this, context, layer, context.layer_prefix(layer));
}

}  // namespace sheaf
