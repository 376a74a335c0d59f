#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <utility>
#include <vector>

#include "io/source.hpp"
#include "io/stored_file.hpp"

namespace sheaf {

/// Of all of a file's bytes. That of a large file is kept in the folder `cache`, if that is given and can be
/// written, so only a change has it read again.
std::uint64_t digest_of_file(const std::filesystem::path& path, const std::filesystem::path& cache);

/// The same in parts, which may come in any order: from reads that are made anyway, or from other processes.
class FileDigest {
 public:
  struct Part {
    Index index;
    std::uint64_t digest;
  };

  FileDigest(const std::filesystem::path& path, const std::filesystem::path& cache);

  /// Whether the cache has it.
  bool is_known() const { return known_.has_value(); }
  /// Takes bytes that were read from the file, on any thread.
  void hear(Index offset, std::string_view bytes);
  /// Reads the missing parts, or those of them that are `share` among so many `shares`.
  void read_missing(Index share = 0, Index shares = 1);
  /// The parts that were heard or read since the last call.
  std::vector<Part> take_news() { return std::exchange(news_, {}); }
  void add(const Part& part) { parts_.at(part.index) = part.digest; }
  /// Reads what is still missing.
  std::uint64_t finish();

 private:
  Index bytes_in(Index part) const;
  bool is_missing(Index part);
  void note(Index part, std::string_view bytes);

  StoredFile file_;
  Source::State state_;
  std::filesystem::path note_;  ///< empty unless the digest may be kept
  std::optional<std::uint64_t> known_;
  std::mutex mutex_;
  std::vector<std::optional<std::uint64_t>> parts_;
  std::vector<Part> news_;
};

/// Of a file's size and of two or more pages, spread evenly from its start to its end.
std::uint64_t sampled_digest_of_file(const std::filesystem::path& path, int pages);

/// `checksum_of` all its bytes.
std::uint64_t checksum_of_file(const StoredFile& file);

}  // namespace sheaf
