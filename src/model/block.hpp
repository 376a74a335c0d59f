#pragma once

#include <string>
#include <vector>

#include "model/operations.hpp"
#include "model/parameters.hpp"
#include "model/pass.hpp"

namespace sheaf {

/// How many rows chose each expert, on the device: [layers, experts], over this stage's ranks.
struct ExpertLoads {
  std::int32_t* step = nullptr;  ///< summed over the ranks by the update
  std::int32_t* previous = nullptr;
  Index count = 0;
};

/// What all layers of a model share.
struct ModelContext {
  const ModelConfig& config;
  DType type;
  PassShape shape;
  Backend& backend;
  const Mesh& mesh;
  Operations& operations;
  Parameters& parameters;
  const ExpertLoads& loads;

  const Device& device() const { return backend.device(); }
  /// This tensor rank's part of some heads or of a width.
  Share tensor_share(Index items) const { return mesh.share(items, Group::tensor); }
  /// The start of a layer's tensor names. The multi-token layer counts as the one after the last.
  std::string layer_prefix(Index layer) const {
    return layer < std::ssize(config.layers) ? "model.layers." + std::to_string(layer) + "."
                                             : "mtp.layers.0.";
  }
};

/// What a pass keeps of its layers.
enum class Keep : std::uint8_t {
  everything,    ///< for the backward pass
  layer_inputs,  ///< the backward pass computes the rest again
  nothing,       ///< there is no backward pass
};

/// A block's memory: what its backward pass needs from the forward pass, and what lasts for one call.
struct Arenas {
  Arena saved;
  Arena scratch;

  Workspace workspace(const Operation& operation) {
    return {saved.take<std::byte>(operation.saved_bytes()),
            scratch.take<std::byte>(operation.scratch_bytes())};
  }
};

/// Half a layer: out = x + f(norm(x)). It declares its parameters when it is made, and lays its buffers out
/// from `Arenas` in every call, in the same way. `x` and `out` hold this tensor rank's part of the rows.
class Block {
 public:
  virtual ~Block() = default;

  /// Takes what a call with `pass` would take.
  virtual void plan(Arenas& arenas, const Pass& pass) const = 0;
  /// The regions that a pass runs, by scope, phase and layer.
  virtual std::vector<Region> regions() const = 0;

  virtual void forward(const Pass& pass, Arenas arenas, const Matrix& x, const Matrix& out) const = 0;
  /// `grad` holds the output's gradient before, and the input's after.
  virtual void backward(const Pass& pass, Arenas arenas, const Matrix& x, const Matrix& grad) const = 0;
};

inline std::vector<Region> both_ways(Scope scope, Index layer) {
  return {{scope, Region::Phase::forward, layer}, {scope, Region::Phase::backward, layer}};
}

}  // namespace sheaf
