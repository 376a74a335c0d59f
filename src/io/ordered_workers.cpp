#include "io/ordered_workers.hpp"

#include <sched.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

namespace sheaf {
namespace {

class Pipeline {
 public:
  Pipeline(int threads, const std::function<Job(int)>& next_job, int ahead)
      : next_job_(next_job), threads_(threads), window_(ahead > 0 ? ahead : 4 * threads) {}

  ~Pipeline() {
    {
      const std::lock_guard lock(queue_mutex_);
      stopped_ = true;
    }
    changed_.notify_all();
    for (std::thread& worker : workers_) worker.join();
  }

  void run() {
    for (int thread = 0; thread < threads_; ++thread) workers_.emplace_back([this, thread] { work(thread); });
    while (const Delivery delivery = dequeue().get()) delivery();
  }

 private:
  void work(int thread) {
    while (true) {
      std::promise<Delivery> result;
      std::unique_lock turn(source_mutex_);
      if (exhausted_ || !enqueue(result.get_future())) return;
      try {
        exhausted_ = true;  // stays so if the source throws
        const Job job = next_job_(thread);
        exhausted_ = !job;
        turn.unlock();
        result.set_value(job ? job(thread) : Delivery());
      } catch (...) {
        result.set_exception(std::current_exception());
      }
    }
  }

  bool enqueue(std::future<Delivery> result) {
    std::unique_lock lock(queue_mutex_);
    changed_.wait(lock, [&] { return stopped_ || queue_.size() < window_; });
    queue_.push_back(std::move(result));
    changed_.notify_all();
    return !stopped_;
  }

  std::future<Delivery> dequeue() {
    std::unique_lock lock(queue_mutex_);
    changed_.wait(lock, [&] { return !queue_.empty(); });
    std::future<Delivery> result = std::move(queue_.front());
    queue_.pop_front();
    changed_.notify_all();
    return result;
  }

  const std::function<Job(int)>& next_job_;
  int threads_;
  std::size_t window_;
  std::vector<std::thread> workers_;

  std::mutex source_mutex_;
  bool exhausted_ = false;

  std::mutex queue_mutex_;
  std::condition_variable changed_;
  std::deque<std::future<Delivery>> queue_;
  bool stopped_ = false;
};

}  // namespace

int usable_cores() {
  cpu_set_t mask;
  if (::sched_getaffinity(0, sizeof(mask), &mask) == 0) return CPU_COUNT(&mask);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

void run_in_order(int threads, const std::function<Job(int)>& next_job, int ahead) {
  Pipeline(threads, next_job, ahead).run();
}

}  // namespace sheaf
