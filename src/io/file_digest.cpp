#include "io/file_digest.hpp"

#include <xxhash.h>

#include <algorithm>
#include <chrono>

#include "core/error.hpp"
#include "core/proportion.hpp"
#include "io/durable.hpp"
#include "io/ordered_workers.hpp"

namespace sheaf {
namespace {

namespace fs = std::filesystem;

constexpr Index part_bytes = Index{1} << 20;
constexpr Index page_bytes = 4096;
constexpr Index small_bytes = 16 * page_bytes;

std::uint64_t digest_of_part(const File& file, Index offset, Index bytes, std::uint64_t seed) {
  std::string part(bytes, '\0');
  part.resize(file.read(offset, part));
  return checksum_of(part, seed);
}

/// A digest as the cache keeps it.
struct Note {
  std::uint64_t digest = 0;
  std::uint64_t seal = 0;

  std::uint64_t seal_for(const Source::State& state) const { return checksum_of(bytes_of(&state), digest); }
};

/// File times move in ticks of up to two seconds, and a second change in the same tick would not show.
bool is_settled(const Source::State& state) {
  return std::chrono::system_clock::now().time_since_epoch() - std::chrono::nanoseconds(state.changed) >
         std::chrono::seconds(2);
}

}  // namespace

std::uint64_t digest_of_file(const fs::path& path, const fs::path& cache) {
  return FileDigest(path, cache).finish();
}

FileDigest::FileDigest(const fs::path& path, const fs::path& cache)
    : file_(path), state_(state_of(path)), parts_(std::max<Index>(1, ceil_div(state_.size, part_bytes))) {
  if (state_.size <= small_bytes || cache.empty()) return;
  const fs::path kept = cache / fmt::format("{:016x}.digest", checksum_of(fs::canonical(path).native()));
  if (std::error_code ignored; fs::file_size(kept, ignored) == sizeof(Note)) {
    const auto note = load<Note>(read_file(kept).data());
    if (note.seal == note.seal_for(state_)) known_ = note.digest;
  }
  if (is_settled(state_)) note_ = kept;
}

Index FileDigest::bytes_in(Index part) const { return std::min(part_bytes, state_.size - part * part_bytes); }

bool FileDigest::is_missing(Index part) {
  const std::lock_guard lock(mutex_);
  return part < std::ssize(parts_) && !parts_[part];
}

void FileDigest::note(Index part, std::string_view bytes) {
  const std::uint64_t digest = checksum_of(bytes);
  const std::lock_guard lock(mutex_);
  parts_[part] = digest;
  news_.push_back({part, digest});
}

void FileDigest::hear(Index offset, std::string_view bytes) {
  if (known_ || std::ssize(bytes) < part_bytes / 2) return;
  const Index end = offset + std::ssize(bytes);
  for (Index part = offset / part_bytes; part * part_bytes < end; ++part) {
    const Index start = part * part_bytes;
    if (!is_missing(part)) continue;
    if (start >= offset && start + bytes_in(part) <= end) {
      note(part, bytes.substr(start - offset, bytes_in(part)));
    } else {
      note(part, file_.read(start, bytes_in(part)));  // while the system's cache still has it
    }
  }
}

void FileDigest::read_missing(Index share, Index shares) {
  std::vector<Index> missing;
  for (Index part = share; part < std::ssize(parts_); part += shares) {
    if (is_missing(part)) missing.push_back(part);
  }
  if (missing.empty()) return;
  auto next = missing.begin();
  const Index threads = std::min<Index>(std::max(reading_threads, usable_cores()), std::ssize(missing));
  run_in_order(static_cast<int>(threads), [&](int /*thread*/) -> Job {
    if (next == missing.end()) return {};
    return [this, part = *next++](int /*thread*/) -> Delivery {
      note(part, file_.read(part * part_bytes, bytes_in(part)));
      return [] {};
    };
  });
}

std::uint64_t FileDigest::finish() {
  if (known_) return *known_;
  read_missing();
  if (state_.size <= small_bytes) return parts_.front().value();
  Note note;
  for (const auto& part : parts_) note.digest = checksum_of(bytes_of(&part.value()), note.digest);
  if (note_.empty()) return note.digest;
  note.seal = note.seal_for(state_);
  std::error_code ignored;
  fs::create_directories(note_.parent_path(), ignored);
  try {
    File::to_write(note_).write(0, bytes_of(&note));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next start reads the file again
  }
  return note.digest;
}

std::uint64_t sampled_digest_of_file(const fs::path& path, int pages) {
  const File file = File::to_read(path);
  const Index size = file.size();
  auto digest = static_cast<std::uint64_t>(size);
  for (int page = 0; page < pages; ++page) {
    const Index offset = multiply_divide(std::max<Index>(size - page_bytes, 0), page, pages - 1);
    digest = digest_of_part(file, offset, page_bytes, digest);
  }
  return digest;
}

std::uint64_t checksum_of_file(const StoredFile& file) {
  const std::unique_ptr<XXH3_state_t, XXH_errorcode (*)(XXH3_state_t*)> hash(XXH3_createState(),
                                                                             XXH3_freeState);
  if (!hash) throw std::bad_alloc();
  XXH3_64bits_reset(hash.get());
  const Index size = file.size();
  Index next = 0;
  const auto next_job = [&](int /*thread*/) -> Job {
    if (next >= size) return {};
    return [&, offset = std::exchange(next, next + reading_bytes)](int /*thread*/) -> Delivery {
      return [&, bytes = file.read(offset, std::min(reading_bytes, size - offset))] {
        XXH3_64bits_update(hash.get(), bytes.data(), bytes.size());
      };
    };
  };
  run_in_order(reading_threads, next_job, 2 * reading_threads);
  return XXH3_64bits_digest(hash.get());
}

}  // namespace sheaf
