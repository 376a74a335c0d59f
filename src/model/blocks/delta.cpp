#include "model/blocks/delta.hpp"

#include <cmath>

#include "model/residual.hpp"
#include "parallel/row_exchange.hpp"

namespace sheaf {
namespace {

/// Of a mixer for `key_heads` of the key heads, with their value heads.
DeltaShape mixer_shape(const DeltaSpec& spec, const ModelContext& context, Index key_heads) {
  return {.type = context.type,
          .key_heads = key_heads,
          .value_heads = key_heads * (spec.value_heads / spec.key_heads),
          .key_size = spec.key_size,
          .value_size = spec.value_size,
          .conv_width = spec.conv_width,
          .norm_eps = context.spec.norm_eps,
          .rows = context.shape.rows(),
          .slots = context.shape.slots(),
          .sigmoid_gate = spec.sigmoid_gate};
}

/// The key heads that a context rank of this tensor rank mixes. It may have none.
IndexRange heads_of(const DeltaSpec& spec, const ModelContext& context, Index context_rank) {
  const IndexRange heads = context.tensor_range(spec.key_heads);
  return split_evenly(heads.count, context.shape.context, context_rank).times(1, heads.first);
}

/// The mixer's parameters hold each context rank's heads together, in the order of the ranks. So a rank's
/// columns of the projection are one range, which is laid out as its mixer expects.
struct MixerParameters {
  Parameter& projection;
  Parameter& conv;
  Parameter& a_log;
  Parameter& dt_bias;
  Parameter& norm;

  MixerParameters(const DeltaSpec& spec, const ModelContext& context, const std::string& prefix,
                  float conv_bound)
      : projection(context.parameters.matrix()),
        conv(context.parameters.vector(Group::replicas, {Init::Kind::uniform, -conv_bound, 2 * conv_bound},
                                       ParameterKind::filter)),
        a_log(context.parameters.vector(Group::replicas, {Init::Kind::log_of_uniform, 1, 15})),
        dt_bias(context.parameters.vector(Group::replicas, {Init::Kind::constant, 1})),
        norm(context.parameters.vector(Group::stage, {Init::Kind::constant, 1})) {
    const Index hidden = context.spec.hidden;
    const DeltaShape all = mixer_shape(spec, context, spec.key_heads);
    norm.add_values(prefix + "norm.weight", {all.value_size}, {0, all.value_size});
    for (Index rank = 0; rank < context.shape.context; ++rank) {
      const IndexRange keys = heads_of(spec, context, rank);
      const IndexRange values = keys.times(all.value_heads / all.key_heads);
      for (const IndexRange channels : {keys.times(all.key_size), keys.times(all.key_size, all.key_width()),
                                        values.times(all.value_size, 2 * all.key_width())}) {
        projection.add_rows(prefix + "in_proj_qkv.weight", {all.conv_channels(), hidden}, channels);
        conv.add_values(prefix + "conv1d.weight", {all.conv_channels(), 1, all.conv_width},
                        channels.times(all.conv_width));
      }
      projection.add_rows(prefix + "in_proj_z.weight", {all.value_width(), hidden},
                          values.times(all.value_size));
      projection.add_rows(prefix + "in_proj_b.weight", {all.value_heads, hidden}, values);
      projection.add_rows(prefix + "in_proj_a.weight", {all.value_heads, hidden}, values);
      a_log.add_values(prefix + "A_log", {all.value_heads}, values);
      dt_bias.add_values(prefix + "dt_bias", {all.value_heads}, values);
    }
    projection.tensors.front().stack = {all.key_width(), all.key_width(), all.value_width()};
  }

  /// The values or gradients of the heads after those of `before`.
  DeltaParameters after(const DeltaShape& before, float* (Parameter::*field)() const) const {
    const auto from = [&](const Parameter& parameter, Index first) {
      float* const values = (parameter.*field)();
      return values != nullptr ? values + first : nullptr;
    };
    return {from(conv, before.conv_channels() * before.conv_width), from(a_log, before.value_heads),
            from(dt_bias, before.value_heads), from(norm, 0)};
  }
};

/// Two projections around the backend's mixer. The mixer needs whole documents, so context ranks exchange
/// their rows for heads before it, and back after it.
class DeltaBlock final : public Block {
 public:
  DeltaBlock(const DeltaSpec& spec, const ModelContext& context, Index layer, const std::string& prefix)
      : context_(context),
        layer_(layer),
        residual_(context, context.layer_prefix(layer) + "input_layernorm"),
        parameters_(spec, context, prefix, 1 / std::sqrt(static_cast<float>(spec.conv_width))),
        project_(context, parameters_.projection),
        output_(context,
                declare_row_parallel(context, prefix + "out_proj", spec.value_heads * spec.value_size,
                                     context.tensor_range(spec.value_heads).times(spec.value_size))) {
    for (Index rank = 0; rank < context.shape.context; ++rank) {
      const DeltaShape shape = mixer_shape(spec, context, heads_of(spec, context, rank).count);
      projected_widths_.push_back(shape.projected_width());
      mixed_widths_.push_back(shape.value_width());
    }
    const IndexRange heads = heads_of(spec, context, context.mesh.rank(Group::context));
    own_ = mixer_shape(spec, context, heads.count);
    before_ = mixer_shape(spec, context, heads.first - heads_of(spec, context, 0).first);
    if (heads.count > 0) mixer_ = &context.operations.delta_mixer(own_);
  }

  void plan(const Microbatch& mb, Arenas& arenas, const Matrix& x) const override { lay_out(mb, arenas, x); }

  void forward(const Microbatch& mb, Arenas arenas, const Matrix& x, const Matrix& out) const override {
    const Buffers b = lay_out(mb, arenas, x);
    mb.forward_region(Scope::attn, layer_, [&] {
      residual_.enter(b.residual);
      project_.forward(b.project, b.projected);
      if (b.projections) b.projections->to_heads(b.projected, b.mixer.projected);
      if (mixer_ != nullptr) run(*mixer_, b.mixer);
      if (b.outputs) b.outputs->to_rows(b.mixer.out, b.mixed);
      output_.forward(b.output, b.residual.target(out), b.residual.addend());
      residual_.leave(b.residual, out);
    });
  }

  void backward(const Microbatch& mb, Arenas arenas, const Matrix& x, const Matrix& grad) const override {
    Buffers b = lay_out(mb, arenas, x);
    b.d_mixer.parameters = parameters_.after(before_, &Parameter::grad_floats);
    b.d_mixer.accumulate = mb.accumulate;
    mb.backward_region(Scope::attn, layer_, [&] {
      residual_.enter_backward(b.residual, grad);
      const auto output_weights = output_.backward_deferring(
          b.projections.has_value(), b.output, mb.accumulate, b.residual.d_branch(grad), b.d_mixed);
      if (b.outputs) b.outputs->to_heads(b.d_mixed, b.d_mixer.out);
      if (b.outputs && !mb.accumulate) zero_small_gradients();
      if (mixer_ != nullptr) run(*mixer_, b.mixer, b.d_mixer);
      if (b.projections) b.projections->to_rows(b.d_mixer.projected, b.d_projected, output_weights);
      project_.backward(b.project, mb.accumulate, b.d_projected, b.residual.d_normed);
      residual_.leave_backward(b.residual, mb.accumulate, grad);
    });
  }

 private:
  struct Buffers {
    Residual::Buffers residual;
    // Whole documents, own heads.
    DeltaArgs mixer;
    DeltaGrads d_mixer;
    // Own rows, all heads. On one context rank these are the mixer's.
    Matrix projected;
    Matrix mixed;
    Matrix d_projected;
    Matrix d_mixed;
    Linear::Buffers project;
    Linear::Buffers output;
    std::optional<UlyssesAllToAll> projections;
    std::optional<UlyssesAllToAll> outputs;
  };

  /// The mixer writes only its own heads' part of them, and the ranks add up the whole.
  void zero_small_gradients() const {
    for (const Parameter* parameter :
         {&parameters_.conv, &parameters_.a_log, &parameters_.dt_bias, &parameters_.norm}) {
      if (parameter->grad)
        context_.device().fill(parameter->grad.data, 0, parameter->cols * size_of(DType::f32));
    }
  }

  Buffers lay_out(const Microbatch& mb, Arenas& arenas, const Matrix& x) const {
    const bool exchanged = mb.rows.ranks > 1;
    const PieceTable& table = mb.rows.whole;
    const auto whole = [&](Arena& arena, Index cols) { return arena.matrix(x.type, table.rows, cols); };
    Buffers b{residual_.lay_out(arenas, x),
              {table, whole(arenas.saved, own_.projected_width()),
               parameters_.after(before_, &Parameter::floats), whole(arenas.saved, own_.value_width()),
               mixer_ != nullptr ? arenas.workspace(*mixer_) : Workspace{}},
              {whole(arenas.scratch, own_.value_width()), whole(arenas.scratch, own_.projected_width())}};
    const auto own = [&](Arena& arena, Index cols, const Matrix& on_one_rank) {
      return exchanged ? arena.matrix(x.type, mb.table().rows, cols) : on_one_rank;
    };
    b.projected = own(arenas.scratch, project_.outputs(), b.mixer.projected);
    b.mixed = own(arenas.saved, output_.inputs(), b.mixer.out);
    b.d_projected = exchanged ? b.projected : b.d_mixer.projected;
    b.d_mixed = own(arenas.scratch, output_.inputs(), b.d_mixer.out);
    b.project = project_.lay_out(mb, arenas, b.residual.normed);
    b.output = output_.lay_out(mb, arenas, {b.mixed});
    if (exchanged) {
      const Index mark = arenas.scratch.used();
      b.outputs.emplace(context_.mesh, mb.rows, x.type, mixed_widths_, arenas.scratch);
      arenas.scratch.rewind(mark);
      b.projections.emplace(context_.mesh, mb.rows, x.type, projected_widths_, arenas.scratch);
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

std::unique_ptr<Block> DeltaSpec::build(const ModelContext& context, Index layer) const {
  return std::make_unique<DeltaBlock>(*this, context, layer, context.layer_prefix(layer) + "linear_attn.");
}

}  // namespace sheaf
