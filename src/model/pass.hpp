#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <initializer_list>

#include "core/matrix.hpp"
#include "core/pieces.hpp"
#include "kernels/step_state.hpp"

namespace sheaf {

/// The upper bounds of a pass, fixed by the deck.
struct PassShape {
  Index packs = 0;
  Index pack_rows = 0;
  Index pack_slots = 0;

  Index rows() const { return packs * pack_rows; }
  Index slots() const { return packs * pack_slots; }
};

enum class Scope : std::uint8_t { step, attn, moe_router, moe_preprocess, mlp };

/// A stretch of device work that can be a graph. Equal regions enqueue the same work on the same buffers.
struct Region {
  /// A step's first pass overwrites the gradients, which saves zeroing and reading them.
  enum class Phase : std::uint8_t { forward, first_backward, later_backward, update };

  Scope scope = Scope::step;
  Phase phase = Phase::forward;
  Index layer = 0;

  auto operator<=>(const Region&) const = default;
};

/// Runs a region's work, records it, or replays its graph.
class RegionRunner {
 public:
  virtual ~RegionRunner() = default;
  virtual void run(const Region& region, const std::function<void()>& enqueue) = 0;
};

/// The parts of a step that `sheaf bench` times.
enum class Part : std::uint8_t {
  products,
  attention,
  delta,
  experts,
  head,
  norms,
  gates,
  routing,
  embedding,
  optimizer
};
inline constexpr std::size_t part_count = 10;

/// Hears of each part just after it has been enqueued.
class PartListener {
 public:
  virtual ~PartListener() = default;
  /// `bytes` is the least that the part must move.
  virtual void enqueued(Part part, Index bytes) = 0;
};

/// One or more packs on their way through the layers. All pointers are to device memory.
struct Pass {
  PieceTable table;
  const std::int32_t* tokens = nullptr;
  const std::int32_t* targets = nullptr;
  const std::int32_t* by_token = nullptr;  ///< see `embed_backward`
  const StepScalars* scalars = nullptr;
  bool accumulate = false;  ///< false in the first pass of a step

  float* token_losses = nullptr;
  float* router_losses = nullptr;
  Matrix angles;  ///< for RoPE

  RegionRunner* regions = nullptr;   ///< optional
  PartListener* listener = nullptr;  ///< optional

  void forward_region(Scope scope, Index layer, const std::function<void()>& enqueue) const {
    regions != nullptr ? regions->run({scope, Region::Phase::forward, layer}, enqueue) : enqueue();
  }

  void backward_region(Scope scope, Index layer, const std::function<void()>& enqueue) const {
    const auto phase = accumulate ? Region::Phase::later_backward : Region::Phase::first_backward;
    regions != nullptr ? regions->run({scope, phase, layer}, enqueue) : enqueue();
  }

  /// `moved` lists each matrix once for a read and once for a write.
  void enqueued(Part part, std::initializer_list<Matrix> moved) const {
    if (listener == nullptr) return;
    Index bytes = 0;
    for (const Matrix& matrix : moved) bytes += matrix.rows * matrix.cols * size_of(matrix.type);
    listener->enqueued(part, bytes);
  }
};

}  // namespace sheaf
