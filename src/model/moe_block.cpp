#include <fmt/core.h>

#include <optional>

#include "kernels/rows.hpp"
#include "model/blocks.hpp"
#include "model/residual.hpp"
#include "model/router.hpp"
#include "parallel/expert_exchange.hpp"

namespace sheaf {
namespace {

/// One of an expert's matrices: its extents, and the part that this tensor rank holds.
struct ExpertMatrix {
  Index rows;
  Index cols;
  Share own_rows;
  Share own_cols;
};

/// One parameter for this rank's experts. Folders store all experts in `fused`, or each one's `parts` apart.
const Parameter& declare_experts(const ModelContext& context, const std::string& prefix,
                                 const std::string& fused, const std::vector<std::string>& parts,
                                 const ExpertMatrix& matrix) {
  const Index count = context.config.moe.experts;
  const Share own = context.mesh.share(count, Group::expert);
  const std::vector<Index> fused_shape{count, std::ssize(parts) * matrix.rows, matrix.cols};
  Parameter& weight = context.parameters.matrix(Group::expert_replicas);
  for (Index expert = 0, first_row = 0; expert < count; ++expert) {
    for (const std::string& part : parts) {
      NamedTensor& single = weight.alternative.emplace_back(
          NamedTensor{fmt::format("{}{}.{}.weight", prefix, expert, part), {matrix.rows, matrix.cols}});
      if (own.contains(expert)) {
        single.place_rows(weight.rows, matrix.own_rows, matrix.own_cols);
        weight.add_rows(prefix + fused, fused_shape, matrix.own_rows.times(1, first_row), matrix.own_cols);
      }
      first_row += matrix.rows;
    }
  }
  return weight;
}

class MoeBlock final : public Block {
 public:
  MoeBlock(const ModelContext& context, Index layer, const std::string& mlp, Index hidden)
      : context_(context),
        moe_(context.config.moe),
        experts_(context.operations.experts()),
        layer_(layer),
        residual_(context, context.layer_prefix(layer) + "post_attention_layernorm"),
        router_(context, layer),
        gate_up_(declare_experts(context, mlp + "experts.", "gate_up_proj", {"gate_proj", "up_proj"},
                                 {moe_.width, hidden, context.tensor_share(moe_.width), {0, hidden}})),
        down_(declare_experts(context, mlp + "experts.", "down_proj", {"down_proj"},
                              {hidden, moe_.width, {0, hidden}, context.tensor_share(moe_.width)})) {
    if (moe_.shared_width > 0) shared_.emplace(context, mlp + "shared_expert.", moe_.shared_width);
  }

  void plan(Arenas& arenas, const Pass& pass) const override { lay_out(arenas, pass); }

  std::vector<Region> regions() const override {
    std::vector<Region> regions = both_ways(Scope::moe_router, layer_);
    regions.push_back({Scope::moe_preprocess, Region::Phase::forward, layer_});
    return regions;
  }

  void forward(const Pass& pass, Arenas arenas, const Matrix& x, const Matrix& out) const override {
    const Device& device = context_.device();
    Buffers b = lay_out(arenas, pass);
    const Residual::Sum sum = Residual::sum(b.edge, x, out);
    pass.forward_region(Scope::moe_router, layer_, [&] {
      residual_.enter(pass, b.edge, x);
      router_.forward(pass, b.router, b.edge.normed);
      if (shared_) {
        shared_->forward(pass, b.shared, {b.edge.normed}, sum.target, sum.addend);
      } else {
        gather_rows(device, {.per_row = 0, .addend = sum.addend}, sum.target);
      }
    });
    pass.forward_region(Scope::moe_preprocess, layer_, [&] {
      pass.run_part(Part::routing, {}, [&] {
        build_dispatch(device, pass.table(), b.router.args.choices, b.router.tally, b.experts.dispatch);
      });
    });
    b.experts.out = sum.target;
    pass.run_part(
        Part::experts, {b.edge.normed, gate_up_.value(), down_.value(), sum.target, sum.target},
        [&] { b.exchange ? b.exchange->forward(sum.target, pass.overflow) : experts_.forward(b.experts); });
    residual_.leave(pass, b.edge, x, out);
  }

  void backward(const Pass& pass, Arenas arenas, const Matrix& x, const Matrix& grad) const override {
    const Buffers b = lay_out(arenas, pass);
    const Matrix& normed = b.edge.normed;
    const ExpertsGrads grads{Residual::d_branch(b.edge, grad),
                             b.edge.d_normed,
                             b.d_share,
                             gate_up_.grad,
                             down_.grad,
                             pass.accumulate};
    residual_.enter_backward(pass, b.edge, grad);
    pass.run_part(Part::experts,
                  {normed, grads.out, grads.x, gate_up_.value(), down_.value(), gate_up_.grad, down_.grad},
                  [&] {
                    b.exchange ? b.exchange->backward(grads, pass.overflow == nullptr)
                               : experts_.backward(b.experts, grads);
                  });
    pass.backward_region(Scope::moe_router, layer_, [&] {
      if (shared_) shared_->backward(pass, b.shared, normed, grads.out, grads.x, grads.x);
      router_.backward(pass, b.router, normed, b.experts.dispatch, b.d_share, grads.x);
      residual_.leave_backward(pass, b.edge, x, grad);
    });
  }

 private:
  struct Buffers {
    Residual::Buffers edge;
    Router::Buffers router;
    Mlp::Buffers shared;
    ExpertsArgs experts;
    float* d_share = nullptr;
    std::optional<ExpertExchange> exchange;  ///< if the experts are spread over ranks
  };

  Buffers lay_out(Arenas& arenas, const Pass& pass) const {
    Buffers b{residual_.lay_out(arenas, pass), router_.lay_out(arenas, pass)};
    if (shared_) {
      b.shared = shared_->lay_out(arenas, pass);
      b.shared.scale = b.router.args.shared_scale;
      b.shared.d_scale = b.router.d_shared_scale;
    }
    const bool spread = context_.mesh.size(Group::expert) > 1;
    b.experts = {.dispatch = lay_out_dispatch(arenas.saved, pass.table().rows, moe_.experts, moe_.top_k,
                                              spread ? 1 : experts_.slot_alignment()),
                 .x = b.edge.normed,
                 .gate_up = gate_up_.value(),
                 .down = down_.value(),
                 .workspace = arenas.workspace(experts_)};
    b.d_share = arenas.scratch.take<float>(b.experts.dispatch.slots);
    if (spread) {
      b.exchange.emplace(context_.mesh, ExpertTraffic(context_.mesh, moe_, context_.shape.own_rows()),
                         experts_, b.experts, b.router.args.choices, arenas.saved, arenas.scratch);
    }
    return b;
  }

  const ModelContext& context_;
  const MoeConfig& moe_;
  Experts& experts_;
  Index layer_;
  Residual residual_;
  Router router_;
  const Parameter& gate_up_;
  const Parameter& down_;
  std::optional<Mlp> shared_;
};

}  // namespace

std::unique_ptr<Block> make_moe_block(const ModelContext& context, Index layer) {
  return std::make_unique<MoeBlock>(context, layer, context.layer_prefix(layer) + "mlp.",
                                    context.config.hidden);
}

}  // namespace sheaf
