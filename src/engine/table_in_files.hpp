#pragma once

#include "checkpoint/slices.hpp"
#include "core/error.hpp"

namespace sheaf {

/// A frozen table that a run reads from its folder for as long as it lasts.
struct TableInFiles {
  TensorBlockReader read;
  std::map<std::shared_ptr<StoredFile>, Index> modified;  ///< when the run began

  /// After reading. Throws `InputError` if the values may not have been the first ones.
  void require_unchanged() const {
    for (const auto& [file, time] : modified) {
      if (file->modified() != time)
        reject_input("{} was written to while the run read its frozen n-gram table", file->path().string());
    }
  }
};

}  // namespace sheaf
