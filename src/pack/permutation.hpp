#pragma once

#include "core/random.hpp"

namespace sheaf {

/// A random order of 0 … size − 1 that needs no table: a Feistel network over the next power of four,
/// applied again until its result is in range.
class Permutation {
 public:
  Permutation(Index size, Random key);

  Index operator()(Index place) const;

 private:
  std::uint64_t size_;
  Random key_;
  unsigned half_bits_;
};

}  // namespace sheaf
