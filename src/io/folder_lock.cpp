#include "io/folder_lock.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <condition_variable>
#include <fstream>
#include <mutex>
#include <random>

#include "core/error.hpp"
#include "io/durable.hpp"
#include "io/host_name.hpp"

namespace sheaf {
namespace {

namespace fs = std::filesystem;

std::string first_line(const fs::path& file) {
  std::string line;
  std::ifstream stream(file);
  std::getline(stream, line);
  return line;
}

/// Processes with the same host and boot id are sure to see each other's flock.
std::string this_machine() {
  return fmt::format("host {}, boot {},", host_name(), first_line("/proc/sys/kernel/random/boot_id"));
}

}  // namespace

FolderLock::FolderLock(const fs::path& folder, const Log& log, Duration patience)
    : path_(file_in(folder)),
      patience_(patience),
      interval_(patience / 15),
      identity_(
          fmt::format("{} process {}, job {:08x},", this_machine(), ::getpid(), std::random_device()())) {
  make_folders(folder);
  const bool is_new = open_and_lock();
  const std::string holder = read();
  const bool is_certain = is_new || (has_locks_ && holder.starts_with(this_machine()));
  if (!is_certain) outwait(holder, log);
  try {
    write_beat();
  } catch (const Error&) {
    ::unlink(path_.c_str());
    throw;
  }
  if (!is_certain) {
    // Of several jobs that take over at once, the last to write stays.
    std::this_thread::sleep_for(2 * interval_);
    if (!is_ours()) refuse();
  }
  heart_ = std::jthread([this](const std::stop_token& stop) { keep_beating(stop); });
}

FolderLock::~FolderLock() {
  heart_ = {};
  if (is_ours()) ::unlink(path_.c_str());
}

bool FolderLock::open_and_lock() {
  // A job that was just killed may take a moment to let go.
  for (const auto end = Clock::now() + 2 * interval_;; std::this_thread::sleep_for(interval_ / 50)) {
    const int created = ::open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (created < 0 && (errno != EEXIST || (::access(path_.c_str(), W_OK) != 0 && errno != ENOENT)))
      report_unwritable(path_);
    if (created >= 0) ::close(created);
    file_.emplace(File::to_write(path_));
    has_locks_ = ::flock(file_->descriptor(), LOCK_EX | LOCK_NB) == 0;
    if ((has_locks_ || errno != EWOULDBLOCK) && file_->is_at_its_path()) return created >= 0;
    if (Clock::now() > end) refuse();
  }
}

void FolderLock::outwait(const std::string& holder, const Log& log) const {
  log(fmt::format("{} was left by another job; waiting {} s for a sign that it still runs", path_.string(),
                  std::chrono::duration<double>(patience_).count()));
  for (const auto end = Clock::now() + patience_; Clock::now() < end;) {
    std::this_thread::sleep_for(interval_ / 4);
    if (read() != holder) refuse();
  }
}

void FolderLock::refuse() const {
  const std::string holder = read();
  reject_input("another job is using {} ({}); let it end, or give this one another output.dir",
               path_.parent_path().string(), holder.substr(0, holder.find(", job")));
}

// The file is opened anew each time, which is when a network file system looks for changes.
std::string FolderLock::read() const { return first_line(path_); }

void FolderLock::write_beat() {
  // In place, so that the lock stays with the file and a full disk does not matter.
  std::fstream stream(path_);
  stream << fmt::format("{} beat {:012}\n", identity_, ++beats_);
  stream.close();
  if (!stream) report_unwritable(path_);
  confirmed_ = Clock::now();
}

void FolderLock::keep_beating(const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any sleeper;
  while (!sleeper.wait_for(lock, stop, interval_, [&] { return stop.stop_requested(); })) {
    try {
      if (is_ours()) write_beat();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next beat may succeed, and `check` decides
    }
  }
}

void FolderLock::check() {
  if (Clock::now() - confirmed_.load() < 2 * interval_ || is_ours()) return;
  fail("{} is no longer this job's: the folder was removed, or another job has taken it over",
       path_.string());
}

}  // namespace sheaf
