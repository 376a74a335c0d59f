#include "data/token_cache.hpp"

#include <xxhash.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "core/error.hpp"
#include "data/ingest.hpp"
#include "data/pipeline.hpp"
#include "data/token_file.hpp"

namespace sheaf {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr Index large_file = Index{32} << 20;
constexpr Index full_entry = Index{256} << 20;

std::uint64_t digest(std::string_view bytes, std::uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

/// Everything but the data that decides the tokens. A missing tokenizer is no error until text is met.
std::uint64_t digest_of_settings(const Deck& deck) {
  const fs::path& tokenizer = deck.data.tokenizer;
  std::uint64_t state = digest(fmt::format("{} {} {} {}", token_file_version, deck.model.vocabulary,
                                           deck.model.end_token.value_or(-1), tokenizer.empty()),
                               0);
  if (deck.model.vision) state = digest(bytes_of(&deck.model.vision->image_token), state);
  if (tokenizer.empty()) return state;
  for (const fs::path& file : {tokenizer, tokenizer_config_of(tokenizer)}) {
    std::error_code ignored;
    state = digest(fs::is_regular_file(file, ignored) ? read_file(file) : "", state);
  }
  return state;
}

/// The name leaves out the files' state, so that a changed file replaces its old entry.
struct Entry {
  Entry(std::span<const Source> group, const fs::path& folder, std::uint64_t settings) : files(group) {
    std::uint64_t name = settings;
    for (const Source& file : files) name = digest(file.path.native(), name);
    path = folder / fmt::format("{:016x}.tokens", name);
    stamp = name;
    for (const Source& file : files) {
      stamp = digest(bytes_of(&file.state), stamp);
      bytes += file.state.size;
    }
  }

  std::span<const Source> files;
  fs::path path;
  std::uint64_t stamp = 0;
  Index bytes = 0;
};

/// File times move in ticks. Once the tick of the last change is over, any further change must show.
void wait_out_last_change(std::span<const Source> files) {
  const auto newest =
      std::ranges::max_element(files, {}, [](const Source& file) { return file.state.changed; });
  const std::chrono::nanoseconds changed(newest->state.changed);
  const std::chrono::nanoseconds tick = changed % 1s == 0s ? 2000ms : 12ms;
  const std::chrono::nanoseconds age = std::chrono::system_clock::now().time_since_epoch() - changed;
  if (age > -tick && age < tick) std::this_thread::sleep_for(tick - age);
}

class Progress {
 public:
  Progress(Index total, const Log& log) : total_(total), log_(log) {}

  void advance(Index bytes) {
    done_ += bytes;
    const Clock::time_point now = Clock::now();
    if (now - reported_ < 5s || done_ == 0) return;
    reported_ = now;
    const double rate = static_cast<double>(done_) / std::chrono::duration<double>(now - start_).count();
    log_(fmt::format("data: tokenizing, {} of {} MB ({}%), {:.0f} MB/s, {:.0f} s left", done_ / 1'000'000,
                     total_ / 1'000'000, 100 * done_ / total_, rate / 1e6,
                     static_cast<double>(total_ - done_) / rate));
  }

 private:
  using Clock = std::chrono::steady_clock;

  Index total_;
  const Log& log_;
  Index done_ = 0;
  Clock::time_point start_ = Clock::now();
  Clock::time_point reported_ = start_;
};

/// The file that becomes an entry by a rename. Its lock makes a second job wait for the first, and a job
/// that follows a killed one writes over what that left. Where locks do not reach across nodes, jobs write
/// the same bytes to the same places.
class Draft {
 public:
  Draft(const fs::path& entry, const Log& log) : file_(claim(entry.string() + ".part", log)) {}

  ~Draft() {
    std::error_code ignored;
    if (file_.is_at_its_path()) fs::remove(file_.path(), ignored);
  }

  const File& file() const { return file_; }

  void publish(const fs::path& entry) const {
    std::error_code error;
    if (file_.is_at_its_path()) fs::rename(file_.path(), entry, error);
    if (error && error != std::errc::no_such_file_or_directory) {
      fail("cannot write {}: {}", entry.string(), error.message());
    }
  }

 private:
  static File claim(const fs::path& path, const Log& log) {
    while (true) {
      File file = File::to_write(path);
      if (!file.lock(false)) {
        log(fmt::format("data: waiting for another job that is writing {}", path.string()));
        file.lock(true);
      }
      if (file.is_at_its_path()) return file;
    }
  }

  File file_;
};

Shard build(const Entry& entry, Index vocabulary, Ingest& ingest, Progress& progress, CheckBudget& budget,
            const Log& log) {
  const Draft draft(entry.path, log);
  if (auto shard = open_token_file(entry.path, entry.stamp, budget)) {
    progress.advance(entry.bytes);
    return std::move(*shard);
  }
  wait_out_last_change(entry.files);
  TokenFileWriter writer(draft.file(), vocabulary);
  ingest.run(entry.files, [&](const Batch& batch, Index bytes) {
    writer.append(batch);
    progress.advance(bytes);
  });
  writer.finish(entry.stamp);
  draft.publish(entry.path);
  if (auto shard = open_token_file(entry.path, entry.stamp, budget)) return std::move(*shard);
  fail("the cache entry {} was removed or changed as it was written; run again", entry.path.string());
}

void create_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) {
    fail("cannot create the cache folder {}: {}; set data.cache to a writable folder", folder.string(),
         error.message());
  }
}

}  // namespace

std::size_t files_in_entry(std::span<const Source> files) {
  std::size_t count = 0;
  for (Index bytes = 0; count < files.size() && bytes < full_entry; bytes += files[count++].state.size) {
    if (files[count].is_megatron() || files[count].state.size >= large_file) break;
  }
  return std::max<std::size_t>(count, 1);
}

std::vector<Shard> open_cached(const std::vector<std::span<const Source>>& groups, const Deck& deck,
                               CheckBudget& budget, const Log& log) {
  if (groups.empty()) return {};
  if (deck.data.cache.empty()) reject_input("data.cache must name a folder for the tokenized data");
  const std::uint64_t settings = digest_of_settings(deck);
  std::vector<Shard> shards(groups.size());
  std::vector<std::pair<Entry, Shard*>> missing;
  Index bytes = 0;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const Entry entry(groups[i], deck.data.cache, settings);
    if (auto shard = open_token_file(entry.path, entry.stamp, budget)) {
      shards[i] = std::move(*shard);
    } else {
      missing.emplace_back(entry, &shards[i]);
      bytes += entry.bytes;
    }
  }
  if (missing.empty()) return shards;

  log(fmt::format("data: tokenizing {:.1f} MB on {} core(s) into {}", static_cast<double>(bytes) / 1e6,
                  usable_cores(), deck.data.cache.string()));
  create_folder(deck.data.cache);
  Ingest ingest(deck);
  Progress progress(bytes, log);
  for (const auto& [entry, shard] : missing) {
    *shard = build(entry, deck.model.vocabulary, ingest, progress, budget, log);
  }
  return shards;
}

}  // namespace sheaf
