// MPI's own reductions promise no order and know no bf16. So every rank sends each part straight to its
// owner, who adds the terms in the group's order. That moves as few bytes as a ring does.
#include "mpi/host_group.hpp"

#include <algorithm>
#include <cstring>

#include "single/world.hpp"

namespace sheaf::mpi {
namespace {

/// What a sum takes from each peer in one round: little enough to be added while it is in the cache.
constexpr Index round_bytes = Index{256} << 10;

void copy_on_host(void* to, const void* from, Index bytes) {
  if (to != from && bytes > 0) std::memcpy(to, from, bytes);
}

template <class Stored, class Total = Stored>
void add_as(std::span<const void* const> terms, void* sum, Index count) {
  constexpr Index block = 512;
  Total totals[block];
  for (Index first = 0; first < count; first += block) {
    const Index length = std::min(block, count - first);
    const Stored* term = static_cast<const Stored*>(terms.front()) + first;
    for (Index i = 0; i < length; ++i) totals[i] = static_cast<Total>(term[i]);
    for (const void* next : terms.subspan(1)) {
      term = static_cast<const Stored*>(next) + first;
      for (Index i = 0; i < length; ++i) totals[i] += static_cast<Total>(term[i]);
    }
    Stored* const out = static_cast<Stored*>(sum) + first;
    for (Index i = 0; i < length; ++i) out[i] = static_cast<Stored>(totals[i]);
  }
}

/// Adds the terms in their order. bf16 is added in fp32 and rounded once. `sum` may be a term.
void add_terms(std::span<const void* const> terms, void* sum, Index count, Element element) {
  switch (element) {
    case Element::f32:
      return add_as<float>(terms, sum, count);
    case Element::bf16:
      return add_as<Bf16, float>(terms, sum, count);
    case Element::f64:
      return add_as<double>(terms, sum, count);
    case Element::i32:
      return add_as<std::uint32_t>(terms, sum, count);  // unsigned, so that overflow is defined
  }
}

/// A buffer cut into parts of `stride` bytes, of which the last ones may be short or empty.
struct Parts {
  void* data;
  Index stride;
  Index total;

  char* begin(int part) const { return static_cast<char*>(data) + std::min(part * stride, total); }
  Index bytes(int part) const { return begin(part + 1) - begin(part); }
};

class HostGroup final : public Communicator {
 public:
  HostGroup(Messages messages, int rank, int size, HostMark& mark)
      : messages_(std::move(messages)), rank_(rank), size_(size), mark_(mark), terms_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void all_reduce(void* data, Index count, Element element) override {
    const Waiting waiting(mark_, Wait::all_reduce);
    const Parts parts{data, ceil_div(count, size_) * size_of(element), count * size_of(element)};
    sum_own_part(parts, parts.begin(rank_), element);
    share_own_part(parts);
  }

  void all_gather(const void* own, void* all, Index bytes) override {
    const Waiting waiting(mark_, Wait::all_gather);
    const Parts parts{all, bytes, bytes * size_};
    copy_on_host(parts.begin(rank_), own, bytes);
    share_own_part(parts);
  }

  void reduce_scatter(void* all, void* own, Index count, Element element) override {
    const Waiting waiting(mark_, Wait::reduce_scatter);
    const Index bytes = count * size_of(element);
    sum_own_part({all, bytes, bytes * size_}, static_cast<char*>(own), element);
  }

  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    const Waiting waiting(mark_, Wait::exchange);
    deliver_own(rank_, size_, sends, receives, copy_on_host);
    for (const Transfer& in : receives) {
      if (in.peer != rank_) messages_.receive(in.peer, in.data, in.bytes);
    }
    for (const Transfer& out : sends) {
      if (out.peer != rank_) messages_.send(out.peer, out.data, out.bytes);
    }
    messages_.complete();
  }

 private:
  void sum_own_part(const Parts& parts, char* sum, Element element) {
    const Index slot = std::min(parts.stride, round_bytes);
    if (std::ssize(inbox_) < slot * size_) inbox_.resize(slot * size_);
    for (Index done = 0; done < parts.stride; done += slot) {
      const auto bytes_of = [&](int part) { return std::clamp<Index>(parts.bytes(part) - done, 0, slot); };
      terms_[rank_] = parts.begin(rank_) + done;
      for (int step = 1; step < size_; ++step) {
        const int peer = (rank_ + step) % size_;
        terms_[peer] = inbox_.data() + peer * slot;
        messages_.receive(peer, inbox_.data() + peer * slot, bytes_of(rank_));
        messages_.send(peer, parts.begin(peer) + done, bytes_of(peer));
      }
      messages_.complete();
      add_terms(terms_, sum + done, bytes_of(rank_) / size_of(element), element);
    }
  }

  void share_own_part(const Parts& parts) {
    for (int step = 1; step < size_; ++step) {
      const int peer = (rank_ + step) % size_;
      messages_.receive(peer, parts.begin(peer), parts.bytes(peer));
      messages_.send(peer, parts.begin(rank_), parts.bytes(rank_));
    }
    messages_.complete();
  }

  Messages messages_;
  int rank_;
  int size_;
  HostMark& mark_;
  std::vector<const void*> terms_;
  std::vector<char> inbox_;
};

}  // namespace

std::unique_ptr<Communicator> make_host_group(Messages messages, int rank, int size, HostMark& mark) {
  return std::make_unique<HostGroup>(std::move(messages), rank, size, mark);
}

}  // namespace sheaf::mpi
