#pragma once

#include <cstdint>

#include "core/scalar.hpp"

namespace sheaf {

/// The routed rows in expert order, on the device. A slot is one (row, expert) choice.
///
/// Expert `e` owns the slots from `first_slot[e]` to `first_slot[e + 1]`. The first `count[e]` of them
/// are its rows, in rising order; the rest pad it to a multiple of the alignment.
struct Dispatch {
  Index experts = 0;
  Index top_k = 0;
  Index alignment = 1;
  Index slots = 0;  ///< capacity; nothing is defined from `first_slot[experts]` on

  std::int32_t* first_slot = nullptr;   ///< [experts + 1]
  std::int32_t* count = nullptr;        ///< [experts]
  std::int32_t* row_of_slot = nullptr;  ///< [slots]; -1 for padding
  float* prob = nullptr;                ///< [slots] the routing weight; 0 for padding
  std::int32_t* slot_of = nullptr;      ///< [rows, top_k]; -1 for a choice without a slot

  /// Enough slots for any routing: no token is dropped (Gale et al., "MegaBlocks", arXiv:2211.15841).
  static constexpr Index capacity(Index rows, Index top_k, Index experts, Index alignment) {
    return round_up(rows * top_k + experts * (alignment - 1), alignment);
  }
};

}  // namespace sheaf
