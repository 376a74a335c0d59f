#include "model/blocks.hpp"
#include "model/residual.hpp"

namespace sheaf {
namespace {

class MlpBlock final : public Block {
 public:
  MlpBlock(const ModelContext& context, Index layer)
      : layer_(layer),
        residual_(context, context.layer_prefix(layer) + "post_attention_layernorm"),
        mlp_(context, context.layer_prefix(layer) + "mlp.", context.config.mlp_width) {}

  void plan(Arenas& arenas, const Pass& pass) const override { lay_out(arenas, pass); }

  std::vector<Region> regions() const override { return both_ways(Scope::mlp, layer_); }

  void forward(const Pass& pass, Arenas arenas, const Matrix& x, const Matrix& out) const override {
    const Buffers b = lay_out(arenas, pass);
    const Residual::Sum sum = Residual::sum(b.edge, x, out);
    pass.forward_region(Scope::mlp, layer_, [&] {
      mlp_.forward(pass, b.mlp, residual_.enter(pass, b.edge, x), sum.target, sum.addend);
      residual_.leave(pass, b.edge, x, out);
    });
  }

  void backward(const Pass& pass, Arenas arenas, const Matrix& x, const Matrix& grad) const override {
    const Buffers b = lay_out(arenas, pass);
    pass.backward_region(Scope::mlp, layer_, [&] {
      residual_.enter_backward(pass, b.edge, grad);
      mlp_.backward(pass, b.mlp, b.edge.normed, Residual::d_branch(b.edge, grad), b.edge.d_normed);
      residual_.leave_backward(pass, b.edge, x, grad);
    });
  }

 private:
  struct Buffers {
    Residual::Buffers edge;
    Mlp::Buffers mlp;
  };

  Buffers lay_out(Arenas& arenas, const Pass& pass) const {
    return {residual_.lay_out(arenas, pass, &mlp_.first()), mlp_.lay_out(arenas, pass)};
  }

  Index layer_;
  Residual residual_;
  Mlp mlp_;
};

}  // namespace

std::unique_ptr<Block> make_mlp_block(const ModelContext& context, Index layer) {
  return std::make_unique<MlpBlock>(context, layer);
}

}  // namespace sheaf
