#pragma once

#include <filesystem>
#include <fstream>
#include <string>

#include "core/log.hpp"
#include "core/scalar.hpp"

namespace sheaf {

/// Gives an earlier run's file or folder a numbered name, such as `metrics.1.jsonl`.
void keep_earlier(const std::filesystem::path& path, const Log& log);

/// A file of JSON lines, each of which is flushed at once.
class LineFile {
 public:
  /// A run that continues after `step` keeps the lines up to it. At step 0 the file is an earlier run's,
  /// and is kept under a numbered name.
  LineFile(std::filesystem::path path, Index step, const Log& log);

  static bool has_line(const std::filesystem::path& path, Index step);

  void append(const std::string& line);

 private:
  std::filesystem::path path_;
  std::ofstream stream_;
};

}  // namespace sheaf
