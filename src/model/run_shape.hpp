#pragma once

#include <optional>

#include "model/microbatch.hpp"
#include "model/tuning.hpp"

namespace sheaf {

inline constexpr Index blocks_per_layer = std::tuple_size_v<LayerSpec>;

/// Which activations the encoder's forward pass keeps.
enum class Keep : std::uint8_t {
  everything,    ///< for the backward pass
  layer_inputs,  ///< the backward pass recomputes the rest
  nothing,       ///< there is no backward pass
};

/// The upper bounds of the vision encoder's work on one rank.
struct EncoderShape {
  Index chunk_patches = 0;  ///< in one call
  Index frame_patches = 0;
  Index step_tokens = 0;  ///< that the rank may have to encode in a step
  Keep keep = Keep::everything;
};

/// The sizes and types that are fixed for a run before any memory is taken.
struct RunShape {
  DType type = DType::f32;  ///< of weights and activations
  bool fp8 = false;         ///< whether GEMMs may round their operands to fp8
  bool trains = true;
  Tuning tuning;
  /// The blocks that the backward pass runs again (Chen et al., arXiv:1604.06174), counted over all layers.
  std::set<Index> recomputed;
  bool shards_weights = false;  ///< see `Sharding`
  MicrobatchShape microbatch;
  Index microbatches = 1;  ///< of each data rank in a step
  std::optional<EncoderShape> encoder;

  const char* precision() const { return fp8 ? "fp8" : name_of(type); }
};

}  // namespace sheaf
