#pragma once

#include "model/norm.hpp"
#include "parallel/row_exchange.hpp"

namespace sheaf {

/// The queries and the block keys of a `KeyIndex`. They only choose keys, so nothing here has a gradient.
/// Every tensor rank computes all of them, in fp32.
class Indexer {
 public:
  struct Buffers {
    Matrix projected;  ///< [queries | key]
    Matrix queries;
    Matrix pooled;
    Matrix pooled_angles;
    Matrix keys;
    // With several context ranks.
    std::optional<KvAllGather> gather;
    Matrix whole;  ///< [key | angles]
  };

  Indexer(const KeyIndex& index, const ModelContext& context, const std::string& prefix);

  Buffers lay_out(const Microbatch& mb, Arena& scratch) const;
  void forward(const Microbatch& mb, const Buffers& b, const Matrix& x) const;

 private:
  const KeyIndex& index_;
  const ModelContext& context_;
  Parameter& weight_;
  Norm queries_;
  Norm keys_;
};

}  // namespace sheaf
