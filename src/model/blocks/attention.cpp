#include "model/blocks/attention.hpp"

#include "model/indexer.hpp"
#include "model/residual.hpp"
#include "parallel/row_exchange.hpp"

namespace sheaf {
namespace {

/// One fused projection, whose outputs are [q | gate | k | v].
Linear declare_projection(const AttentionSpec& spec, const ModelContext& context, const std::string& prefix) {
  Parameter& weight = context.parameters.matrix();
  Parameter* const bias = spec.qkv_bias ? &context.parameters.vector(Group::replicas, {}) : nullptr;
  const auto add = [&](const std::string& name, Index heads, IndexRange own) {
    const Index outputs = heads * spec.head_size;
    weight.add_rows(prefix + name + ".weight", {outputs, context.spec.hidden}, own.times(spec.head_size));
    if (bias != nullptr) bias->add_values(prefix + name + ".bias", {outputs}, own.times(spec.head_size));
  };
  // The stored tensor has each head's gate after its query.
  const Index parts = spec.output_gate ? 2 : 1;
  const IndexRange heads = context.tensor_range(spec.query_heads);
  for (Index part = 0; part < parts; ++part) {
    for (Index head = heads.first; head < heads.end(); ++head)
      add("q_proj", parts * spec.query_heads, {parts * head + part, 1});
  }
  for (const char* name : {"k_proj", "v_proj"}) add(name, spec.kv_heads, context.tensor_range(spec.kv_heads));
  return {context, weight, bias};
}

AttentionShape core_shape(const AttentionSpec& spec, const ModelContext& context) {
  AttentionShape shape =
      context.attention_shape(spec.query_heads, spec.kv_heads, spec.head_size, spec.scale, spec.window);
  shape.sinks = spec.sinks;
  if (spec.index.matters(shape.longest)) shape.index = spec.index;
  return shape;
}

/// The columns of the projection, or of its gradient.
struct Projected {
  Matrix all;
  Matrix q;
  Matrix gate;  ///< has no columns in a model without the gate
  Matrix k;
  Matrix v;

  Projected(const Matrix& matrix, const AttentionShape& shape) : all(matrix) {
    const Index queries = shape.query_heads * shape.head_size;
    const Index keys = shape.kv_heads * shape.head_size;
    q = all.col_range(0, queries);
    gate = all.col_range(queries, all.cols - queries - 2 * keys);
    k = all.col_range(all.cols - 2 * keys, keys);
    v = all.col_range(all.cols - keys, keys);
  }
};

class AttentionBlock final : public Block {
 public:
  AttentionBlock(const AttentionSpec& spec, const ModelContext& context, Index layer,
                 const std::string& prefix)
      : spec_(spec),
        context_(context),
        layer_(layer),
        shape_(core_shape(spec, context)),
        core_(context.operations.attention(shape_.window > 0        ? "sliding attention"
                                           : shape_.index.heads > 0 ? "sparse attention"
                                                                    : "attention",
                                           shape_)),
        residual_(context, context.layer_prefix(layer) + "input_layernorm"),
        project_(declare_projection(spec, context, prefix)),
        queries_(context, prefix + "q_norm", spec.head_size, spec.qk_norm),
        keys_(context, prefix + "k_norm", spec.head_size, spec.qk_norm),
        output_(context, declare_row_parallel(context, prefix + "o_proj", spec.query_heads * spec.head_size,
                                              context.tensor_range(spec.query_heads).times(spec.head_size))),
        biased_(context.tensor_range(context.spec.hidden)) {
    const auto declare = [&](const char* name, Index size, Init init) {
      return &context.parameters.vector(Group::replicas, init)
                  .add_values(prefix + name, {size}, context.tensor_range(size));
    };
    if (spec.output_bias) bias_ = declare("o_proj.bias", context.spec.hidden, {});
    if (spec.sinks)
      sinks_ = declare("sinks", spec.query_heads, {Init::Kind::normal, 0, context.spec.init_std});
    if (spec.index.heads > 0) indexer_.emplace(spec.index, context, prefix + "indexer.");
  }

  void plan(const Microbatch& mb, Arenas& arenas, const Matrix& x) const override { lay_out(mb, arenas, x); }

  void forward(const Microbatch& mb, Arenas arenas, const Matrix& x, const Matrix& out) const override {
    const Buffers b = lay_out(mb, arenas, x);
    mb.forward_region(Scope::attn, layer_, [&] {
      residual_.enter(b.residual);
      project_.forward(b.project, b.projected.all);
      keys_.forward(b.keys, b.k);
      const auto queries = [&] { queries_.forward(b.queries, b.core.q); };
      b.gather ? b.gather->gather(b.k, b.projected.v, b.whole_kv, queries) : queries();
      if (b.index) indexer_->forward(mb, *b.index, b.residual.normed.x);
      run(core_, b.core);
      output_.forward(b.output, b.residual.target(out), b.residual.addend());
      if (const Matrix sums = biased(b.residual.target(out)); sums && bias_ != nullptr)
        add_bias(context_.device(), sums, bias_->floats(), {}, mb.table(), sums);
      residual_.leave(b.residual, out);
    });
  }

  void backward(const Microbatch& mb, Arenas arenas, const Matrix& x, const Matrix& grad) const override {
    const Buffers b = lay_out(mb, arenas, x);
    mb.backward_region(Scope::attn, layer_, [&] {
      residual_.enter_backward(b.residual, grad);
      const auto output_weights = output_.backward_deferring(b.gather.has_value(), b.output, mb.accumulate,
                                                             b.residual.d_branch(grad), b.d_core.out);
      if (spec_.output_gate) output_.gate_backward(b.output, b.d_core.out, b.d_projected.gate);
      run(core_, b.core, b.d_core);
      for (const auto& [vector, terms] :
           {std::pair{bias_, biased(b.residual.d_branch(grad))}, {sinks_, b.d_core.sinks}}) {
        if (vector != nullptr)
          bias_gradient(context_.device(), terms, b.partials, vector->grad_floats(), mb.accumulate);
      }
      const auto meanwhile = [&] {
        queries_.backward(b.queries, mb.accumulate, b.d_core.q, b.d_projected.q);
        output_weights();
      };
      b.gather ? b.gather->scatter(b.d_whole_kv, b.d_k, b.d_projected.v, meanwhile) : meanwhile();
      keys_.backward(b.keys, mb.accumulate, b.d_k, b.d_projected.k);
      project_.backward(b.project, mb.accumulate, b.d_projected.all, b.residual.d_normed);
      residual_.leave_backward(b.residual, mb.accumulate, grad);
    });
  }

 private:
  struct Buffers {
    Residual::Buffers residual;
    Projected projected;
    Projected d_projected;
    Linear::Buffers project;
    Norm::Buffers queries;
    Norm::Buffers keys;
    Matrix k;  ///< own rows, after the norm and RoPE
    Matrix d_k;
    AttentionArgs core;
    AttentionGrads d_core;
    Linear::Buffers output;
    // With several context ranks, the core reads the keys and values of all.
    std::optional<KvAllGather> gather;
    Matrix whole_kv;
    Matrix d_whole_kv;
    float* partials = nullptr;  ///< for the gradients of the bias and the sinks
    std::optional<Indexer::Buffers> index;
  };

  Matrix biased(const Matrix& outputs) const { return outputs.col_range(biased_.first, biased_.count); }

  Buffers lay_out(const Microbatch& mb, Arenas& arenas, const Matrix& x) const {
    const PieceTable& table = mb.table();
    const auto saved = [&](Index cols) { return arenas.saved.matrix(x.type, table.rows, cols); };
    const auto scratch = [&](Index cols) { return arenas.scratch.matrix(x.type, table.rows, cols); };
    Buffers b{
        residual_.lay_out(arenas, x, indexer_ ? InputNorm::Readers::any : InputNorm::Readers::one_linear),
        {saved(project_.outputs()), shape_},
        {scratch(project_.outputs()), shape_}};
    const Index queries = b.projected.q.cols;
    const Index keys = b.projected.k.cols;
    const bool gathered = mb.rows.ranks > 1;
    b.project = project_.lay_out(mb, arenas, b.residual.normed);
    b.queries = queries_.lay_out(arenas.scratch, b.projected.q, mb.angles);
    b.keys = {b.projected.k, mb.angles, b.queries.partials};
    b.k = gathered ? scratch(keys) : saved(keys);
    b.d_k = scratch(keys);
    b.core = {table, table, saved(queries), b.k, b.projected.v, saved(queries), arenas.workspace(core_)};
    b.d_core = {scratch(queries), scratch(queries), b.d_k, b.d_projected.v};
    b.output = output_.lay_out(
        mb, arenas,
        spec_.output_gate ? LinearInput{b.core.out, LinearInput::Step::sigmoid_gate, b.projected.gate}
                          : LinearInput{b.core.out});
    if (bias_ != nullptr || sinks_ != nullptr)
      b.partials =
          arenas.scratch.take<float>(bias_partials(table.rows, std::max(biased_.count, shape_.query_heads)));
    if (sinks_ != nullptr) {
      b.core.sinks = sinks_->floats();
      b.d_core.sinks = arenas.scratch.matrix(DType::f32, table.rows, shape_.query_heads);
    }
    if (shape_.index.heads > 0) {
      b.index.emplace(indexer_->lay_out(mb, arenas.scratch));
      b.core.index_queries = b.index->queries;
      b.core.index_keys = b.index->keys;
    }
    if (!gathered) return b;

    b.gather.emplace(context_.mesh, mb.rows, x.type, keys, arenas.scratch);
    b.whole_kv = arenas.saved.matrix(x.type, mb.rows.whole.rows, 2 * keys);
    b.d_whole_kv = arenas.scratch.matrix(x.type, mb.rows.whole.rows, 2 * keys);
    b.core.keys = mb.rows.whole;
    b.core.k = b.whole_kv.col_range(0, keys);
    b.core.v = b.whole_kv.col_range(keys, keys);
    b.d_core.k = b.d_whole_kv.col_range(0, keys);
    b.d_core.v = b.d_whole_kv.col_range(keys, keys);
    return b;
  }

  const AttentionSpec& spec_;
  const ModelContext& context_;
  Index layer_;
  AttentionShape shape_;
  Attention& core_;
  Residual residual_;
  Linear project_;
  Rotary queries_;
  Rotary keys_;
  Linear output_;
  IndexRange biased_;  ///< the outputs whose bias this tensor rank adds, so that their sum has it once
  const Parameter* bias_ = nullptr;
  const Parameter* sinks_ = nullptr;
  std::optional<Indexer> indexer_;
};

}  // namespace

std::unique_ptr<Block> AttentionSpec::build(const ModelContext& context, Index layer) const {
  return std::make_unique<AttentionBlock>(*this, context, layer, context.layer_prefix(layer) + "self_attn.");
}

}  // namespace sheaf
