#pragma once

#include <memory>

#include "backend/backend.hpp"
#include "backend/communicator.hpp"

namespace sheaf {

/// The size of the fewest even chunks of up to `most` rows, rounded up to a multiple of `unit`.
inline Index even_chunk_rows(Index rows, Index most, Index unit) {
  return rows > 0 ? round_up(ceil_div(rows, ceil_div(rows, most)), unit) : unit;
}

/// An LM head made of the backend's GEMMs and one cross-entropy kernel. The backend must outlive it.
///
/// With `ranks`, each of them passes its `split_evenly` the vocabulary's rows as the weight. All get the
/// whole losses, and their gradients of `x` add up to the whole.
std::unique_ptr<Head> make_chunked_head(Backend& backend, const HeadShape& shape,
                                        Communicator* ranks = nullptr);

}  // namespace sheaf
