#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <functional>
#include <initializer_list>

#include "backend/profiler_range.hpp"
#include "core/matrix.hpp"
#include "kernels/patches.hpp"
#include "kernels/step_state.hpp"
#include "kernels/zigzag.hpp"

namespace sheaf {

/// The upper bounds of a pass, fixed by the deck.
struct PassShape {
  Index packs = 0;
  Index pack_rows = 0;
  Index pack_slots = 0;
  Index context = 1;
  Index tensor = 1;
  Index image_patches = 0;   ///< of the largest image; 0 in a run without the encoder
  bool looks_ahead = false;  ///< for multi-token prediction

  // Over all context ranks.
  Index rows() const { return round_up(packs * pack_rows, tensor); }
  Index slots() const { return packs * pack_slots; }

  /// A context rank's part of `whole_rows`. Between blocks its tensor ranks split these again, evenly.
  Index own_rows(Index whole_rows) const { return round_up(ceil_div(whole_rows, context), tensor); }
  Index own_rows() const { return own_rows(rows()); }
  /// A context rank has two pieces of each document.
  Index pieces_per_document() const { return context > 1 ? 2 : 1; }
};

enum class Scope : std::uint8_t { step, attn, moe_router, moe_preprocess, mlp };

/// A stretch of device work that can be a graph. Equal regions enqueue the same work on the same buffers.
struct Region {
  enum class Phase : std::uint8_t { forward, backward, update };

  Scope scope = Scope::step;
  Phase phase = Phase::forward;
  Index layer = 0;
  // What else the work depends on, as in `Pass`.
  Index frame = 0;
  bool accumulate = false;
  bool reduce = false;

  auto operator<=>(const Region&) const = default;
};

/// Runs a region's work, records it, or replays its graph.
class RegionRunner {
 public:
  virtual ~RegionRunner() = default;
  virtual void run(const Region& region, const std::function<void()>& enqueue) = 0;
};

/// The parts of a step that `sheaf bench` times, and that profilers see as ranges.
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
  vision,
  exchange,
  optimizer
};
inline constexpr std::size_t part_count = 12;

inline const char* label_of(Part part) {
  static constexpr std::array<const char*, part_count> labels{
      "Sheaf::Part::products",  "Sheaf::Part::attention", "Sheaf::Part::delta",    "Sheaf::Part::experts",
      "Sheaf::Part::head",      "Sheaf::Part::norms",     "Sheaf::Part::gates",    "Sheaf::Part::routing",
      "Sheaf::Part::embedding", "Sheaf::Part::vision",    "Sheaf::Part::exchange", "Sheaf::Part::optimizer"};
  return labels.at(static_cast<std::size_t>(part));
}

/// Hears of each part just after it has been enqueued.
class PartListener {
 public:
  virtual ~PartListener() = default;
  /// `bytes` is the least that the part must move.
  virtual void enqueued(Part part, Index bytes) = 0;
  virtual void step_enqueued() = 0;
};

/// For multi-token prediction: a pass's arrays with each document moved up by a row.
struct PassAhead {
  // For the rows of all context ranks.
  const std::int32_t* tokens = nullptr;
  const std::int32_t* targets = nullptr;
  const std::int32_t* by_token = nullptr;
  float* losses = nullptr;  ///< for this rank's rows
};

/// One or more packs on their way through the layers. All pointers are to device memory.
struct Pass {
  Zigzag rows;
  // For the rows of all context ranks; see `EmbeddingArgs`.
  const std::int32_t* tokens = nullptr;
  const std::int32_t* by_token = nullptr;
  const StepScalars* scalars = nullptr;
  PassImages images;  ///< all absent in a run without the encoder
  PassAhead ahead;

  // For this rank's rows.
  std::int32_t* targets = nullptr;
  float* token_losses = nullptr;
  float* router_losses = nullptr;
  Matrix angles;  ///< for RoPE

  Index frame = 0;             ///< which buffers it has, since a pipeline stage has several passes in flight
  bool accumulate = false;     ///< a step's first pass overwrites the gradients, which saves zeroing them
  bool reduce = false;         ///< a step's last pass sums the gradients over the ranks
  double* overflow = nullptr;  ///< see `ExpertExchange`

  RegionRunner* regions = nullptr;   ///< optional
  PartListener* listener = nullptr;  ///< optional

  const PieceTable& table() const { return rows.own; }

  void forward_region(Scope scope, Index layer, const std::function<void()>& enqueue) const {
    run({scope, Region::Phase::forward, layer, frame}, enqueue);
  }

  void backward_region(Scope scope, Index layer, const std::function<void()>& enqueue) const {
    run({scope, Region::Phase::backward, layer, frame, accumulate, reduce && scope == Scope::step}, enqueue);
  }

  void run(const Region& region, const std::function<void()>& enqueue) const {
    regions != nullptr ? regions->run(region, enqueue) : enqueue();
  }

  /// `moved` lists each matrix once for a read and once for a write.
  template <class Enqueue>
  void run_part(Part part, std::initializer_list<Matrix> moved, const Enqueue& enqueue) const {
    const ProfilerRange range(label_of(part));
    enqueue();
    if (listener == nullptr) return;
    Index bytes = 0;
    for (const Matrix& matrix : moved) bytes += matrix.rows * matrix.cols * size_of(matrix.type);
    listener->enqueued(part, bytes);
  }
};

}  // namespace sheaf
