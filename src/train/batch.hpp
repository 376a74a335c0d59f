#pragma once

#include <span>
#include <vector>

#include "model/pass.hpp"
#include "pack/pass_input.hpp"

namespace sheaf {

/// A pass's input on the host, as the device will hold it.
struct PassData {
  /// A pass without any document.
  explicit PassData(const PassShape& shape);

  std::vector<Piece> pieces;
  std::vector<std::int32_t> rows;  ///< the tokens, then the targets, then the rows sorted by token
  PassCounts counts;
};

/// The packs of one step.
struct Batch {
  std::vector<PassData> passes;
  Index packs = 0;
  Index tokens = 0;
  Index targets = 0;
  double length_squares = 0;
};

Batch make_batch(const Corpus& corpus, const PackingKeys& keys, const PassShape& shape,
                 std::span<const Pack> packs);

}  // namespace sheaf
