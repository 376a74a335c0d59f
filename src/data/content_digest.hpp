#pragma once

#include <cstdint>

namespace sheaf {

/// Stands for a run of documents. That of two runs in a row follows from theirs, so it does not depend on how
/// the documents are spread over files and cache entries. Checkpoints store it, so it must stay as it is.
struct ContentDigest {
  std::uint64_t tokens = 0;  ///< with their labels
  std::uint64_t images = 0;  ///< 0 if there is none
  std::uint64_t weight = 1;  ///< of whatever comes next

  void add_document(std::uint64_t hash) { append({hash, 0, 0x9E3779B97F4A7C15ULL}); }

  void append(const ContentDigest& next) {
    tokens += weight * next.tokens;
    images += weight * next.images;
    weight *= next.weight;
  }
};

}  // namespace sheaf
