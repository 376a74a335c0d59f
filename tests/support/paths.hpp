#pragma once

#include <filesystem>
#include <string_view>

namespace sheaf::test {

/// The repository's root. SHEAF_SOURCE_DIR overrides it, for a test program copied to another machine.
std::filesystem::path source_dir();

/// The `sheaf` program of this build. SHEAF_PROGRAM overrides it.
std::filesystem::path program();

/// A new, empty folder that is deleted with its contents at the end of the scope.
class TempDir {
 public:
  TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }

  /// Writes a file, and any folders above it. Returns its path.
  std::filesystem::path write(const std::filesystem::path& name, std::string_view bytes) const;

 private:
  std::filesystem::path path_;
};

}  // namespace sheaf::test
