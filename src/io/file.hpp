#pragma once

#include <cstring>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "core/scalar.hpp"

namespace sheaf {

/// An open file. Failures name it and their cause: an `InputError` for reading, an `Error` for writing.
class File {
 public:
  static File to_read(const std::filesystem::path& path);
  /// Creates the file if it is missing, and keeps what it holds.
  static File to_write(const std::filesystem::path& path);
  /// A new file beside `path` that has no name, and so goes when it is closed.
  static File scratch(const std::filesystem::path& path);

  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  Index size() const;
  /// The time of the last write, in nanoseconds.
  Index modified() const;

  /// Fills `buffer` unless the file ends first, and returns the number of bytes read.
  Index read(Index offset, std::span<char> buffer) const;
  void write(Index offset, std::string_view bytes) const;
  /// Ends the file at `size` and makes it durable.
  void commit(Index size) const;

  /// False if another holds the lock and `wait` is not set. True on a file system without locks.
  bool lock(bool wait) const;
  /// False once the file has been renamed or removed.
  bool is_at_its_path() const;

 private:
  File(std::filesystem::path path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}

  std::filesystem::path path_;
  int descriptor_;
};

/// A whole file in memory, read on demand. It holds no descriptor.
class Mapping {
 public:
  explicit Mapping(const std::filesystem::path& path);

  const char* data() const { return data_.get(); }
  Index size() const { return size_; }

  /// Lets go of the pages read so far. One byte can bring in megabytes, which adds up over many files.
  void release() const;

 private:
  std::shared_ptr<char> data_;
  Index size_ = 0;
};

std::string read_file(const std::filesystem::path& path);

/// Reads element `index` of an array that need not be aligned.
template <class T>
T load(const char* array, Index index = 0) {
  T value;
  std::memcpy(&value, array + index * static_cast<Index>(sizeof(T)), sizeof(T));
  return value;
}

template <class T>
std::string_view bytes_of(const T* values, std::size_t count = 1) {
  return {reinterpret_cast<const char*>(values), count * sizeof(T)};
}

}  // namespace sheaf
