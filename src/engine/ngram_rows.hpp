#pragma once

#include "batch/batch.hpp"
#include "engine/rank_state.hpp"

namespace sheaf {

/// A step's rows of the n-gram tables that stay in `model.from`'s files, in staging memory. They are read as
/// the step is staged, which on a GPU is while the one before runs. A node's ranks share the files' pages.
class StagedNgrams {
 public:
  explicit StagedNgrams(const RankState& rank);

  void fill(const Batch& batch) const;
  /// Copies microbatch `index`'s rows to the device, if its stage reads them.
  void enqueue(const Microbatch& mb, Index index) const;

 private:
  Matrix rows_of(Index microbatch) const;
  void read_head(const HostMicrobatch& mb, const NgramSpec& table, Index head, const TensorBlockReader& read,
                 const Matrix& rows) const;

  const RankState& rank_;
  Device::Block block_;
};

}  // namespace sheaf
