#pragma once

#include <deque>

#include "backend/communicator.hpp"
#include "checkpoint/weight_folder.hpp"
#include "io/file_digest.hpp"

namespace sheaf {

/// The digest of all bytes of a folder's weights. What any rank reads through `tensors` is not read again
/// for it.
class BaseDigest {
 public:
  /// The folder may be empty, or have no weights. `cache` is as for `digest_of_file`.
  BaseDigest(const std::filesystem::path& folder, const std::filesystem::path& cache);

  /// They must not be read once this has gone.
  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  /// All ranks call it, and share what is left to read. Empty without weights.
  std::string finish(World& world);

 private:
  void share_news(World& world);

  std::map<std::string, StoredTensor> tensors_;
  std::deque<FileDigest> files_;  ///< in the order of their paths
};

}  // namespace sheaf
