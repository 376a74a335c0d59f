#include "io/index_warmer.hpp"

#include <algorithm>
#include <string>

#include "core/error.hpp"
#include "io/stored_file.hpp"

namespace sheaf {
namespace {

/// What a file server sends in the time of one fault, about a millisecond.
constexpr Index bytes_per_lookup = Index{1} << 20;
/// Opening a data set takes a few.
constexpr Index free_lookups = 16;

}  // namespace

IndexWarmer::IndexWarmer(std::filesystem::path file, Index offset, Index bytes)
    : file_(std::move(file)),
      offset_(offset),
      bytes_(bytes),
      lookups_left_(free_lookups + bytes / bytes_per_lookup) {}

// Not MADV_WILLNEED, for which Linux reads one read-ahead window and no more.
void IndexWarmer::read_through() const try {
  const File file = File::to_read(file_);
  std::string buffer;
  for (Index done = 0; done < bytes_; done += reading_bytes) {
    buffer.resize(std::min(reading_bytes, bytes_ - done));
    file.read(offset_ + done, buffer);
  }
} catch (const InputError&) {  // NOLINT(bugprone-empty-catch): a mapping outlives its file's name
}

}  // namespace sheaf
