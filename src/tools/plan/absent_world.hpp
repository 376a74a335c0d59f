#pragma once

#include <algorithm>

#include "backend/communicator.hpp"
#include "core/error.hpp"

// Stand-ins for the ranks of a job that is only planned.

namespace sheaf {

/// Moves nothing, and counts the bytes that would leave this rank. A ring sends every part but one.
class AbsentGroup final : public Communicator {
 public:
  struct Sent {
    Index all_reduce = 0;
    Index all_gather = 0;
    Index reduce_scatter = 0;
    Index exchange = 0;
  };

  AbsentGroup(const std::vector<int>& members, int own)
      : rank_(static_cast<int>(std::ranges::find(members, own) - members.begin())),
        size_(static_cast<int>(members.size())) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void all_reduce(void*, Index count, Element element) override {
    sent.all_reduce += 2 * count * size_of(element) * (size_ - 1) / size_;
  }
  void all_gather(const void*, void*, Index bytes) override { sent.all_gather += bytes * (size_ - 1); }
  void reduce_scatter(void*, void*, Index count, Element element) override {
    sent.reduce_scatter += count * size_of(element) * (size_ - 1);
  }
  void exchange(std::span<const Transfer> sends, std::span<const Transfer>) override {
    for (const Transfer& send : sends) sent.exchange += send.peer == rank_ ? 0 : send.bytes;
  }

  Sent sent;

 private:
  int rank_;
  int size_;
};

class AbsentWorld final : public World {
 public:
  AbsentWorld(Index rank, Index size, std::string name)
      : rank_(static_cast<int>(rank)), size_(static_cast<int>(size)), name_(std::move(name)) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  std::string name() const override { return name_; }
  bool can_capture() const override { return false; }
  int ranks_on_device() const override { return 1; }

  std::unique_ptr<Communicator> group(const Device&, const std::vector<int>& ranks) override {
    return std::make_unique<AbsentGroup>(ranks, rank_);
  }
  std::vector<std::string> gather_text(const std::string&) override {
    fail("absent ranks have no text to give");
  }

 private:
  int rank_;
  int size_;
  std::string name_;
};

}  // namespace sheaf
