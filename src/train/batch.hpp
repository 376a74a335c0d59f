#pragma once

#include <span>
#include <vector>

#include "backend/communicator.hpp"
#include "checkpoint/run_state.hpp"
#include "model/pass.hpp"
#include "pack/pass_input.hpp"

namespace sheaf {

/// A pass's input on the host, as the device will hold it.
struct PassData {
  /// A pass without any document.
  explicit PassData(const PassShape& shape);

  static constexpr Index arrays = 3;

  std::vector<Piece> pieces;
  std::vector<std::int32_t> rows;  ///< the tokens, then the targets, then the rows sorted by token
  PassCounts counts;
};

/// One step: this data rank's passes, and the counts of all packs.
struct Batch {
  std::vector<PassData> passes;
  Index own_targets = 0;
  Index packs = 0;
  Index tokens = 0;
  double length_squares = 0;
  DataPosition next;  ///< where the batch after it starts
};

/// Data ranks take the packs in turn, and read no others. All get as many passes, empty ones if need be.
Batch make_batch(const Corpus& corpus, const PackingKeys& keys, const PassShape& shape,
                 std::span<const Pack> packs, const Communicator& data_ranks);

}  // namespace sheaf
