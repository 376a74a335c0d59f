#pragma once

#include <algorithm>
#include <bit>
#include <compare>
#include <cstdint>
#include <functional>

#include "kernels/patches.hpp"
#include "kernels/step_state.hpp"
#include "kernels/zigzag.hpp"
#include "model/block_spec.hpp"

namespace sheaf {

/// The upper bounds of a microbatch, which a deck calls a pass.
struct MicrobatchShape {
  Index packs = 0;
  Index pack_rows = 0;
  Index pack_slots = 0;
  Index alignment = 1;    ///< of each document's first row
  bool is_static = true;  ///< whether unused rows at the end run too, as graphs need
  Index context = 1;
  Index tensor = 1;
  Index image_patches = 0;  ///< of the largest image; 0 in a run without the encoder
  bool has_mtp = false;
  Index ngram_heads = 0;        ///< of all the model's tables
  bool fetches_ngrams = false;  ///< they stay in their files, and a microbatch brings its rows of them

  // Over all context ranks.
  Index rows() const { return round_up(packs * pack_rows, tensor); }
  Index slots() const { return packs * pack_slots; }
  Index rows_to_run(Index rows_in_use) const {
    // Whole chunks, so that the backend meets few different sizes.
    const Index used = round_up(std::max<Index>(rows_in_use, 1), alignment);
    return is_static ? rows() : std::min(rows(), round_up(used, chunk_rows * tensor));
  }

  /// A context rank's part of `whole_rows`. Between blocks its tensor ranks split these again, evenly.
  Index own_rows(Index whole_rows) const { return round_up(ceil_div(whole_rows, context), tensor); }
  Index own_rows() const { return own_rows(rows()); }
  /// How many of a context rank's `rows` the head takes, if `targets` of them have a target. The few sizes
  /// are whole tiles of a large GEMM. To gather the rows must save a sixteenth of the work.
  Index head_rows(Index targets, Index rows) const {
    const auto share = static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(own_rows() / 32)));
    const Index picked = round_up(std::max<Index>(targets, 1), std::clamp<Index>(share, 16, 256));
    return 16 * picked <= 15 * rows ? picked : rows;
  }
  /// A context rank has two pieces of each document.
  Index pieces_per_document() const { return context > 1 ? 2 : 1; }
};

/// A stretch of device work that can be a graph. Equal regions enqueue the same work on the same buffers.
struct Region {
  enum class Phase : std::uint8_t { forward, backward, update };

  Scope scope = Scope::step;
  Phase phase = Phase::forward;
  Index layer = 0;
  // What else the work depends on, as in `Microbatch`.
  Index buffer_set = 0;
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

/// Those of this rank's rows that have a target. Their number changes from step to step, so no region may
/// depend on it.
struct TargetRows {
  const std::int32_t* rows = nullptr;  ///< in rising order, and then -1
  Index count = 0;
};

/// For multi-token prediction: a microbatch's arrays, with each document shifted left by one token.
struct ShiftedTokens {
  // For the rows of all context ranks.
  const std::int32_t* tokens = nullptr;
  const std::int32_t* targets = nullptr;
  const std::int32_t* by_token = nullptr;
  // For this rank's rows.
  float* losses = nullptr;
  TargetRows target_rows;
};

/// One or more packs on their way through the layers. All pointers are to device memory.
struct Microbatch {
  Zigzag rows;
  // For the rows of all context ranks; see `EmbeddingArgs`.
  const std::int32_t* tokens = nullptr;
  const std::int32_t* by_token = nullptr;
  const std::int32_t* ngrams =
      nullptr;          ///< two such arrays for each n-gram head, with its rows as the tokens
  Matrix ngram_values;  ///< with `fetches_ngrams`: what every head reads
  const StepScalars* scalars = nullptr;
  MicrobatchImages images;  ///< all absent in a run without the encoder
  ShiftedTokens shifted;

  // For this rank's rows.
  std::int32_t* targets = nullptr;
  TargetRows target_rows;
  float* token_losses = nullptr;
  float* router_losses = nullptr;
  Matrix angles;  ///< for RoPE

  Index stage = 0;
  Index buffer_set = 0;     ///< among all of the rank's; a stage has one for each microbatch in flight
  bool accumulate = false;  ///< a step's first microbatch overwrites the gradients, which saves zeroing them
  bool reduce = false;      ///< its last one sums them over the ranks
  ExpertRounds expert_rounds;
  Overflow* overflow = nullptr;
  RegionRunner* regions = nullptr;  ///< optional

  const PieceTable& table() const { return rows.own; }

  void forward_region(Scope scope, Index layer, const std::function<void()>& enqueue) const {
    run({scope, Region::Phase::forward, layer, buffer_set}, enqueue);
  }

  void backward_region(Scope scope, Index layer, const std::function<void()>& enqueue) const {
    run({scope, Region::Phase::backward, layer, buffer_set, accumulate, reduce && scope == Scope::step},
        enqueue);
  }

  void run(const Region& region, const std::function<void()>& enqueue) const {
    regions != nullptr ? regions->run(region, enqueue) : enqueue();
  }
};

}  // namespace sheaf
