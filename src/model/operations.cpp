#include "model/operations.hpp"

#include <algorithm>

#include "backend/registry.hpp"
#include "core/error.hpp"

namespace sheaf {

DeltaShape delta_shape(const ModelConfig& config, DType type, const PassShape& shape) {
  return {.type = type,
          .key_heads = config.delta.key_heads,
          .value_heads = config.delta.value_heads,
          .key_size = config.delta.key_size,
          .value_size = config.delta.value_size,
          .conv_width = config.delta.conv_width,
          .norm_eps = config.norm_eps,
          .rows = shape.rows(),
          .slots = shape.slots()};
}

template <class Op, class Shape>
std::unique_ptr<Op> Operations::choose(Backend& backend, const char* name,
                                       Offer<Op> (Backend::*offer)(const Shape&), const Shape& shape) {
  Offer<Op> answer = (backend.*offer)(shape);
  const std::string declined = answer.operation ? "" : answer.reason;
  if (!answer.operation) {
    if (!portable_) portable_ = make_backend("portable", backend.device());
    answer = (*portable_.*offer)(shape);
  }
  if (!answer.operation) fail("no backend has {} for this model: {}", name, answer.reason);
  choices_.push_back({name, answer.operation->name(), declined});
  return std::move(answer.operation);
}

Operations::Operations(Backend& backend, const ModelConfig& config, DType type, const PassShape& shape) {
  const auto has_mixer = [&](MixerKind kind) {
    return std::ranges::count(config.layers, kind, &LayerKind::mixer) > 0;
  };
  if (has_mixer(MixerKind::attention)) {
    attention_ = choose(backend, "attention", &Backend::attention,
                        {.type = type,
                         .query_heads = config.attention.query_heads,
                         .kv_heads = config.attention.kv_heads,
                         .head_size = config.attention.head_size,
                         .causal = true,
                         .query_rows = shape.rows(),
                         .key_rows = shape.rows(),
                         .query_slots = shape.slots(),
                         .key_slots = shape.slots(),
                         .longest = shape.pack_rows});
  }
  if (has_mixer(MixerKind::delta)) {
    delta_mixer_ = choose(backend, "delta mixer", &Backend::delta_mixer, delta_shape(config, type, shape));
  }
  if (std::ranges::any_of(config.layers, &LayerKind::routed)) {
    experts_ =
        choose(backend, "experts", &Backend::experts,
               {type, config.moe.experts, config.moe.top_k, config.hidden, config.moe.width, shape.rows()});
  }
  head_ = choose(backend, "head", &Backend::head, {type, config.vocabulary, config.hidden, shape.rows()});
}

}  // namespace sheaf
