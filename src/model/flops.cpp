#include "model/flops.hpp"

#include "model/operations.hpp"

namespace sheaf {

ModelFlops::ModelFlops(const ModelConfig& config, double tokens, double length_squares) {
  // Each multiplication is two operations, once forward and twice backward.
  const auto add = [&](Part part, Index multiplications, double times) {
    parts.at(static_cast<std::size_t>(part)) += 6 * static_cast<double>(multiplications) * times;
  };
  const Index hidden = config.hidden;
  const AttentionConfig& attention = config.attention;
  const Index queries = attention.query_heads * attention.head_size;
  const DeltaShape delta = delta_shape(config, config.delta.key_heads);
  const MoeConfig& moe = config.moe;

  for (const LayerKind& layer : config.all_layers()) {
    if (layer.mixer == MixerKind::attention) {
      add(Part::products,
          hidden * ((attention.output_gate ? 3 : 2) * queries + 2 * attention.kv_heads * attention.head_size),
          tokens);
      add(Part::attention, queries, length_squares);
    } else {
      add(Part::products, hidden * (delta.projected_width() + delta.value_width()), tokens);
      add(Part::delta, 4 * delta.value_width() * delta.key_size, tokens);
    }
    if (layer.routed) {
      add(Part::products, hidden * (moe.experts + 3 * moe.shared_width), tokens);
      add(Part::experts, 3 * hidden * moe.top_k * moe.width, tokens);
    } else {
      add(Part::products, 3 * hidden * config.mlp_width, tokens);
    }
  }
  add(Part::head, (config.has_mtp ? 2 : 1) * hidden * config.vocabulary, tokens);
  if (config.has_mtp) add(Part::products, 2 * hidden * hidden, tokens);
}

double encoder_flops(const ModelConfig& config, bool frozen, double patches, double frame_squares) {
  if (patches == 0) return 0;
  const VisionConfig& vision = *config.vision;
  const Index width = vision.hidden;
  const Index per_patch = width * (vision.patch_values() + vision.depth * (4 * width + 2 * vision.mlp_width) +
                                   vision.token_patches() * width + config.hidden);
  return (frozen ? 2 : 6) * (static_cast<double>(per_patch) * patches +
                             static_cast<double>(2 * vision.depth * width) * frame_squares);
}

}  // namespace sheaf
