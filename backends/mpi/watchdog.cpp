#include "mpi/watchdog.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <ctime>

#include "mpi/messages.hpp"

namespace sheaf::mpi {
namespace {

using namespace std::chrono_literals;
using Seconds = std::chrono::duration<double>;

constexpr auto tick = 50ms;
constexpr auto time_to_answer = 1s;
constexpr auto time_for_claims_to_cross = 200ms;
constexpr auto time_to_abort = 10s;
/// A rank that uses this share of a core is at work, and not blocked.
constexpr double working_share = 0.01;

// Notices are empty messages, so that no send needs a buffer or a wait. An answer adds its `Wait` to the tag.
enum Tag : int { at_work, roll_call, first_answer };

const char* name_of(Wait wait) {
  constexpr const char* names[] = {"nothing",        "the start of the run or of a step",
                                   "making a group", "the end of the run",
                                   "all_reduce",     "all_gather",
                                   "reduce_scatter", "exchange"};
  return names[static_cast<int>(wait)];
}

/// Ignores errors, since the peer may be dead.
void tell(MPI_Comm channel, int peer, int tag) {
  MPI_Request request = MPI_REQUEST_NULL;
  if (MPI_Isend(nullptr, 0, MPI_BYTE, peer, tag, channel, &request) == MPI_SUCCESS)
    MPI_Request_free(&request);
}

double seconds_on(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

std::string list_of(const std::vector<int>& ranks) {
  const std::size_t shown = std::min<std::size_t>(ranks.size(), 8);
  return fmt::format("rank{} {}{}", ranks.size() > 1 ? "s" : "",
                     fmt::join(std::span(ranks).first(shown), ", "),
                     shown < ranks.size() ? fmt::format(" and {} more", ranks.size() - shown) : "");
}

}  // namespace

Watchdog::Watchdog(MPI_Comm job, double timeout_seconds, TimeoutHandler on_timeout)
    : timeout_(timeout_seconds), on_timeout_(std::move(on_timeout)) {
  if (!on_timeout_) return;
  MPI_Comm_rank(job, &rank_);
  MPI_Comm_size(job, &size_);
  check(MPI_Comm_dup(job, &notices_), "starting the watchdog");
  check(MPI_Comm_dup(job, &claims_), "starting the watchdog");
  answers_.resize(size_);
  thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
}

void Watchdog::watch_device(WaitMark* mark, std::function<std::string()> fault) {
  const std::lock_guard lock(device_mutex_);
  device_ = mark;
  fault_ = std::move(fault);
}

std::string Watchdog::take_fault() {
  const std::lock_guard lock(device_mutex_);
  std::string fault = fault_ ? fault_() : "";
  if (!fault.empty()) fault_ = nullptr;
  return fault;
}

void Watchdog::claim_failure() {
  bool is_first = !take_arrival(claims_);
  if (is_first) {
    tell_others(claims_, 0);
    std::this_thread::sleep_for(time_for_claims_to_cross);
    while (const auto claim = take_arrival(claims_)) is_first = is_first && rank_ < claim->source;
  }
  if (!is_first) std::this_thread::sleep_for(time_to_abort);
}

void Watchdog::run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    std::this_thread::sleep_for(tick);
    look_at_marks();
    read_notices();
    announce_start_up_work();
    if (const std::string fault = take_fault(); !fault.empty()) on_timeout_(fault);
    if (Seconds(Clock::now() - last_progress_).count() > timeout_) {
      on_timeout_(call_the_roll() + ". If that is too soon, raise parallel.timeout");
      last_progress_ = Clock::now();
    }
  }
}

void Watchdog::look_at_marks() {
  const std::lock_guard lock(device_mutex_);
  bool has_news = false;
  waiting_in_ = Wait::nothing;
  for (WaitMark* mark : {static_cast<WaitMark*>(&host_), device_}) {
    if (mark == nullptr) continue;
    if (mark->news.exchange(Wait::nothing) != Wait::nothing) has_news = true;
    if (const Wait what = mark->what; what != Wait::nothing) waiting_in_ = what;
  }
  if (has_news || waiting_in_ == Wait::nothing) last_progress_ = Clock::now();
}

void Watchdog::read_notices() {
  while (const auto notice = take_arrival(notices_)) {
    if (notice->tag == at_work) {
      last_progress_ = Clock::now();
      if (rank_ == 0) relay_work();
    } else if (notice->tag == roll_call) {
      tell(notices_, notice->source, first_answer + static_cast<int>(waiting_in_));
    } else {
      answers_[notice->source] = static_cast<Wait>(notice->tag - first_answer);
    }
  }
}

void Watchdog::announce_start_up_work() {
  const double interval = Seconds(Clock::now() - last_work_check_).count();
  if (!host_.starting || interval < timeout_ / 4) return;
  const double work = seconds_on(CLOCK_PROCESS_CPUTIME_ID) - seconds_on(CLOCK_THREAD_CPUTIME_ID);
  if (waiting_in_ == Wait::nothing && work - work_seconds_ > working_share * interval)
    rank_ == 0 ? relay_work() : tell(notices_, 0, at_work);
  work_seconds_ = work;
  last_work_check_ = Clock::now();
}

/// Through rank 0, since notices from all to all would connect every pair of ranks.
void Watchdog::relay_work() {
  if (Seconds(Clock::now() - last_relay_).count() < timeout_ / 8) return;
  tell_others(notices_, at_work);
  last_relay_ = Clock::now();
}

std::string Watchdog::call_the_roll() {
  const Wait own = waiting_in_;
  answers_.assign(size_, std::nullopt);
  answers_[rank_] = own;
  tell_others(notices_, roll_call);
  for (const auto end = Clock::now() + time_to_answer; Clock::now() < end;) {
    std::this_thread::sleep_for(tick);
    read_notices();
  }

  std::vector<int> silent;
  std::vector<int> absent;
  std::vector<int> elsewhere;
  for (int rank = 0; rank < size_; ++rank) {
    if (answers_[rank] == own) continue;
    (!answers_[rank] ? silent : answers_[rank] == Wait::nothing ? absent : elsewhere).push_back(rank);
  }
  std::string text = fmt::format("timed out after {} s in {}", timeout_.load(), name_of(own));
  if (!silent.empty()) text += fmt::format("; no answer from {} (dead or stopped)", list_of(silent));
  if (!absent.empty()) text += fmt::format("; {} did not arrive (stuck or slow)", list_of(absent));
  if (silent.empty() && absent.empty()) {
    text += elsewhere.empty()
                ? "; all ranks wait there"
                : fmt::format("; rank {} waits in {}", elsewhere[0], name_of(*answers_[elsewhere[0]]));
  }
  return text;
}

void Watchdog::tell_others(MPI_Comm channel, int tag) const {
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_) tell(channel, peer, tag);
  }
}

}  // namespace sheaf::mpi
