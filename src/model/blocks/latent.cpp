#include "model/blocks/latent.hpp"

#include "kernels/heads.hpp"
#include "model/residual.hpp"
#include "parallel/row_exchange.hpp"

namespace sheaf {
namespace {

constexpr float latent_eps = 1e-6F;  // in transformers too, whatever `rms_norm_eps` is

/// Every tensor rank holds all of it, and has the gradient that comes through its own heads.
Linear down_projection(const ModelContext& context, const std::string& name, Index outputs) {
  return {context, context.parameters.matrix(Group::stage)
                       .add_rows(name + ".weight", {outputs, context.spec.hidden}, {0, outputs})};
}

Linear up_projection(const ModelContext& context, const std::string& name, Index inputs, Index heads,
                     Index size, Linear::Fp8 fp8 = Linear::Fp8::allowed) {
  return {context,
          context.parameters.matrix().add_rows(name + ".weight", {heads * size, inputs},
                                               context.tensor_range(heads).times(size)),
          nullptr, fp8};
}

/// The core has one size for queries, keys and values, so the narrower are padded with zeros. Context ranks
/// exchange the latent rows, which are tens of times narrower than the keys and values, and each expands all.
class LatentBlock final : public Block {
 public:
  LatentBlock(const LatentSpec& spec, const ModelContext& context, Index layer, const std::string& prefix)
      : spec_(spec),
        context_(context),
        layer_(layer),
        heads_(spec.heads / context.shape.tensor),
        size_(std::max(spec.key_size(), spec.value_size)),
        core_(context.operations.attention(
            "attention", context.attention_shape(spec.heads, spec.heads, size_,
                                                 context.spec.rope_score_scale /
                                                     std::sqrt(static_cast<float>(spec.key_size()))))),
        residual_(context, context.layer_prefix(layer) + "input_layernorm"),
        kv_down_(down_projection(context, prefix + "kv_a_proj_with_mqa", spec.kv_rank + spec.rotary_size)),
        kv_norm_(context, prefix + "kv_a_layernorm", spec.kv_rank, Norm::Kind::rms, latent_eps),
        // An fp8 layer is planned for this rank's rows alone.
        kv_up_(up_projection(context, prefix + "kv_b_proj", spec.kv_rank, spec.heads,
                             spec.plain_size + spec.value_size,
                             context.shape.context > 1 ? Linear::Fp8::never : Linear::Fp8::allowed)),
        q_up_(up_projection(context, prefix + (spec.query_rank > 0 ? "q_b_proj" : "q_proj"),
                            spec.query_rank > 0 ? spec.query_rank : context.spec.hidden, spec.heads,
                            spec.key_size())),
        output_(context, declare_row_parallel(context, prefix + "o_proj", spec.heads * spec.value_size,
                                              context.tensor_range(spec.heads).times(spec.value_size))) {
    if (spec.query_rank == 0) return;
    q_down_.emplace(down_projection(context, prefix + "q_a_proj", spec.query_rank));
    q_norm_.emplace(context, prefix + "q_a_layernorm", spec.query_rank, Norm::Kind::rms, latent_eps);
  }

  void plan(const Microbatch& mb, Arenas& arenas, const Matrix& x) const override { lay_out(mb, arenas, x); }

  void forward(const Microbatch& mb, Arenas arenas, const Matrix& x, const Matrix& out) const override {
    const Buffers b = lay_out(mb, arenas, x);
    const Rows& r = b.values;
    mb.forward_region(Scope::attn, layer_, [&] {
      residual_.enter(b.residual);
      kv_down_.forward(b.kv_down, r.kv_low);
      kv_norm_.forward(b.kv_norm, r.latent);
      rotate(mb, shared_key(r.kv_low), false);
      const auto queries = [&] {
        if (q_down_) q_down_->forward(b.q_down, r.q_low);
        q_up_.forward(b.q_up, r.q);
        copy(by_head(r.q), by_head(b.core.q));
        rotate(mb, rotary_part(b.core.q), false);
      };
      b.gather ? b.gather->gather(r.latent, shared_key(r.kv_low).matrix, r.whole, queries) : queries();

      // A head's key is [its own part | the shared part], and `kv` has [its own part | its value].
      kv_up_.forward(b.kv_up, r.kv);
      copy(plain_part(r.kv), plain_part(b.core.k));
      copy(shared_key(r.whole), by_head(b.core.k).part(spec_.plain_size, size_ - spec_.plain_size));
      copy(value_part(r.kv), by_head(b.core.v));
      run(core_, b.core);
      copy(by_head(b.core.out), by_head(r.out));
      output_.forward(b.output, b.residual.target(out), b.residual.addend());
      residual_.leave(b.residual, out);
    });
  }

  void backward(const Microbatch& mb, Arenas arenas, const Matrix& x, const Matrix& grad) const override {
    const Buffers b = lay_out(mb, arenas, x);
    const Rows& d = b.grads;
    const Matrix& d_normed = b.residual.d_normed;
    mb.backward_region(Scope::attn, layer_, [&] {
      residual_.enter_backward(b.residual, grad);
      output_.backward(b.output, mb.accumulate, b.residual.d_branch(grad), d.out);
      copy(by_head(d.out), by_head(b.d_core.out));
      run(core_, b.core, b.d_core);
      copy(by_head(b.d_core.v), value_part(d.kv));
      copy(rotary_part(b.d_core.k), shared_key(d.whole));
      copy(plain_part(b.d_core.k), plain_part(d.kv));
      kv_up_.backward(b.kv_up, mb.accumulate, d.kv, whole_latent(d));

      const auto queries = [&] {
        rotate(mb, rotary_part(b.d_core.q), true);
        copy(by_head(b.d_core.q), by_head(d.q));
        q_up_.backward(b.q_up, mb.accumulate, d.q, q_down_ ? b.d_q_latent : d_normed);
        if (!q_down_) return;
        q_norm_->backward(b.q_norm, mb.accumulate, b.d_q_latent, d.q_low);
        q_down_->backward(b.q_down, mb.accumulate, d.q_low, d_normed);
      };
      b.gather ? b.gather->scatter(d.whole, d.latent, shared_key(d.kv_low).matrix, queries) : queries();
      rotate(mb, shared_key(d.kv_low), true);
      kv_norm_.backward(b.kv_norm, mb.accumulate, d.latent, d.kv_low.col_range(0, spec_.kv_rank));
      kv_down_.backward(b.kv_down, mb.accumulate, d.kv_low, d_normed, d_normed);
      residual_.leave_backward(b.residual, mb.accumulate, grad);
    });
  }

 private:
  /// Values, or their gradients.
  struct Rows {
    Matrix kv_low;  ///< [the latent row before its norm | the shared key]
    Matrix latent;  ///< after its norm
    Matrix whole;   ///< [latent | the shared key] of all context ranks; on one rank it is `kv_low`
    Matrix kv;
    Matrix q_low;
    // Without padding. They are the core's own if that has none.
    Matrix q;
    Matrix out;
  };

  struct Buffers {
    Residual::Buffers residual;
    AttentionArgs core;
    AttentionGrads d_core;
    Rows values;
    Rows grads;
    Matrix d_q_latent;
    Linear::Buffers kv_down;
    Norm::Buffers kv_norm;
    Linear::Buffers kv_up;
    Linear::Buffers q_down;
    Norm::Buffers q_norm;
    Linear::Buffers q_up;
    Linear::Buffers output;
    std::optional<KvAllGather> gather;
  };

  HeadColumns by_head(const Matrix& all) const { return {all, heads_, all.cols / heads_, all.cols / heads_}; }
  HeadColumns plain_part(const Matrix& all) const { return by_head(all).part(0, spec_.plain_size); }
  HeadColumns rotary_part(const Matrix& all) const {
    return by_head(all).part(spec_.plain_size, spec_.rotary_size);
  }
  HeadColumns value_part(const Matrix& kv) const {
    return by_head(kv).part(spec_.plain_size, spec_.value_size);
  }
  HeadColumns shared_key(const Matrix& low) const {
    return {low.col_range(spec_.kv_rank, spec_.rotary_size), heads_, 0, spec_.rotary_size};
  }
  Matrix whole_latent(const Rows& rows) const {
    return context_.shape.context > 1 ? rows.whole.col_range(0, spec_.kv_rank) : rows.latent;
  }

  void copy(const HeadColumns& from, const HeadColumns& to) const {
    if (from.matrix.data == to.matrix.data) return;
    const PartScope part(Part::norms, {}, 2 * to.matrix.rows * heads_ * to.width * size_of(to.matrix.type));
    copy_heads(context_.device(), from, to);
  }

  void rotate(const Microbatch& mb, const HeadColumns& x, bool inverse) const {
    const Index values = x.matrix.rows * (x.pitch > 0 ? heads_ : 1) * x.width;
    const PartScope part(Part::norms, {}, 2 * values * size_of(x.matrix.type));
    rotate_columns(context_.device(), x, mb.angles, spec_.interleaved, inverse);
  }

  Buffers lay_out(const Microbatch& mb, Arenas& arenas, const Matrix& x) const {
    const bool gathered = context_.shape.context > 1;
    const Index half = ceil_div(kv_down_.outputs(), 2);  // of a gathered row
    Arena& saved = arenas.saved;
    Arena& scratch = arenas.scratch;
    const auto own = [&](Arena& arena, Index cols) { return arena.matrix(x.type, mb.table().rows, cols); };
    const auto whole = [&](Arena& arena, Index cols) {
      return arena.matrix(x.type, mb.rows.whole.rows, cols);
    };
    const Index padded = heads_ * size_;
    const auto rows = [&](Arena& arena, const Matrix& q, const Matrix& out) {
      const Matrix low = own(arena, kv_down_.outputs());
      return Rows{low,
                  own(gathered ? scratch : arena, spec_.kv_rank),
                  gathered ? whole(arena, 2 * half) : low,
                  {},
                  own(arena, spec_.query_rank),
                  q_up_.outputs() == padded ? q : own(scratch, q_up_.outputs()),
                  output_.inputs() == padded ? out : own(arena, output_.inputs())};
    };
    Buffers b{residual_.lay_out(arenas, x, InputNorm::Readers::any),
              {mb.table(), mb.rows.whole, own(saved, padded), whole(saved, padded), whole(saved, padded),
               own(saved, padded), arenas.workspace(core_)},
              {own(scratch, padded), own(scratch, padded), whole(scratch, padded), whole(scratch, padded)}};
    if (!gathered) b.core.keys = mb.table();
    b.values = rows(saved, b.core.q, b.core.out);
    b.grads = rows(scratch, b.d_core.q, b.d_core.out);
    b.values.kv = b.grads.kv = whole(scratch, kv_up_.outputs());
    b.kv_down = kv_down_.lay_out(mb, arenas, b.residual.normed);
    b.kv_norm = kv_norm_.lay_out(scratch, b.values.kv_low.col_range(0, spec_.kv_rank));
    b.kv_up = kv_up_.lay_out(mb, arenas, {whole_latent(b.values)});
    if (q_down_) {
      b.d_q_latent = own(scratch, spec_.query_rank);
      b.q_down = q_down_->lay_out(mb, arenas, b.residual.normed);
      b.q_norm = q_norm_->lay_out(scratch, b.values.q_low);
    }
    b.q_up = q_up_.lay_out(mb, arenas, q_down_ ? q_norm_->as_prologue(b.values.q_low) : b.residual.normed);
    b.output = output_.lay_out(mb, arenas, {b.values.out});
    if (gathered) b.gather.emplace(context_.mesh, mb.rows, x.type, half, scratch);
    return b;
  }

  const LatentSpec& spec_;
  const ModelContext& context_;
  Index layer_;
  Index heads_;  ///< of this tensor rank
  Index size_;   ///< of the core's heads
  Attention& core_;
  Residual residual_;
  Linear kv_down_;
  Norm kv_norm_;
  Linear kv_up_;
  Linear q_up_;
  Linear output_;
  std::optional<Linear> q_down_;
  std::optional<Norm> q_norm_;
};

}  // namespace

std::unique_ptr<Block> LatentSpec::build(const ModelContext& context, Index layer) const {
  return std::make_unique<LatentBlock>(*this, context, layer, context.layer_prefix(layer) + "self_attn.");
}

}  // namespace sheaf
