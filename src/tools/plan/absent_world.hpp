#pragma once

#include "backend/communicator.hpp"
#include "kernels/stand_in.hpp"

// Stand-ins for the ranks of a job that is not here.

namespace sheaf {

class RankState;

/// What connects them. Consecutive ranks share a node.
struct Links {
  Index node_size = 8;
  // What each GPU sends and receives, in GB/s.
  double in_node = 350;
  double between_nodes = 45;
  double latency = 20;    ///< of a call, in µs
  bool are_free = false;  ///< messages take no time, and the whole device copies those that are needed

  bool operator==(const Links&) const = default;
};

class AbsentWorld final : public World {
 public:
  AbsentWorld(Index rank, Index size, std::string name, const Links& links = {})
      : rank_(static_cast<int>(rank)), size_(static_cast<int>(size)), name_(std::move(name)), links_(links) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  std::string name() const override { return name_; }
  bool can_capture() const override { return true; }
  int ranks_on_device() const override { return 1; }

  std::unique_ptr<Communicator> group(const Device& device, const std::vector<int>& ranks) override;
  /// As if all had said the same.
  std::vector<std::string> gather_text(const std::string& own) override { return std::vector(size_, own); }

  /// Before `rank`, which has this world, runs on a real device.
  void prepare_for(const RankState& rank);

 private:
  friend class AbsentGroup;

  int rank_;
  int size_;
  std::string name_;
  Links links_;
  const RankState* state_ = nullptr;
  Device::Block noise_;  ///< arrives where this rank has nothing like it to send
};

/// Counts the bytes that would leave this rank, and the links' time for them. A ring sends every part but
/// one.
///
/// On a real device it also moves as many bytes and takes that time. Every peer then seems to send what this
/// rank sends to itself, so that what arrives is as well-formed as a real rank's message.
class AbsentGroup final : public Communicator {
 public:
  struct Sent {
    Index all_reduce = 0;
    Index all_gather = 0;
    Index reduce_scatter = 0;
    Index exchange = 0;
    double seconds = 0;
  };

  AbsentGroup(const AbsentWorld& world, const Device& device, const std::vector<int>& members);

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(is_near_.size()); }

  void all_reduce(void* data, Index count, Element element) override;
  void all_gather(const void* own, void* all, Index bytes) override;
  void reduce_scatter(void* all, void* own, Index count, Element element) override;
  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override;

  Sent sent;

 private:
  /// Of so many bytes, for the peers of this node and for the others.
  struct Load {
    double near = 0;
    double far = 0;
  };

  Load ring_of(Index bytes) const;
  void pass(std::vector<Movement> movements, Load load);

  const AbsentWorld& world_;
  const Device& device_;
  int rank_;
  std::vector<bool> is_near_;  ///< whether each member is in this rank's node
};

}  // namespace sheaf
