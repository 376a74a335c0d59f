#include <fmt/core.h>

#include <optional>

#include "kernels/router.hpp"
#include "model/blocks.hpp"
#include "model/layers.hpp"

namespace sheaf {
namespace {

/// Every matrix that all rows meet: the shared expert's gate and up, the router, and the shared expert's
/// scalar gate. As one parameter they need one product each for the two gradients.
const Parameter& declare_dense(const ModelContext& context, const std::string& mlp) {
  const MoeConfig& moe = context.config.moe;
  std::vector<std::pair<std::string, Index>> parts{{mlp + "gate.weight", moe.experts}};
  if (moe.shared_width > 0) {
    parts = {{mlp + "shared_expert.gate_proj.weight", moe.shared_width},
             {mlp + "shared_expert.up_proj.weight", moe.shared_width},
             parts.front(),
             {mlp + "shared_expert_gate.weight", 1}};
  }
  return context.parameters.matrix(parts, context.config.hidden, 8);
}

/// One matrix for all experts. Folders store it whole, or as `parts` of [rows, cols] for each expert.
const Parameter& declare_experts(const ModelContext& context, const std::string& experts,
                                 const std::string& fused, const std::vector<std::string>& parts, Index rows,
                                 Index cols) {
  const Index count = context.config.moe.experts;
  Parameter weight{.cols = cols, .init = context.parameters.matrix_init()};
  for (Index expert = 0; expert < count; ++expert) {
    for (const std::string& part : parts) {
      weight.alternative.push_back(
          {fmt::format("{}{}.{}.weight", experts, expert, part), {rows, cols}, {{weight.rows, rows}}});
      weight.rows += rows;
    }
  }
  weight.tensors = {{experts + fused, {count, weight.rows / count, cols}, {{0, weight.rows}}}};
  return context.parameters.declare(std::move(weight));
}

class MoeBlock final : public Block {
 public:
  MoeBlock(const ModelContext& context, Index layer, const std::string& mlp)
      : context_(context),
        moe_(context.config.moe),
        experts_(context.operations.experts()),
        layer_(layer),
        norm_(context, layer_prefix(layer) + "post_attention_layernorm"),
        dense_(context, declare_dense(context, mlp)),
        gate_up_(declare_experts(context, mlp + "experts.", "gate_up_proj", {"gate_proj", "up_proj"},
                                 moe_.width, context.config.hidden)),
        down_(declare_experts(context, mlp + "experts.", "down_proj", {"down_proj"}, context.config.hidden,
                              moe_.width)) {
    if (moe_.shared_width > 0) shared_.emplace(context, mlp + "shared_expert.down_proj", moe_.shared_width);
  }

  void plan(Arenas& arenas, const PieceTable& table) const override { lay_out(arenas, table); }

  std::vector<Region> regions() const override {
    std::vector<Region> regions = both_ways(Scope::moe_router, layer_);
    regions.push_back({Scope::moe_preprocess, Region::Phase::forward, layer_});
    return regions;
  }

  void forward(const Pass& pass, Arenas arenas, const Matrix& x, const Matrix& out) const override {
    const Device& device = context_.device();
    Buffers b = lay_out(arenas, pass.table);
    pass.forward_region(Scope::moe_router, layer_, [&] {
      norm_.forward(pass, b.norm, x);
      dense_.forward(pass, b.norm.out, b.router.scores, {}, router_row());
      route(device, b.router);
      tally_experts(device, pass.table, b.router.choices, b.tally);
      pass.enqueued(Part::routing, {b.router.scores, b.router.scores});
      if (shared_) {
        dense_.forward(pass, b.norm.out, b.shared.gate_up);
        shared_->forward(pass, b.shared, b.router.shared_scale, x, out);
      } else {
        device.copy_staged(out.data, x.data, x.rows * x.stride * size_of(x.type));
      }
    });
    pass.forward_region(Scope::moe_preprocess, layer_, [&] {
      build_dispatch(device, pass.table, b.router.choices, b.tally, b.experts.dispatch);
      pass.enqueued(Part::routing, {});
    });
    b.experts.out = out;
    experts_.forward(b.experts);
    pass.enqueued(Part::experts, {b.norm.out, gate_up_.value(), down_.value(), out, out});
  }

  void backward(const Pass& pass, Arenas arenas, const Matrix& x, const Matrix& grad) const override {
    const Buffers b = lay_out(arenas, pass.table);
    experts_.backward(b.experts, {grad, b.norm.d_out, b.d_share, gate_up_.grad, down_.grad, pass.accumulate});
    pass.enqueued(Part::experts, {b.norm.out, grad, b.norm.d_out, gate_up_.value(), down_.value(),
                                  gate_up_.grad, down_.grad});
    pass.backward_region(Scope::moe_router, layer_, [&] {
      if (shared_) {
        shared_->backward(pass, b.shared, b.router.shared_scale, grad, b.d_dense.col_range(0, router_row()),
                          b.d_shared_scale);
      }
      const RouterLoss loss{
          .tally = b.tally,
          .group_slots = moe_.balance == BalanceLoss::seq_aux_loss ? 1 : context_.shape.pack_slots,
          .balance = moe_.balance_coefficient,
          .z = moe_.z_coefficient,
          .inverse_tokens = &pass.scalars->inverse_tokens,
          .row_losses = pass.router_losses};
      const Matrix d_scores = b.d_dense.col_range(router_row(), b.router.scores.cols);
      route_backward(context_.device(), b.router, loss,
                     {b.experts.dispatch.slot_of, b.d_share, b.d_shared_scale, d_scores});
      pass.enqueued(Part::routing, {b.router.scores, d_scores});
      dense_.backward(pass, b.norm.out, b.d_dense, b.norm.d_out, b.norm.d_out);
      norm_.backward(pass, b.norm, x, grad);
    });
  }

 private:
  struct Buffers {
    PreNorm::Buffers norm;
    RouterArgs router;
    ExpertTally tally;
    GatedDown::Buffers shared;
    ExpertsArgs experts;
    Matrix d_dense;
    float* d_share = nullptr;
    float* d_shared_scale = nullptr;
  };

  Index router_row() const { return 2 * moe_.shared_width; }

  Buffers lay_out(Arenas& arenas, const PieceTable& table) const {
    Arena& saved = arenas.saved;
    const Index rows = table.rows;
    Buffers b;
    b.norm = norm_.lay_out(arenas, rows);
    b.router = {
        .table = table,
        .scores = saved.matrix(DType::f32, rows, dense_.outputs() - router_row()),
        .experts = moe_.experts,
        .top_k = moe_.top_k,
        .renormalize = moe_.renormalize,
        .choices = {saved.take<std::int32_t>(rows * moe_.top_k), saved.take<float>(rows * moe_.top_k)},
        .log_normalizer = saved.take<float>(rows)};
    b.tally = lay_out_tally(saved, table, moe_.experts, moe_.top_k);
    if (shared_) {
      b.shared = shared_->lay_out(arenas, rows);
      b.router.shared_scale = saved.take<float>(rows);
      b.d_shared_scale = arenas.scratch.take<float>(rows);
    }
    b.experts = {
        .dispatch = lay_out_dispatch(saved, rows, moe_.experts, moe_.top_k, experts_.slot_alignment()),
        .x = b.norm.out,
        .gate_up = gate_up_.value(),
        .down = down_.value(),
        .workspace = arenas.workspace(experts_)};
    b.d_dense = arenas.scratch.matrix(context_.type, rows, dense_.outputs());
    b.d_share = arenas.scratch.take<float>(b.experts.dispatch.slots);
    return b;
  }

  const ModelContext& context_;
  const MoeConfig& moe_;
  Experts& experts_;
  Index layer_;
  PreNorm norm_;
  Linear dense_;
  const Parameter& gate_up_;
  const Parameter& down_;
  std::optional<GatedDown> shared_;
};

}  // namespace

std::unique_ptr<Block> make_moe_block(const ModelContext& context, Index layer) {
  return std::make_unique<MoeBlock>(context, layer, layer_prefix(layer) + "mlp.");
}

}  // namespace sheaf
