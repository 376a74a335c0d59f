#include <optional>

#include "kernels/gate.hpp"
#include "kernels/rotary.hpp"
#include "model/blocks.hpp"
#include "model/residual.hpp"
#include "parallel/row_exchange.hpp"

namespace sheaf {
namespace {

/// The columns of the one projection, or of its gradient.
struct Projected {
  Matrix all;
  Matrix q;
  Matrix gate;  ///< has no columns in a model without the gate
  Matrix k;
  Matrix v;

  Projected(const Matrix& matrix, const ModelContext& context) : all(matrix) {
    const AttentionConfig& config = context.config.attention;
    const Index queries = context.tensor_share(config.query_heads).count * config.head_size;
    const Index keys = context.tensor_share(config.kv_heads).count * config.head_size;
    q = all.col_range(0, queries);
    gate = all.col_range(queries, config.output_gate ? queries : 0);
    k = all.col_range(all.cols - 2 * keys, keys);
    v = all.col_range(all.cols - keys, keys);
  }
};

const Parameter& declare_projection(const ModelContext& context, const std::string& prefix) {
  const AttentionConfig& config = context.config.attention;
  const Index hidden = context.config.hidden;
  const Index size = config.head_size;
  Parameter& weight = context.parameters.matrix();
  // The stored tensor has each head's gate after its query. We keep all queries together.
  const Index parts = config.output_gate ? 2 : 1;
  const Share heads = context.tensor_share(config.query_heads);
  for (Index part = 0; part < parts; ++part) {
    for (Index head = heads.first; head < heads.end(); ++head) {
      weight.add_rows(prefix + "q_proj.weight", {parts * config.query_heads * size, hidden},
                      {(parts * head + part) * size, size});
    }
  }
  for (const char* name : {"k_proj.weight", "v_proj.weight"}) {
    weight.add_rows(prefix + name, {config.kv_heads * size, hidden},
                    context.tensor_share(config.kv_heads).times(size));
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
    pass.run_part(Part::norms, {x, out},
                  [&] { rotate_heads(device_, x, head_size_, pass.angles, inverse, out); });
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
        residual_(context, context.layer_prefix(layer) + "input_layernorm"),
        project_(context, declare_projection(context, prefix)),
        queries_(context, prefix + "q_norm"),
        keys_(context, prefix + "k_norm"),
        output_(context, declare_output(context, prefix + "o_proj", config_.query_heads * config_.head_size,
                                        context.tensor_share(config_.query_heads).times(config_.head_size))) {
  }

  void plan(Arenas& arenas, const Pass& pass) const override { lay_out(arenas, pass); }

  std::vector<Region> regions() const override { return both_ways(Scope::attn, layer_); }

  void forward(const Pass& pass, Arenas arenas, const Matrix& x, const Matrix& out) const override {
    const Buffers b = lay_out(arenas, pass);
    const AttentionArgs& core = b.core;
    const Residual::Sum sum = Residual::sum(b.edge, x, out);
    pass.forward_region(Scope::attn, layer_, [&] {
      project_.forward(pass, b.project_space, residual_.enter(pass, b.edge, x), b.projected.all);
      queries_.forward(pass, b.projected.q, core.q);
      keys_.forward(pass, b.projected.k, b.k);
      if (b.gather) {
        pass.run_part(Part::exchange, {b.whole_kv},
                      [&] { b.gather->gather(b.k, b.projected.v, b.whole_kv); });
      }
      pass.run_part(Part::attention, {core.q, core.k, core.v, core.out}, [&] { attention_.forward(core); });
      output_.forward(pass, b.output_space, apply_gate(pass, b), sum.target, sum.addend);
      residual_.leave(pass, b.edge, x, out);
    });
  }

  void backward(const Pass& pass, Arenas arenas, const Matrix& x, const Matrix& grad) const override {
    const Buffers b = lay_out(arenas, pass);
    const AttentionArgs& core = b.core;
    const AttentionGrads& d_core = b.d_core;
    pass.backward_region(Scope::attn, layer_, [&] {
      residual_.enter_backward(pass, b.edge, grad);
      output_.backward(pass, b.output_space, b.gated, Residual::d_branch(b.edge, grad), d_core.out);
      if (config_.output_gate) {
        pass.run_part(Part::gates, {core.out, b.projected.gate, d_core.out, d_core.out, b.d_projected.gate},
                      [&] {
                        sigmoid_gate_backward(context_.device(), core.out, b.projected.gate, d_core.out,
                                              b.d_projected.gate);
                      });
      }
      pass.run_part(Part::attention,
                    {core.q, core.k, core.v, core.out, d_core.out, d_core.q, d_core.k, d_core.v},
                    [&] { attention_.backward(core, d_core); });
      if (b.gather) {
        pass.run_part(Part::exchange, {b.d_whole_kv},
                      [&] { b.gather->scatter(b.d_whole_kv, b.d_k, b.d_projected.v); });
      }
      queries_.backward(pass, b.projected.q, d_core.q, b.d_projected.q, b.head_partials);
      keys_.backward(pass, b.projected.k, b.d_k, b.d_projected.k, b.head_partials);
      project_.backward(pass, b.project_space, b.edge.normed, b.d_projected.all, b.edge.d_normed);
      residual_.leave_backward(pass, b.edge, x, grad);
    });
  }

 private:
  struct Buffers {
    Residual::Buffers edge;
    Projected projected;
    Projected d_projected;
    Matrix k;  ///< own rows, after the norm and RoPE
    Matrix d_k;
    AttentionArgs core;
    AttentionGrads d_core;
    Matrix gated;  ///< absent if the output's product makes it
    float* head_partials = nullptr;
    Workspace project_space;
    Workspace output_space;
    // With several context ranks, the core reads the keys and values of all.
    std::optional<KeyGather> gather;
    Matrix whole_kv;
    Matrix d_whole_kv;
  };

  LinearInput apply_gate(const Pass& pass, const Buffers& b) const {
    if (!config_.output_gate) return {b.core.out};
    if (output_.makes_input()) return {b.core.out, LinearInput::Step::sigmoid_gate, b.projected.gate};
    pass.run_part(Part::gates, {b.core.out, b.projected.gate, b.gated},
                  [&] { sigmoid_gate(context_.device(), b.core.out, b.projected.gate, b.gated); });
    return {b.gated};
  }

  Buffers lay_out(Arenas& arenas, const Pass& pass) const {
    const PieceTable& table = pass.table();
    const auto saved = [&](Index cols) { return arenas.saved.matrix(context_.type, table.rows, cols); };
    const auto scratch = [&](Index cols) { return arenas.scratch.matrix(context_.type, table.rows, cols); };
    Buffers b{residual_.lay_out(arenas, pass, &project_),
              {saved(project_.outputs()), context_},
              {scratch(project_.outputs()), context_}};
    const Index queries = b.projected.q.cols;
    const Index keys = b.projected.k.cols;
    const bool gathered = pass.rows.ranks > 1;
    b.k = gathered ? scratch(keys) : saved(keys);
    b.d_k = scratch(keys);
    b.core = {table, table, saved(queries), b.k, b.projected.v, saved(queries), arenas.workspace(attention_)};
    b.d_core = {scratch(queries), scratch(queries), b.d_k, b.d_projected.v};
    if (!output_.makes_input()) b.gated = config_.output_gate ? saved(queries) : b.core.out;
    b.head_partials = queries_.take_partials(arenas.scratch);
    b.project_space = project_.lay_out(arenas);
    b.output_space = output_.lay_out(arenas);
    if (!gathered) return b;

    b.gather.emplace(context_.mesh, pass.rows, context_.type, keys, arenas.scratch);
    b.whole_kv = arenas.saved.matrix(context_.type, pass.rows.whole.rows, 2 * keys);
    b.d_whole_kv = arenas.scratch.matrix(context_.type, pass.rows.whole.rows, 2 * keys);
    b.core.keys = pass.rows.whole;
    b.core.k = b.whole_kv.col_range(0, keys);
    b.core.v = b.whole_kv.col_range(keys, keys);
    b.d_core.k = b.d_whole_kv.col_range(0, keys);
    b.d_core.v = b.d_whole_kv.col_range(keys, keys);
    return b;
  }

  const ModelContext& context_;
  const AttentionConfig& config_;
  Attention& attention_;
  Index layer_;
  Residual residual_;
  Linear project_;
  HeadTransform queries_;
  HeadTransform keys_;
  Linear output_;
};

}  // namespace

std::unique_ptr<Block> make_attention_block(const ModelContext& context, Index layer) {
  return std::make_unique<AttentionBlock>(context, layer, context.layer_prefix(layer) + "self_attn.");
}

}  // namespace sheaf
