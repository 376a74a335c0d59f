// Kokkos has queues, but no events between them. So this file has those of CUDA, beside a portable form in
// which messages simply take the place of their start in the compute queue.

#include <array>
#include <deque>

#include "core/error.hpp"
#include "core/kokkos.hpp"

namespace sheaf {

#ifdef KOKKOS_ENABLE_CUDA

namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) fail("ordering messages beside compute: {}", cudaGetErrorString(status));
}

void hold_back(const Exec& exec) {
  Kokkos::parallel_for(
      "Sheaf::Device::delay", Range(exec, 0, 1), KOKKOS_LAMBDA(Index) {
        KOKKOS_IF_ON_DEVICE((for (const long long start = clock64(); clock64() - start < 2000000;){}))
      });
}

}  // namespace

class Device::Messages {
 public:
  Messages() {
    // At a high priority, or a collective would queue behind the kernels that it should run beside.
    int least = 0;
    int greatest = 0;
    check(cudaDeviceGetStreamPriorityRange(&least, &greatest));
    check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, greatest));
    for (cudaEvent_t& event : events_) check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    side_.emplace(std::make_unique<Space>(Space{Exec(stream_)}));
  }

  ~Messages() {
    side_.reset();
    for (cudaEvent_t event : events_) cudaEventDestroy(event);
    cudaStreamDestroy(stream_);
  }

  Messages(const Messages&) = delete;
  Messages& operator=(const Messages&) = delete;

  void start(const Device& device, Event event, const std::function<void()>& calls) {
    check(cudaEventRecord(of(event), exec_of(device).cuda_stream()));
    check(cudaStreamWaitEvent(stream_, of(event)));
    if (device.delayed_) hold_back(exec_of(device.delayed_ == Queue::compute ? device : *side_));
    device.run_on(*side_, calls);
    check(cudaEventRecord(of(event), stream_));
  }

  void wait(const Device& device, Event event) {
    check(cudaStreamWaitEvent(exec_of(device).cuda_stream(), of(event)));
  }

 private:
  /// One that has been used again stands for a later point, so a wait for it is still enough.
  cudaEvent_t of(Event event) const { return events_.at(event.number % events_.size()); }

  cudaStream_t stream_ = nullptr;
  std::array<cudaEvent_t, 64> events_{};
  std::optional<Device> side_;
};

#else

class Device::Messages {
 public:
  void start(const Device& device, Event event, const std::function<void()>& calls) {
    if (device.delayed_ != Queue::messages) return device.run_on(device, calls);
    late_.emplace_back(event, calls);
  }

  void wait(const Device& device, Event event) {
    while (!late_.empty() && late_.front().first.number <= event.number) {
      const std::function<void()> calls = std::move(late_.front().second);
      late_.pop_front();
      device.run_on(device, calls);
    }
  }

 private:
  std::deque<std::pair<Event, std::function<void()>>> late_;
};

#endif

void Device::run_on(const Device& queue, const std::function<void()>& calls) const {
  const auto swap = [&] {
    space_.swap(queue.space_);
    in_messages_ = !in_messages_;
  };
  swap();
  try {
    calls();
  } catch (...) {
    swap();
    throw;
  }
  swap();
}

Event Device::start_messages(const std::function<void()>& calls) const {
  if (is_absent() || in_messages_) {
    calls();
    return {};
  }
  if (!messages_) messages_ = std::make_shared<Messages>();
  messages_->start(*this, {++started_.number}, calls);
  return started_;
}

void Device::wait_for(Event event) const {
  // A capture may not wait for anything from before it, so no event is waited for twice.
  if (in_messages_ || event.number <= awaited_.number) return;
  awaited_ = event;
  messages_->wait(*this, event);
}

}  // namespace sheaf
