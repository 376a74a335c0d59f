#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/device.hpp"

namespace sheaf {

enum class Element : std::uint8_t { f32, bf16, f64, i32 };

constexpr Index size_of(Element element) {
  return element == Element::bf16 ? 2 : element == Element::f64 ? 8 : 4;
}

constexpr Element element_of(DType type) { return type == DType::f32 ? Element::f32 : Element::bf16; }

/// One message to or from a rank of the group, which may be this one.
struct Transfer {
  int peer = 0;
  void* data = nullptr;
  Index bytes = 0;
};

/// Collectives among a group of ranks, on device memory and in the order of the device's queue in use. So a
/// call runs beside compute if it is made within `Device::start_messages`.
///
/// All ranks of a group make the same calls in the same order. Sums repeat bit for bit, and all ranks of
/// an all-reduce get the same bits. A group of one rank only copies, and nothing at all when in place.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  virtual void all_reduce(void* data, Index count, Element element) = 0;
  /// `all` receives `size()` parts of `bytes` each. `own` may be this rank's part of it.
  virtual void all_gather(const void* own, void* all, Index bytes) = 0;
  /// `own` receives the sum of this rank's part of `all`, `count` elements, and may be that part.
  /// The rest of `all` is undefined afterwards.
  virtual void reduce_scatter(void* all, void* own, Index count, Element element) = 0;
  /// All at once, so that no order can deadlock. Only the ranks named take part.
  virtual void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) = 0;
};

/// All ranks of a job. It is made before the `Device`, which takes its GPU from the rank's place in its node.
class World {
 public:
  virtual ~World() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// "single", "mpi" or "nccl".
  virtual std::string name() const = 0;
  /// Whether graphs can hold this world's collectives, after one warm-up call of each.
  virtual bool can_capture() const = 0;
  /// The ranks of this node that share the memory of this rank's device, itself included.
  virtual int ranks_on_device() const = 0;

  /// `ranks` lists the group in its own order. Its members all call this, and all ranks make their groups
  /// in one common order.
  virtual std::unique_ptr<Communicator> group(const Device& device, const std::vector<int>& ranks) = 0;

  /// Every rank's text, by rank. It blocks the host.
  virtual std::vector<std::string> gather_text(const std::string& own) = 0;
};

}  // namespace sheaf
