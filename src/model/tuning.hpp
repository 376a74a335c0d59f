#pragma once

#include <set>
#include <string>

#include "model/spec.hpp"

namespace sheaf {

// An adapter's two matrices are named as in peft: the layer's name, and one of these.
inline constexpr std::string_view lora_a_suffix = ".lora_A.weight";
inline constexpr std::string_view lora_b_suffix = ".lora_B.weight";

inline bool is_adapter(std::string_view tensor) {
  return tensor.ends_with(lora_a_suffix) || tensor.ends_with(lora_b_suffix);
}

/// The name of the layer that a weight, or an adapter's matrix, belongs to. For the routed experts it is that
/// of their tensor.
inline std::string module_of(const std::string& tensor) {
  if (is_adapter(tensor)) return tensor.substr(0, tensor.size() - lora_a_suffix.size());
  return tensor.ends_with(".weight") ? tensor.substr(0, tensor.rfind('.')) : tensor;
}

/// Which of the whole model's tensors a run changes; by default all. Every rank has the same.
struct Tuning {
  std::set<std::string> frozen;
  std::set<std::string> adapted;  ///< the linear layers that have an adapter
  Index rank = 0;
  float scale = 0;  ///< of an adapter's result

  bool trains_encoder = true;  ///< any part of it, or an adapter on it
  Index lowest_layer = -1;     ///< nothing before it trains; -1 is the embedding and the encoder
  /// What `Flops::parts` gains or loses for each token, and in the encoder for each patch.
  std::array<double, part_count> extra_flops{};

  bool trains(const std::string& tensor) const {
    return !frozen.contains(tensor) && (trains_encoder || !tensor.starts_with(encoder_prefix));
  }

  /// As `ModelSpec::flops`, with the adapters and without the gradients that are not formed.
  Flops flops(const ModelSpec& model, double tokens, double length_squares) const;
  /// Likewise for `VisionSpec::flops`.
  double encoder_flops(const ModelSpec& model, double patches, double frame_squares) const;
};

}  // namespace sheaf
