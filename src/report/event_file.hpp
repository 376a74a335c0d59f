#pragma once

#include <filesystem>
#include <fstream>
#include <span>
#include <string>

#include "core/scalar.hpp"

namespace sheaf {

struct Scalar {
  std::string tag;
  double value = 0;
};

/// One invocation's scalars for TensorBoard.
///
/// Each invocation adds a file to the folder, because a TensorBoard that is running would not notice that a
/// file had been cut and had grown again.
class EventFile {
 public:
  /// Cuts the scalars after `step` off the folder's earlier files, and tells a running TensorBoard to drop
  /// them.
  EventFile(const std::filesystem::path& folder, Index step);

  /// Flushes at once.
  void append(Index step, std::span<const Scalar> scalars);

 private:
  void write(Index step, const std::string& content);

  std::filesystem::path path_;
  std::ofstream stream_;
};

}  // namespace sheaf
