#include "model/operations.hpp"

#include <algorithm>
#include <span>

#include "backend/registry.hpp"
#include "core/error.hpp"
#include "kernels/chunked_head.hpp"
#include "parallel/expert_exchange.hpp"

namespace sheaf {
namespace {

AttentionShape attention_shape(const AttentionConfig& config, DType type, const PassShape& shape) {
  return {.type = type,
          .query_heads = config.query_heads / shape.tensor,
          .kv_heads = config.kv_heads / shape.tensor,
          .head_size = config.head_size,
          .causal = true,
          .query_rows = shape.own_rows(),
          .key_rows = shape.rows(),
          .query_slots = shape.slots() * shape.pieces_per_document(),
          .key_slots = shape.slots(),
          .longest = shape.pack_rows};
}

ExpertsShape experts_shape(const ModelConfig& config, const Mesh& mesh, DType type, const PassShape& shape) {
  const MoeConfig& moe = config.moe;
  const Index ranks = mesh.size(Group::expert);
  const Index width = mesh.share(moe.width, Group::tensor).count;
  if (ranks == 1) return {type, moe.experts, moe.top_k, config.hidden, width, shape.own_rows()};
  return {type,  moe.experts / ranks,
          1,     config.hidden,
          width, ranks * ExpertTraffic(mesh, moe, shape.own_rows()).capacity};
}

}  // namespace

DeltaShape delta_shape(const ModelConfig& config, Index key_heads, DType type, const PassShape& shape) {
  const DeltaConfig& delta = config.delta;
  return {.type = type,
          .key_heads = key_heads,
          .value_heads = key_heads > 0 ? key_heads * (delta.value_heads / delta.key_heads) : 0,
          .key_size = delta.key_size,
          .value_size = delta.value_size,
          .conv_width = delta.conv_width,
          .norm_eps = config.norm_eps,
          .rows = shape.rows(),
          .slots = shape.slots()};
}

Share delta_heads(const ModelConfig& config, const Mesh& mesh, Index context_rank) {
  const Share heads = mesh.share(config.delta.key_heads, Group::tensor);
  return share_of(heads.count, mesh.size(Group::context), context_rank).times(1, heads.first);
}

std::string Operations::describe(const Operation& operation) const {
  return operation.name() + (fp8_ && !operation.runs_in_fp8() ? " in bf16" : "");
}

template <class Op, class Shape>
std::unique_ptr<Op> Operations::choose(const char* name, Offer<Op> (Backend::*offer)(const Shape&),
                                       const Shape& shape) {
  Offer<Op> answer = (backend_.*offer)(shape);
  const std::string declined = answer.reason;
  if (!answer.operation) {
    if (!portable_) portable_ = make_backend("portable", backend_.device());
    answer = (*portable_.*offer)(shape);
  }
  if (!answer.operation) fail("no backend has {} for this model: {}", name, answer.reason);
  choices_.push_back({name, describe(*answer.operation), declined});
  return std::move(answer.operation);
}

std::unique_ptr<Attention> Operations::make_attention(const char* name, const AttentionShape& shape) {
  return choose(name, &Backend::attention, shape);
}

Operations::Operations(Backend& backend, const Mesh& mesh, const ModelConfig& config, DType type, bool fp8,
                       const PassShape& shape)
    : backend_(backend), fp8_(fp8) {
  const Share own = layers_of_stage(mesh.keys(), std::ssize(config.layers), mesh.rank(Group::pipeline));
  const std::vector<LayerKind> all = config.all_layers();
  const auto layers =
      std::span(all).subspan(own.first, mesh.is_last_stage() ? std::dynamic_extent : own.count);
  const auto has_mixer = [&](MixerKind kind) {
    return std::ranges::count(layers, kind, &LayerKind::mixer) > 0;
  };
  if (has_mixer(MixerKind::attention)) {
    attention_ = choose("attention", &Backend::attention, attention_shape(config.attention, type, shape));
  }
  if (const Index heads = delta_heads(config, mesh, mesh.rank(Group::context)).count;
      heads > 0 && has_mixer(MixerKind::delta)) {
    delta_mixer_ = choose("delta mixer", &Backend::delta_mixer, delta_shape(config, heads, type, shape));
  }
  if (std::ranges::any_of(layers, &LayerKind::routed)) {
    ExpertsShape experts = experts_shape(config, mesh, type, shape);
    experts.fp8 = fp8;
    experts_ = choose("experts", &Backend::experts, experts);
  }
  if (!mesh.is_last_stage()) return;
  const HeadShape head{type, config.vocabulary, config.hidden, shape.own_rows(), fp8};
  if (shape.tensor == 1) {
    head_ = choose("head", &Backend::head, head);
  } else {
    head_ = make_chunked_head(backend, head, &mesh[Group::tensor]);
    choices_.push_back({"head", describe(*head_) + ", over a part of the vocabulary"});
  }
}

Fp8Linear* Operations::fp8_linear(const LinearShape& shape, bool may_round) {
  const auto weights = static_cast<double>(shape.inputs * shape.outputs);
  linear_weights_ += weights;
  if (!fp8_ || !may_round) return nullptr;
  const auto [entry, is_new] = linears_.try_emplace({shape.inputs, shape.outputs});
  if (is_new) {
    Offer<Fp8Linear> offer = backend_.fp8_linear(shape);
    entry->second = std::move(offer.operation);
    choices_.push_back({fmt::format("linear {} → {}", shape.inputs, shape.outputs),
                        entry->second ? entry->second->name()
                                      : fmt::format("{} in bf16, since {}", backend_.name(), offer.reason)});
  }
  if (entry->second) fp8_weights_ += weights;
  return entry->second.get();
}

double Operations::fp8_share(Part part) const {
  if (part == Part::products) return fp8_weights_ > 0 ? fp8_weights_ / linear_weights_ : 0;
  const bool whole = (part == Part::experts && experts_ && experts_->runs_in_fp8()) ||
                     (part == Part::head && head_ && head_->runs_in_fp8());
  return whole ? 1 : 0;
}

}  // namespace sheaf
