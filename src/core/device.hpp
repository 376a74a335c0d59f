#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/scalar.hpp"

namespace sheaf {

/// What a plan needs to know of a device.
struct DeviceInfo {
  bool is_gpu = false;
  Index concurrency = 0;  ///< host threads, or a GPU's resident threads
};

enum class Queue : std::uint8_t { compute, messages };

/// A point in the queue for messages. The default one has always been reached.
struct Event {
  Index number = 0;
};

/// Two in-order queues (streams) on Kokkos's default execution space, and its memory. All work goes to the
/// compute queue, except within `start_messages`. One thread enqueues.
///
/// The header hides Kokkos, so that only files with kernels need its compiler. They get the execution
/// space from "core/kokkos.hpp". The first `Device` starts Kokkos unless the caller has.
class Device {
 public:
  struct Space;
  using Block = std::shared_ptr<void>;

  Device();
  /// Takes over a queue.
  explicit Device(std::unique_ptr<Space> space);
  /// A device that is not here, to plan for. It has no queue and no memory, and does not start Kokkos.
  explicit Device(const DeviceInfo& info);
  ~Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  const Space& space() const { return *space_; }
  /// Whether it is only planned for. Its launches, copies and fences then do nothing.
  bool is_absent() const { return !space_; }

  /// Whether kernels run on the host's threads, in the host's memory.
  static bool is_host();
  static std::string description();
  const DeviceInfo& info() const { return info_; }
  Index concurrency() const { return info_.concurrency; }

  /// Uninitialised device memory, aligned for an `Arena`.
  Block allocate(const std::string& label, Index bytes) const;
  /// Pinned host memory, which the device copies to and from without stalling the host.
  Block allocate_staging(const std::string& label, Index bytes) const;

  /// Copies between any two of host, staging and device memory. It may wait, so a step never calls it.
  void copy(void* to, const void* from, Index bytes) const;
  /// Enqueues a kernel that copies within staging and device memory, unless the copy is in place.
  void copy_staged(void* to, const void* from, Index bytes) const;
  void fill(void* to, std::uint8_t byte, Index bytes) const;
  /// Blocks the host until the queue in use is empty.
  void fence() const;

  /// Puts the `Communicator` calls and Kokkos kernels of `calls` in the queue for messages. They follow all
  /// earlier work of both queues, and run beside later compute until `wait_for`. A backend's operations stay
  /// in the compute queue. `calls` may run as late as that wait, so it captures its locals by value.
  Event start_messages(const std::function<void()>& calls) const;
  /// Makes later compute wait for these messages and all before them. The host does not wait. Messages that
  /// start inside a graph end with it.
  void wait_for(Event event) const;
  void finish_messages() const { wait_for(started_); }
  /// For tests: holds one queue back wherever messages start, so that a missing wait changes a result.
  void delay(std::optional<Queue> queue) const { delayed_ = queue; }

  template <class T>
  void upload(T* to, std::span<const T> from) const {
    copy(to, from.data(), static_cast<Index>(from.size_bytes()));
    fence();
  }

  template <class T>
  std::vector<T> download(const T* from, Index count) const {
    std::vector<T> values(static_cast<std::size_t>(count));
    copy(values.data(), from, count * static_cast<Index>(sizeof(T)));
    fence();
    return values;
  }

 private:
  class Messages;

  void run_on(const Device& queue, const std::function<void()>& calls) const;

  mutable std::unique_ptr<Space> space_;  ///< the queue in use
  DeviceInfo info_;
  mutable std::shared_ptr<Messages> messages_;  ///< made at the first start
  mutable Event started_;
  mutable Event awaited_;
  mutable bool in_messages_ = false;
  mutable std::optional<Queue> delayed_;
};

/// Unlike `Device::is_host`, this also holds for a GPU that is only planned for.
inline bool is_gpu(const Device& device) { return device.info().is_gpu; }

}  // namespace sheaf
