#pragma once

#include <string>
#include <utility>

#include "model/expert_loads.hpp"
#include "model/operations.hpp"
#include "model/parameters.hpp"
#include "model/run_shape.hpp"
#include "parallel/expert_capacity.hpp"

namespace sheaf {

/// What all layers of a model share. It outlives them.
struct ModelContext {
  const ModelSpec& spec;
  const Tuning& tuning;
  DType type;
  MicrobatchShape shape;
  Backend& backend;
  const Mesh& mesh;
  Operations& operations;
  Parameters& parameters;
  ExpertLoads& loads;

  const Device& device() const { return backend.device(); }
  /// This tensor rank's part of some heads or of a width.
  IndexRange tensor_range(Index items) const { return mesh.own_range(items, Group::tensor); }
  bool is_frozen(const Parameter& weight) const { return !tuning.trains(weight.tensors.front().name); }
  /// For a frozen weight whose operation runs in fp8.
  void hold_in_fp8(Parameter& weight) const {
    weight.fp8_bytes = backend.fp8_bytes(weight.rows, weight.cols);
  }
  /// Causal attention over the run's rows, for this tensor rank's part of the heads.
  AttentionShape attention_shape(Index query_heads, Index kv_heads, Index head_size, float scale,
                                 Index window = 0) const {
    return {.type = type,
            .query_heads = query_heads / shape.tensor,
            .kv_heads = kv_heads / shape.tensor,
            .head_size = head_size,
            .causal = true,
            .query_rows = shape.own_rows(),
            .key_rows = shape.rows(),
            .query_slots = shape.slots() * shape.pieces_per_document(),
            .key_slots = shape.slots(),
            .longest = shape.pack_rows,
            .scale = scale,
            // A window that no document can exceed hides nothing, and a backend may have no windows.
            .window = window < shape.pack_rows ? window : 0};
  }
  /// The start of a layer's tensor names.
  std::string layer_prefix(Index layer) const {
    return layer < std::ssize(spec.layers) ? "model.layers." + std::to_string(layer) + "." : "mtp.layers.0.";
  }
};

/// A block's memory: what its backward pass needs from the forward pass, and what lasts for one call.
struct Arenas {
  Arena saved;
  Arena scratch;
  /// Present for blocks that keep their activations through one pass, in the order in which they are planned.
  std::shared_ptr<SharedSlots> expert_slots;
  Index routed_layers = 0;  ///< that have joined it

  void open_expert_slots() {
    expert_slots = std::make_shared<SharedSlots>();
    routed_layers = 0;
  }
  void close_expert_slots() { std::exchange(expert_slots, nullptr)->bind(saved); }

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

  /// Takes the buffers that the other calls would take.
  virtual void plan(const Microbatch& mb, Arenas& arenas, const Matrix& x) const = 0;
  /// Without `out`, it only saves what `backward` needs.
  virtual void forward(const Microbatch& mb, Arenas arenas, const Matrix& x, const Matrix& out) const = 0;
  /// `grad` holds the output's gradient before, and the input's after.
  virtual void backward(const Microbatch& mb, Arenas arenas, const Matrix& x, const Matrix& grad) const = 0;
};

using Layer = std::array<std::unique_ptr<Block>, std::tuple_size_v<LayerSpec>>;

inline Layer build_layer(const ModelContext& context, Index index) {
  const auto build = [&](const auto& spec) { return spec.build(context, index); };
  const auto& [mixer, feed_forward] = context.spec.layer(index);
  return {std::visit(build, mixer), std::visit(build, feed_forward)};
}

}  // namespace sheaf
