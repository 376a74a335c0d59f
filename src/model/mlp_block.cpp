#include "model/blocks.hpp"
#include "model/layers.hpp"

namespace sheaf {
namespace {

class MlpBlock final : public Block {
 public:
  MlpBlock(const ModelContext& context, Index layer, const std::string& mlp, Index width)
      : type_(context.type),
        layer_(layer),
        norm_(context, layer_prefix(layer) + "post_attention_layernorm"),
        gate_up_(context, context.parameters.matrix(
                              {{mlp + "gate_proj.weight", width}, {mlp + "up_proj.weight", width}},
                              context.config.hidden)),
        down_(context, mlp + "down_proj", width) {}

  void plan(Arenas& arenas, const PieceTable& table) const override { lay_out(arenas, table.rows); }

  std::vector<Region> regions() const override { return both_ways(Scope::mlp, layer_); }

  void forward(const Pass& pass, Arenas arenas, const Matrix& x, const Matrix& out) const override {
    const Buffers b = lay_out(arenas, x.rows);
    pass.forward_region(Scope::mlp, layer_, [&] {
      norm_.forward(pass, b.norm, x);
      gate_up_.forward(pass, b.norm.out, b.down.gate_up);
      down_.forward(pass, b.down, nullptr, x, out);
    });
  }

  void backward(const Pass& pass, Arenas arenas, const Matrix& x, const Matrix& grad) const override {
    const Buffers b = lay_out(arenas, x.rows);
    pass.backward_region(Scope::mlp, layer_, [&] {
      down_.backward(pass, b.down, nullptr, grad, b.d_gate_up, nullptr);
      gate_up_.backward(pass, b.norm.out, b.d_gate_up, b.norm.d_out);
      norm_.backward(pass, b.norm, x, grad);
    });
  }

 private:
  struct Buffers {
    PreNorm::Buffers norm;
    GatedDown::Buffers down;
    Matrix d_gate_up;
  };

  Buffers lay_out(Arenas& arenas, Index rows) const {
    return {norm_.lay_out(arenas, rows), down_.lay_out(arenas, rows),
            arenas.scratch.matrix(type_, rows, gate_up_.outputs())};
  }

  DType type_;
  Index layer_;
  PreNorm norm_;
  Linear gate_up_;
  GatedDown down_;
};

}  // namespace

std::unique_ptr<Block> make_mlp_block(const ModelContext& context, Index layer) {
  return std::make_unique<MlpBlock>(context, layer, layer_prefix(layer) + "mlp.", context.config.mlp_width);
}

}  // namespace sheaf
