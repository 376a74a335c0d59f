#include "train/saver.hpp"

#include <sstream>

#include "backend/registry.hpp"
#include "io/host_name.hpp"

namespace sheaf {
namespace {

template <class T>
bool is_ready(const std::future<T>& future) {
  return future.valid() && future.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

std::vector<FileSum> files_of_all(World& world, const std::vector<FileSum>& own) {
  std::string text;
  for (const FileSum& file : own) text += fmt::format("{} {} {}\n", file.name, file.bytes, file.checksum);
  std::vector<FileSum> all;
  for (const std::string& lines : world.gather_text(text)) {
    std::istringstream words(lines);
    for (FileSum file; words >> file.name >> file.bytes >> file.checksum;) all.push_back(file);
  }
  return all;
}

}  // namespace

void check_host_memory(World& world, Index bytes) {
  const std::string node = host_name() + ' ';
  Index all = 0;
  for (const std::string& text : world.gather_text(node + std::to_string(bytes)))
    all += text.starts_with(node) ? std::stoll(text.substr(node.size())) : 0;
  if (all <= host_memory()) return;
  reject_input(
      "checkpoints need {} of host memory on this node, and the job has {}. Ask for more, as with sbatch "
      "--mem=0, "
      "or use more nodes",
      format_bytes(all), format_bytes(host_memory()));
}

Saver::Saver(const Deck& deck, const RankState& rank, RunOrigin origin, const RunState& start,
             std::span<const CarriedWeight> carried, FolderLock* lock, Log log)
    : world_(rank.mesh().world()),
      folder_(deck.output.dir),
      keep_(deck.output.keep_checkpoints),
      keeps_best_(deck.output.keep_best),
      kept_(lock != nullptr ? folder_.own_steps() : std::deque<Index>()),
      lock_(lock),
      log_(std::move(log)),
      snapshot_(rank, carried),
      manifest_{.state = start, .precision = rank.shape.precision(), .origin = std::move(origin)} {
  if (!Device::is_host()) check_host_memory(world_, snapshot_.bytes());  // a host can do without the copy
  snapshot_.allocate();
}

void Saver::start(const RunState& state, bool milestone, bool steps_follow) {
  const Clock::time_point start = Clock::now();
  finish();
  manifest_.state = state;
  manifest_.milestone = milestone;
  const bool is_copy = snapshot_.take(steps_follow);
  writing_ = std::async(std::launch::async, [this, start] {
    manifest_.files = snapshot_.write(folder_.partial(manifest_.state.step()));
    return seconds_since(start);
  });
  if (!is_copy) collect_files();
  paused_seconds_ = seconds_since(start);
}

bool Saver::is_writing() {
  if (is_ready(publishing_)) collect_publication();
  if (is_ready(writing_)) collect_files();
  return writing_.valid();
}

void Saver::collect_files() {
  longest_seconds_ = std::max(longest_seconds_, writing_.get());
  unpublished_ = true;  // only now, so that an error never leads to publishing what was not written
}

void Saver::publish() {
  if (writing_.valid()) collect_files();
  if (!std::exchange(unpublished_, false)) return;
  manifest_.files = files_of_all(world_, manifest_.files);
  if (lock_ == nullptr) return;
  publishing_ = std::async(std::launch::async, [this] {
    lock_->check();
    folder_.publish(manifest_);
    kept_.push_front(manifest_.state.step());
    prune();
  });
}

void Saver::prune() {
  std::vector<Index> spared = manifest_.state.phases;
  if (const auto best = keeps_best_ ? folder_.best_step() : std::nullopt) spared.push_back(*best);
  folder_.prune(kept_, keep_, spared);
}

void Saver::collect_publication() {
  publishing_.get();
  Index bytes = 0;
  for (const FileSum& file : manifest_.files) bytes += file.bytes;
  const Index step = manifest_.state.step();
  log_(fmt::format("step {:>6}       saved {} ({}; the steps waited {:.0f} ms)", step,
                   folder_.checkpoint(step).string(), format_bytes(bytes), 1e3 * paused_seconds_));
}

void Saver::finish() {
  publish();
  if (publishing_.valid()) collect_publication();
}

void Saver::review() {
  finish();
  if (lock_ == nullptr) return;
  lock_->check();
  prune();
}

double Saver::expected_seconds() const {
  constexpr double slow_disk = 100e6;  // bytes a second
  return longest_seconds_ > 0 ? longest_seconds_ : static_cast<double>(snapshot_.bytes()) / slow_disk;
}

}  // namespace sheaf
