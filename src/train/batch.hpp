#pragma once

#include <span>
#include <vector>

#include "checkpoint/run_state.hpp"
#include "model/pass.hpp"
#include "train/image_batch.hpp"

namespace sheaf {

/// A pass's input on the host, as the device will hold it.
struct PassData {
  /// A pass without any document.
  explicit PassData(const PassShape& shape);

  /// The arrays in `rows`, each with an entry for every row. Only a run with images has those from `places`
  /// on.
  enum Array : std::uint8_t { tokens, targets, by_token, places, positions };

  /// With multi-token prediction the first three come again from here on, as `PassAhead` has them.
  static Index first_ahead(const PassShape& shape) {
    return shape.image_patches > 0 ? positions + 3 : Index{places};
  }
  static Index arrays(const PassShape& shape) { return first_ahead(shape) + (shape.looks_ahead ? 3 : 0); }
  std::span<std::int32_t> array(Index index) { return std::span(rows).subspan(index * length, length); }

  std::vector<Piece> pieces;
  std::vector<std::int32_t> rows;
  Index length;  ///< of each array
  PassCounts counts;
};

/// One step: this data rank's passes, and the counts of all packs.
struct Batch {
  std::vector<PassData> passes;
  Index own_targets = 0;
  Index own_mtp_targets = 0;
  Index packs = 0;
  Index tokens = 0;
  Index skipped_tokens = 0;  ///< of records that failed; `tokens` lacks them
  double length_squares = 0;
  DataPosition next;  ///< where the batch after it starts
  ImageBatch images;
};

/// Data ranks take the packs in turn, and read no others. All get as many passes, empty ones if need be.
Batch make_batch(const Corpus& corpus, const Plan& plan, std::span<const Pack> packs);

}  // namespace sheaf
