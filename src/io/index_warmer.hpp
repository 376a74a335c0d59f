#pragma once

#include <atomic>
#include <filesystem>

#include "core/scalar.hpp"

namespace sheaf {

/// Each random lookup in a mapped index waits for a page, which is slow on Lustre and NFS. Once the lookups
/// may have cost as much as reading the index in order, this reads it so, into the page cache. A start that
/// looks at a few entries of many indexes thus reads none of them.
class IndexWarmer {
 public:
  IndexWarmer(std::filesystem::path file, Index offset, Index bytes);

  /// Safe to call from several threads.
  void count_lookup() const {
    if (lookups_left_ > 0 && lookups_left_.fetch_sub(1) == 1) read_through();
  }

 private:
  void read_through() const;

  std::filesystem::path file_;
  Index offset_;
  Index bytes_;
  mutable std::atomic<Index> lookups_left_;
};

}  // namespace sheaf
