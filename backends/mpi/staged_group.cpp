#include "mpi/staged_group.hpp"

namespace sheaf::mpi {
namespace {

class StagedGroup final : public Communicator {
 public:
  StagedGroup(const Device& device, std::unique_ptr<Communicator> on_host)
      : device_(device), on_host_(std::move(on_host)) {}

  int rank() const override { return on_host_->rank(); }
  int size() const override { return on_host_->size(); }

  void all_reduce(void* data, Index count, Element element) override {
    const Index bytes = count * size_of(element);
    char* const host = reserve(bytes);
    copy(host, data, bytes);
    on_host_->all_reduce(host, count, element);
    copy(data, host, bytes);
  }

  void all_gather(const void* own, void* all, Index bytes) override {
    char* const host = reserve(bytes * size());
    copy(host + bytes * rank(), own, bytes);
    on_host_->all_gather(host + bytes * rank(), host, bytes);
    copy(all, host, bytes * size());
  }

  void reduce_scatter(void* all, void* own, Index count, Element element) override {
    const Index bytes = count * size_of(element);
    char* const host = reserve(bytes * size());
    copy(host, all, bytes * size());
    on_host_->reduce_scatter(host, host + bytes * rank(), count, element);
    copy(own, host + bytes * rank(), bytes);
  }

  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    staged_.assign(sends.begin(), sends.end());
    staged_.insert(staged_.end(), receives.begin(), receives.end());
    Index total = 0;
    for (const Transfer& transfer : staged_) total += transfer.bytes;
    char* next = reserve(total);
    for (Transfer& transfer : staged_) {
      transfer.data = next;
      next += transfer.bytes;
    }
    const auto out = std::span(staged_).first(sends.size());
    const auto in = std::span(staged_).subspan(sends.size());
    for (std::size_t i = 0; i < out.size(); ++i) copy(out[i].data, sends[i].data, out[i].bytes);
    on_host_->exchange(out, in);
    for (std::size_t i = 0; i < in.size(); ++i) copy(receives[i].data, in[i].data, in[i].bytes);
  }

 private:
  char* reserve(Index bytes) {
    if (std::ssize(host_) < bytes) host_.resize(bytes);
    return host_.data();
  }

  void copy(void* to, const void* from, Index bytes) const {
    if (bytes == 0) return;
    device_.copy(to, from, bytes);
    device_.fence();
  }

  const Device& device_;
  std::unique_ptr<Communicator> on_host_;
  std::vector<char> host_;
  std::vector<Transfer> staged_;
};

}  // namespace

std::unique_ptr<Communicator> stage_through_host(const Device& device,
                                                 std::unique_ptr<Communicator> on_host) {
  return std::make_unique<StagedGroup>(device, std::move(on_host));
}

}  // namespace sheaf::mpi
