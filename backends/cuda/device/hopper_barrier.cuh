#pragma once

#include <cstdint>

#include "cuda/device/warp_mma.cuh"

// Synchronisation for kernels whose warps have different roles. All of it runs on Hopper and on Blackwell.

namespace sheaf::cuda {

inline constexpr int warpgroup_size = 4 * warp_size;

/// An `mbarrier` in shared memory. A phase ends once its arrivals, and the bytes that they announced, are in.
struct Barrier {
  static constexpr int bytes = 8;

  std::uint32_t address;

  /// The barrier `index` places on in an array.
  __device__ __forceinline__ Barrier operator[](unsigned index) const { return {address + index * bytes}; }

  /// By one thread, which then calls `publish_barriers` before the block or cluster synchronises.
  __device__ __forceinline__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  /// Arrives, and keeps the phase open until bulk copies have delivered `count` more bytes.
  __device__ __forceinline__ void arrive_expecting(int count) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(count)
                 : "memory");
  }

  /// Arrives at the same barrier in block `rank` of the cluster, which must not have ended.
  __device__ __forceinline__ void arrive_at(unsigned rank) const {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address),
        "r"(rank)
        : "memory");
  }

  /// Waits for the end of the phase whose number has this parity. A fresh barrier lets parity 1 pass.
  __device__ __forceinline__ void wait(unsigned parity) const {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// The barriers of `Stages` buffers that a producer fills in turn. Use number `n` takes buffer `stage(n)`.
template <unsigned Stages>
struct Ring {
  static constexpr int bytes = 2 * Stages * Barrier::bytes;

  Barrier first;

  __device__ __forceinline__ static unsigned stage(unsigned n) { return n % Stages; }
  __device__ __forceinline__ Barrier full(unsigned n) const { return first[stage(n)]; }
  __device__ __forceinline__ Barrier empty(unsigned n) const { return first[Stages + stage(n)]; }

  __device__ __forceinline__ void init(int producers, int consumers) const {
    for (unsigned n = 0; n < Stages; ++n) {
      full(n).init(producers);
      empty(n).init(consumers);
    }
  }

  __device__ __forceinline__ void wait_full(unsigned n) const { full(n).wait(n / Stages % 2); }
  __device__ __forceinline__ void wait_empty(unsigned n) const { empty(n).wait((n / Stages + 1) % 2); }

  /// One arrival for each lane. Lanes that read the stage themselves need this for compute-sanitizer's
  /// racecheck, which does not see that one can speak for its warp.
  __device__ __forceinline__ void release_by_lane(unsigned n) const { empty(n).arrive(); }

  /// One arrival for the whole warp, in each block of the cluster.
  template <int Cluster = 1>
  __device__ __forceinline__ void release(unsigned n) const {
    __syncwarp();
    if constexpr (Cluster == 1) {
      if (lane_index() == 0) empty(n).arrive();
    } else {
      if (lane_index() < Cluster) empty(n).arrive_at(lane_index());
    }
  }
};

// Hardware barriers 1 to 15 join some of a block's warps; `__syncthreads` uses number 0.

__device__ __forceinline__ void sync_named(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void arrive_named(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Joins the cluster's threads that have not ended.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// A whole warpgroup gives up or takes registers. The kernel needs `__launch_bounds__(threads, 1)`.

template <int Count>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace sheaf::cuda
