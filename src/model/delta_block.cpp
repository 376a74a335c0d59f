#include <cmath>

#include "model/blocks.hpp"
#include "model/layers.hpp"

namespace sheaf {
namespace {

const Parameter& declare_projection(const ModelContext& context, const DeltaShape& shape,
                                    const std::string& prefix) {
  return context.parameters.matrix({{prefix + "in_proj_qkv.weight", shape.conv_channels()},
                                    {prefix + "in_proj_z.weight", shape.value_width()},
                                    {prefix + "in_proj_b.weight", shape.value_heads},
                                    {prefix + "in_proj_a.weight", shape.value_heads}},
                                   context.config.hidden);
}

const Parameter& declare_convolution(const ModelContext& context, const DeltaShape& shape,
                                     const std::string& prefix) {
  const float bound = 1 / std::sqrt(static_cast<float>(shape.conv_width));
  return context.parameters.vector(prefix + "conv1d.weight", {shape.conv_channels(), 1, shape.conv_width},
                                   {Init::Kind::uniform, -bound, 2 * bound}, Role::decayed_vector);
}

/// Gated DeltaNet: two projections around the backend's mixer.
class DeltaBlock final : public Block {
 public:
  DeltaBlock(const ModelContext& context, Index layer, const std::string& prefix)
      : mixer_(context.operations.delta_mixer()),
        shape_(delta_shape(context.config, context.type, context.shape)),
        layer_(layer),
        norm_(context, layer_prefix(layer) + "input_layernorm"),
        project_(context, declare_projection(context, shape_, prefix)),
        conv_(declare_convolution(context, shape_, prefix)),
        a_log_(context.parameters.vector(prefix + "A_log", {shape_.value_heads},
                                         {Init::Kind::log_of_uniform, 1, 15})),
        dt_bias_(
            context.parameters.vector(prefix + "dt_bias", {shape_.value_heads}, {Init::Kind::constant, 1})),
        out_norm_(context.parameters.vector(prefix + "norm.weight", {shape_.value_size},
                                            {Init::Kind::constant, 1})),
        output_(context, context.parameters.matrix({{prefix + "out_proj.weight", context.config.hidden}},
                                                   shape_.value_width())) {}

  void plan(Arenas& arenas, const PieceTable& table) const override { lay_out(arenas, table); }

  std::vector<Region> regions() const override { return both_ways(Scope::attn, layer_); }

  void forward(const Pass& pass, Arenas arenas, const Matrix& x, const Matrix& out) const override {
    const Buffers b = lay_out(arenas, pass.table);
    pass.forward_region(Scope::attn, layer_, [&] {
      norm_.forward(pass, b.norm, x);
      project_.forward(pass, b.norm.out, b.mixer.projected);
      mixer_.forward(b.mixer);
      pass.enqueued(Part::delta, {b.mixer.projected, b.mixer.out});
      output_.forward(pass, b.mixer.out, out, x);
    });
  }

  void backward(const Pass& pass, Arenas arenas, const Matrix& x, const Matrix& grad) const override {
    const Buffers b = lay_out(arenas, pass.table);
    pass.backward_region(Scope::attn, layer_, [&] {
      output_.backward(pass, b.mixer.out, grad, b.d_mixed);
      mixer_.backward(b.mixer,
                      {b.d_mixed, b.d_projected, small_parameters(&Parameter::grad_floats), pass.accumulate});
      pass.enqueued(Part::delta, {b.mixer.projected, b.d_mixed, b.d_projected});
      project_.backward(pass, b.norm.out, b.d_projected, b.norm.d_out);
      norm_.backward(pass, b.norm, x, grad);
    });
  }

 private:
  struct Buffers {
    PreNorm::Buffers norm;
    DeltaArgs mixer;
    Matrix d_mixed;
    Matrix d_projected;
  };

  DeltaParameters small_parameters(float* (Parameter::*field)() const) const {
    return {(conv_.*field)(), (a_log_.*field)(), (dt_bias_.*field)(), (out_norm_.*field)()};
  }

  Buffers lay_out(Arenas& arenas, const PieceTable& table) const {
    const auto take = [&](Arena& arena, Index cols) { return arena.matrix(shape_.type, table.rows, cols); };
    return {norm_.lay_out(arenas, table.rows),
            {table, take(arenas.saved, shape_.projected_width()), small_parameters(&Parameter::floats),
             take(arenas.saved, shape_.value_width()), arenas.workspace(mixer_)},
            take(arenas.scratch, shape_.value_width()),
            take(arenas.scratch, shape_.projected_width())};
  }

  DeltaMixer& mixer_;
  DeltaShape shape_;
  Index layer_;
  PreNorm norm_;
  Linear project_;
  const Parameter& conv_;
  const Parameter& a_log_;
  const Parameter& dt_bias_;
  const Parameter& out_norm_;
  Linear output_;
};

}  // namespace

std::unique_ptr<Block> make_delta_block(const ModelContext& context, Index layer) {
  return std::make_unique<DeltaBlock>(context, layer, layer_prefix(layer) + "linear_attn.");
}

}  // namespace sheaf
