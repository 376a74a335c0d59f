#include "nccl/group.hpp"

#include "cuda/backend.hpp"
#include "nccl/faults.hpp"
#include "single/world.hpp"

namespace sheaf::nccl {
namespace {

using mpi::Wait;

ncclDataType_t type_of(Element element) {
  return element == Element::f32    ? ncclFloat32
         : element == Element::bf16 ? ncclBfloat16
         : element == Element::f64  ? ncclFloat64
                                    : ncclInt32;
}

class NcclGroup final : public Communicator {
 public:
  NcclGroup(const Device& device, ncclComm_t communicator, const Marks& marks)
      : device_(device), communicator_(communicator), marks_(marks) {
    check(ncclCommUserRank(communicator, &rank_), "describing a group");
    check(ncclCommCount(communicator, &size_), "describing a group");
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void all_reduce(void* data, Index count, Element element) override {
    watched(Wait::all_reduce, [&](cudaStream_t stream) {
      check(ncclAllReduce(data, data, count, type_of(element), ncclSum, communicator_, stream), "all_reduce");
    });
  }

  void all_gather(const void* own, void* all, Index bytes) override {
    watched(Wait::all_gather, [&](cudaStream_t stream) {
      check(ncclAllGather(own, all, bytes, ncclUint8, communicator_, stream), "all_gather");
    });
  }

  void reduce_scatter(void* all, void* own, Index count, Element element) override {
    watched(Wait::reduce_scatter, [&](cudaStream_t stream) {
      check(ncclReduceScatter(all, own, count, type_of(element), ncclSum, communicator_, stream),
            "reduce_scatter");
    });
  }

  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    deliver_own(rank_, size_, sends, receives, std::bind_front(&Device::copy_staged, &device_));
    const auto travels = [&](const Transfer& transfer) {
      return transfer.peer != rank_ && transfer.bytes > 0;
    };
    watched(Wait::exchange, [&](cudaStream_t stream) {
      check(ncclGroupStart(), "exchange");
      for (const Transfer& out : sends) {
        if (travels(out))
          check(ncclSend(out.data, out.bytes, ncclUint8, out.peer, communicator_, stream), "exchange");
      }
      for (const Transfer& in : receives) {
        if (travels(in))
          check(ncclRecv(in.data, in.bytes, ncclUint8, in.peer, communicator_, stream), "exchange");
      }
      check(ncclGroupEnd(), "exchange");
    });
  }

 private:
  /// The host blocks in NCCL only to connect. Afterwards it may block in any launch, event or fence behind a
  /// stuck collective, so the queue itself tells the watchdog where it stands, in a graph too.
  template <class Enqueue>
  void watched(Wait wait, const Enqueue& enqueue) {
    // One collective at a time: NCCL asks for a total order over communicators, and GEMMs leave room for one.
    device_.finish_messages();
    const mpi::Waiting waiting(marks_.host, wait);
    device_.fill(&marks_.device, static_cast<std::uint8_t>(wait), sizeof marks_.device);
    enqueue(cuda::context_of(device_).stream);
    device_.fill(&marks_.device, static_cast<std::uint8_t>(Wait::nothing), sizeof marks_.device);
  }

  const Device& device_;
  ncclComm_t communicator_;
  Marks marks_;
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace

std::unique_ptr<Communicator> make_group(const Device& device, ncclComm_t communicator, const Marks& marks) {
  return std::make_unique<NcclGroup>(device, communicator, marks);
}

}  // namespace sheaf::nccl
