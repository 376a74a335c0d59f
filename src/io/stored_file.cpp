#include "io/stored_file.hpp"

#include <atomic>

#include "core/error.hpp"

namespace sheaf {
namespace {

/// Half of the usual limit on descriptors. Further files are opened for each read.
constexpr int most_kept = 512;
std::atomic<int> kept_files = 0;

}  // namespace

StoredFile::~StoredFile() {
  if (kept_) --kept_files;
}

std::shared_ptr<const File> StoredFile::open() const {
  const std::lock_guard lock(mutex_);
  if (kept_) return kept_;
  auto file = std::make_shared<const File>(File::to_read(path_));
  if (kept_files < most_kept) {
    ++kept_files;
    kept_ = file;
  }
  return file;
}

void StoredFile::read(Index offset, std::span<char> bytes) const {
  if (bytes.empty()) return;
  if (open()->read(offset, bytes) < std::ssize(bytes))
    reject_input("{}: the file was cut short while it was read", path_.string());
  if (listener) listener(offset, {bytes.data(), bytes.size()});
}

std::string StoredFile::read(Index offset, Index count) const {
  std::string bytes(count, '\0');
  read(offset, bytes);
  return bytes;
}

}  // namespace sheaf
