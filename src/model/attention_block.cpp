#include <optional>

#include "kernels/gate.hpp"
#include "kernels/rotary.hpp"
#include "model/blocks.hpp"
#include "model/layers.hpp"

namespace sheaf {
namespace {

/// The columns of the one projection, or of its gradient.
struct Projected {
  Matrix all;
  Matrix q;
  Matrix gate;  ///< has no columns in a model without the gate
  Matrix k;
  Matrix v;

  Projected(const Matrix& matrix, const AttentionConfig& config) : all(matrix) {
    const Index queries = config.query_heads * config.head_size;
    const Index keys = config.kv_heads * config.head_size;
    q = all.col_range(0, queries);
    gate = all.col_range(queries, config.output_gate ? queries : 0);
    k = all.col_range(all.cols - 2 * keys, keys);
    v = all.col_range(all.cols - keys, keys);
  }
};

const Parameter& declare_projection(const ModelContext& context, const std::string& prefix) {
  const AttentionConfig& config = context.config.attention;
  const Index queries = config.query_heads * config.head_size;
  const Index keys = config.kv_heads * config.head_size;
  Parameter& weight =
      context.parameters.matrix({{prefix + "q_proj.weight", (config.output_gate ? 2 : 1) * queries},
                                 {prefix + "k_proj.weight", keys},
                                 {prefix + "v_proj.weight", keys}},
                                context.config.hidden);
  if (config.output_gate) {
    // The stored tensor has each head's gate after its query. We keep all queries together.
    std::vector<NamedTensor::Run>& runs = weight.tensors.front().runs;
    runs.clear();
    for (Index row = 0; row < queries; row += config.head_size) {
      runs.push_back({row, config.head_size});
      runs.push_back({queries + row, config.head_size});
    }
  }
  return weight;
}

/// What happens to queries or keys on their way to attention: the norm of each head, if any, and RoPE.
class HeadTransform {
 public:
  HeadTransform(const ModelContext& context, const std::string& name)
      : device_(context.device()), head_size_(context.config.attention.head_size) {
    if (context.config.attention.qk_norm) norm_.emplace(context, name, head_size_);
  }

  float* take_partials(Arena& scratch) const { return norm_ ? norm_->take_partials(scratch) : nullptr; }

  void forward(const Pass& pass, const Matrix& x, const Matrix& out) const {
    norm_ ? norm_->forward(pass, x, out, pass.angles) : rotate(pass, x, false, out);
  }

  void backward(const Pass& pass, const Matrix& x, const Matrix& d_out, const Matrix& d_x,
                float* partials) const {
    norm_ ? norm_->backward(pass, x, {.out = d_out, .x = d_x, .partials = partials}, pass.angles)
          : rotate(pass, d_out, true, d_x);
  }

 private:
  void rotate(const Pass& pass, const Matrix& x, bool inverse, const Matrix& out) const {
    rotate_heads(device_, x, head_size_, pass.angles, inverse, out);
    pass.enqueued(Part::norms, {x, out});
  }

  const Device& device_;
  Index head_size_;
  std::optional<Norm> norm_;
};

class AttentionBlock final : public Block {
 public:
  AttentionBlock(const ModelContext& context, Index layer, const std::string& prefix)
      : context_(context),
        config_(context.config.attention),
        attention_(context.operations.attention()),
        layer_(layer),
        norm_(context, layer_prefix(layer) + "input_layernorm"),
        project_(context, declare_projection(context, prefix)),
        queries_(context, prefix + "q_norm"),
        keys_(context, prefix + "k_norm"),
        output_(context, context.parameters.matrix({{prefix + "o_proj.weight", context.config.hidden}},
                                                   config_.query_heads * config_.head_size)) {}

  void plan(Arenas& arenas, const PieceTable& table) const override { lay_out(arenas, table); }

  std::vector<Region> regions() const override { return both_ways(Scope::attn, layer_); }

  void forward(const Pass& pass, Arenas arenas, const Matrix& x, const Matrix& out) const override {
    const Buffers b = lay_out(arenas, pass.table);
    const AttentionArgs& core = b.core;
    pass.forward_region(Scope::attn, layer_, [&] {
      norm_.forward(pass, b.norm, x);
      project_.forward(pass, b.norm.out, b.projected.all);
      queries_.forward(pass, b.projected.q, core.q);
      keys_.forward(pass, b.projected.k, core.k);
      attention_.forward(core);
      pass.enqueued(Part::attention, {core.q, core.k, core.v, core.out});
      if (config_.output_gate) {
        sigmoid_gate(context_.device(), core.out, b.projected.gate, b.gated);
        pass.enqueued(Part::gates, {core.out, b.projected.gate, b.gated});
      }
      output_.forward(pass, b.gated, out, x);
    });
  }

  void backward(const Pass& pass, Arenas arenas, const Matrix& x, const Matrix& grad) const override {
    const Buffers b = lay_out(arenas, pass.table);
    const AttentionArgs& core = b.core;
    const AttentionGrads& d_core = b.d_core;
    pass.backward_region(Scope::attn, layer_, [&] {
      output_.backward(pass, b.gated, grad, d_core.out);
      if (config_.output_gate) {
        sigmoid_gate_backward(context_.device(), core.out, b.projected.gate, d_core.out, b.d_projected.gate);
        pass.enqueued(Part::gates, {core.out, b.projected.gate, d_core.out, d_core.out, b.d_projected.gate});
      }
      attention_.backward(core, d_core);
      pass.enqueued(Part::attention,
                    {core.q, core.k, core.v, core.out, d_core.out, d_core.q, d_core.k, d_core.v});
      queries_.backward(pass, b.projected.q, d_core.q, b.d_projected.q, b.head_partials);
      keys_.backward(pass, b.projected.k, d_core.k, b.d_projected.k, b.head_partials);
      project_.backward(pass, b.norm.out, b.d_projected.all, b.norm.d_out);
      norm_.backward(pass, b.norm, x, grad);
    });
  }

 private:
  struct Buffers {
    PreNorm::Buffers norm;
    Projected projected;
    Projected d_projected;
    AttentionArgs core;
    AttentionGrads d_core;
    Matrix gated;
    float* head_partials;
  };

  Buffers lay_out(Arenas& arenas, const PieceTable& table) const {
    const auto saved = [&](Index cols) { return arenas.saved.matrix(context_.type, table.rows, cols); };
    const auto scratch = [&](Index cols) { return arenas.scratch.matrix(context_.type, table.rows, cols); };
    const Projected projected(saved(project_.outputs()), config_);
    const Projected d_projected(scratch(project_.outputs()), config_);
    const Index queries = projected.q.cols;
    const Index keys = projected.k.cols;
    const Matrix mixed = saved(queries);
    return {norm_.lay_out(arenas, table.rows),
            projected,
            d_projected,
            {table, table, saved(queries), saved(keys), projected.v, mixed, arenas.workspace(attention_)},
            {scratch(queries), scratch(queries), scratch(keys), d_projected.v},
            config_.output_gate ? saved(queries) : mixed,
            queries_.take_partials(arenas.scratch)};
  }

  const ModelContext& context_;
  const AttentionConfig& config_;
  Attention& attention_;
  Index layer_;
  PreNorm norm_;
  Linear project_;
  HeadTransform queries_;
  HeadTransform keys_;
  Linear output_;
};

}  // namespace

std::unique_ptr<Block> make_attention_block(const ModelContext& context, Index layer) {
  return std::make_unique<AttentionBlock>(context, layer, layer_prefix(layer) + "self_attn.");
}

}  // namespace sheaf
