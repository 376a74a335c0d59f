#include <cmath>
#include <optional>

#include "model/blocks.hpp"
#include "model/residual.hpp"
#include "parallel/row_exchange.hpp"

namespace sheaf {
namespace {

/// The mixer's parameters hold each context rank's heads together, in the order of the ranks. So a rank's
/// columns of the projection are one range, which is laid out as its mixer expects.
struct MixerParameters {
  Parameter& projection;
  Parameter& conv;
  Parameter& a_log;
  Parameter& dt_bias;
  Parameter& norm;

  MixerParameters(const ModelContext& context, const std::string& prefix, float conv_bound)
      : projection(context.parameters.matrix()),
        conv(context.parameters.vector(Group::replicas, {Init::Kind::uniform, -conv_bound, 2 * conv_bound},
                                       Role::decayed_vector)),
        a_log(context.parameters.vector(Group::replicas, {Init::Kind::log_of_uniform, 1, 15})),
        dt_bias(context.parameters.vector(Group::replicas, {Init::Kind::constant, 1})),
        norm(context.parameters.vector(Group::stage, {Init::Kind::constant, 1})) {
    const ModelConfig& config = context.config;
    const DeltaShape all = delta_shape(config, config.delta.key_heads);
    norm.add_values(prefix + "norm.weight", {all.value_size}, {0, all.value_size});
    for (Index rank = 0; rank < context.shape.context; ++rank) {
      const Share keys = delta_heads(config, context.mesh, rank);
      const Share values = keys.times(all.value_heads / all.key_heads);
      for (const Share channels : {keys.times(all.key_size), keys.times(all.key_size, all.key_width()),
                                   values.times(all.value_size, 2 * all.key_width())}) {
        projection.add_rows(prefix + "in_proj_qkv.weight", {all.conv_channels(), config.hidden}, channels);
        conv.add_values(prefix + "conv1d.weight", {all.conv_channels(), 1, all.conv_width},
                        channels.times(all.conv_width));
      }
      projection.add_rows(prefix + "in_proj_z.weight", {all.value_width(), config.hidden},
                          values.times(all.value_size));
      projection.add_rows(prefix + "in_proj_b.weight", {all.value_heads, config.hidden}, values);
      projection.add_rows(prefix + "in_proj_a.weight", {all.value_heads, config.hidden}, values);
      a_log.add_values(prefix + "A_log", {all.value_heads}, values);
      dt_bias.add_values(prefix + "dt_bias", {all.value_heads}, values);
    }
  }

  /// The values or gradients of the heads after those of `before`.
  DeltaParameters after(const DeltaShape& before, float* (Parameter::*field)() const) const {
    return {(conv.*field)() + before.conv_channels() * before.conv_width,
            (a_log.*field)() + before.value_heads, (dt_bias.*field)() + before.value_heads, (norm.*field)()};
  }
};

const Parameter& declare_delta_output(const ModelContext& context, const std::string& prefix) {
  const DeltaConfig& delta = context.config.delta;
  return declare_output(context, prefix + "out_proj", delta.value_heads * delta.value_size,
                        context.tensor_share(delta.value_heads).times(delta.value_size));
}

/// Gated DeltaNet: two projections around the backend's mixer. The mixer needs whole documents, so context
/// ranks trade their rows for heads around it.
class DeltaBlock final : public Block {
 public:
  DeltaBlock(const ModelContext& context, Index layer, const std::string& prefix)
      : context_(context),
        layer_(layer),
        residual_(context, context.layer_prefix(layer) + "input_layernorm"),
        parameters_(context, prefix, 1 / std::sqrt(static_cast<float>(context.config.delta.conv_width))),
        project_(context, parameters_.projection),
        output_(context, declare_delta_output(context, prefix)) {
    const ModelConfig& config = context.config;
    for (Index rank = 0; rank < context.shape.context; ++rank) {
      const DeltaShape shape = delta_shape(config, delta_heads(config, context.mesh, rank).count);
      projected_widths_.push_back(shape.projected_width());
      mixed_widths_.push_back(shape.value_width());
    }
    const Share heads = delta_heads(config, context.mesh, context.mesh.rank(Group::context));
    own_ = delta_shape(config, heads.count);
    before_ = delta_shape(config, heads.first - delta_heads(config, context.mesh, 0).first);
    if (heads.count > 0) mixer_ = &context.operations.delta_mixer();
  }

  void plan(Arenas& arenas, const Pass& pass) const override { lay_out(arenas, pass); }

  std::vector<Region> regions() const override { return both_ways(Scope::attn, layer_); }

  void forward(const Pass& pass, Arenas arenas, const Matrix& x, const Matrix& out) const override {
    const Buffers b = lay_out(arenas, pass);
    const Residual::Sum sum = Residual::sum(b.edge, x, out);
    pass.forward_region(Scope::attn, layer_, [&] {
      project_.forward(pass, b.project_space, residual_.enter(pass, b.edge, x), b.projected);
      trade(pass, b.projections, &HeadTrade::to_heads, b.projected, b.mixer.projected);
      pass.run_part(Part::delta, {b.mixer.projected, b.mixer.out}, [&] {
        if (mixer_ != nullptr) mixer_->forward(b.mixer);
      });
      trade(pass, b.outputs, &HeadTrade::to_rows, b.mixer.out, b.mixed);
      output_.forward(pass, b.output_space, {b.mixed}, sum.target, sum.addend);
      residual_.leave(pass, b.edge, x, out);
    });
  }

  void backward(const Pass& pass, Arenas arenas, const Matrix& x, const Matrix& grad) const override {
    Buffers b = lay_out(arenas, pass);
    b.d_mixer.parameters = parameters_.after(before_, &Parameter::grad_floats);
    b.d_mixer.accumulate = pass.accumulate;
    pass.backward_region(Scope::attn, layer_, [&] {
      residual_.enter_backward(pass, b.edge, grad);
      output_.backward(pass, b.output_space, b.mixed, Residual::d_branch(b.edge, grad), b.d_mixed);
      trade(pass, b.outputs, &HeadTrade::to_heads, b.d_mixed, b.d_mixer.out);
      pass.run_part(Part::delta, {b.mixer.projected, b.d_mixer.out, b.d_mixer.projected}, [&] {
        if (b.outputs && !pass.accumulate) clear_small_gradients();
        if (mixer_ != nullptr) mixer_->backward(b.mixer, b.d_mixer);
      });
      trade(pass, b.projections, &HeadTrade::to_rows, b.d_mixer.projected, b.d_projected);
      project_.backward(pass, b.project_space, b.edge.normed, b.d_projected, b.edge.d_normed);
      residual_.leave_backward(pass, b.edge, x, grad);
    });
  }

 private:
  struct Buffers {
    Residual::Buffers edge;
    // Whole documents, own heads.
    DeltaArgs mixer;
    DeltaGrads d_mixer;
    // Own rows, all heads. On one context rank these are the mixer's, and nothing is traded.
    Matrix projected;
    Matrix mixed;
    Matrix d_projected;
    Matrix d_mixed;
    Workspace project_space;
    Workspace output_space;
    std::optional<HeadTrade> projections;
    std::optional<HeadTrade> outputs;
  };

  static void trade(const Pass& pass, const std::optional<HeadTrade>& trade,
                    void (HeadTrade::*way)(const Matrix&, const Matrix&) const, const Matrix& from,
                    const Matrix& to) {
    if (!trade) return;
    pass.run_part(Part::exchange, {from, to}, [&] { (*trade.*way)(from, to); });
  }

  /// The mixer writes only its own heads' part of them, and the ranks add up the whole.
  void clear_small_gradients() const {
    for (const Parameter* parameter :
         {&parameters_.conv, &parameters_.a_log, &parameters_.dt_bias, &parameters_.norm}) {
      context_.device().fill(parameter->grad.data, 0, parameter->cols * size_of(DType::f32));
    }
  }

  Buffers lay_out(Arenas& arenas, const Pass& pass) const {
    const bool traded = pass.rows.ranks > 1;
    const PieceTable& table = pass.rows.whole;
    const auto whole = [&](Arena& arena, Index cols) {
      return arena.matrix(context_.type, table.rows, cols);
    };
    Buffers b{residual_.lay_out(arenas, pass, &project_),
              {table, whole(arenas.saved, own_.projected_width()),
               parameters_.after(before_, &Parameter::floats), whole(arenas.saved, own_.value_width()),
               mixer_ != nullptr ? arenas.workspace(*mixer_) : Workspace{}},
              {whole(arenas.scratch, own_.value_width()), whole(arenas.scratch, own_.projected_width())}};
    const auto own = [&](Arena& arena, Index cols, const Matrix& untraded) {
      return traded ? arena.matrix(context_.type, pass.table().rows, cols) : untraded;
    };
    b.projected = own(arenas.scratch, project_.outputs(), b.mixer.projected);
    b.mixed = own(arenas.saved, output_.inputs(), b.mixer.out);
    b.d_projected = traded ? b.projected : b.d_mixer.projected;
    b.d_mixed = own(arenas.scratch, output_.inputs(), b.d_mixer.out);
    b.project_space = project_.lay_out(arenas);
    b.output_space = output_.lay_out(arenas);
    if (traded) {
      const Index mark = arenas.scratch.used();
      b.outputs.emplace(context_.mesh, pass.rows, context_.type, mixed_widths_, arenas.scratch);
      arenas.scratch.rewind(mark);
      b.projections.emplace(context_.mesh, pass.rows, context_.type, projected_widths_, arenas.scratch);
    }
    return b;
  }

  const ModelContext& context_;
  Index layer_;
  Residual residual_;
  MixerParameters parameters_;
  Linear project_;
  Linear output_;
  // By context rank.
  std::vector<Index> projected_widths_;
  std::vector<Index> mixed_widths_;
  DeltaShape own_;
  DeltaShape before_;  ///< the heads of the context ranks before this one
  DeltaMixer* mixer_ = nullptr;
};

}  // namespace

std::unique_ptr<Block> make_delta_block(const ModelContext& context, Index layer) {
  return std::make_unique<DeltaBlock>(context, layer, context.layer_prefix(layer) + "linear_attn.");
}

}  // namespace sheaf
