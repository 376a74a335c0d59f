#pragma once

#include <functional>
#include <mutex>

#include "io/file.hpp"

namespace sheaf {

/// A disk or a file server reaches its speed only with several reads in flight, however few the cores.
inline constexpr int reading_threads = 8;
/// Of one such read.
inline constexpr Index reading_bytes = Index{4} << 20;

/// One of what may be thousands of large files, which any thread may read. It is opened by the first read. It
/// is not mapped, since page faults are slow on Lustre and NFS.
class StoredFile {
 public:
  explicit StoredFile(std::filesystem::path path) : path_(std::move(path)) {}
  StoredFile(const StoredFile&) = delete;
  StoredFile& operator=(const StoredFile&) = delete;
  ~StoredFile();

  const std::filesystem::path& path() const { return path_; }
  Index size() const { return open()->size(); }
  Index modified() const { return open()->modified(); }

  // Both throw `InputError` if the file ends first.
  void read(Index offset, std::span<char> bytes) const;
  std::string read(Index offset, Index count) const;

  /// If set, it sees what each read gave, on that read's thread.
  std::function<void(Index offset, std::string_view bytes)> listener;

 private:
  std::shared_ptr<const File> open() const;

  std::filesystem::path path_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<const File> kept_;
};

}  // namespace sheaf
