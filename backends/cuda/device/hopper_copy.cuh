#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/device/hopper_barrier.cuh"

// Bulk copies by the tensor memory accelerator (TMA), on Hopper and on Blackwell. One thread issues each.
// A map comes from "cuda/device/hopper_map.hpp", and lies in a `const __grid_constant__` kernel parameter.

namespace sheaf::cuda {

/// Loads the box at (`x`, `y`, `z`). What lies outside the tensor arrives as zeros, and counts as bytes.
__device__ __forceinline__ void load_box(std::uint32_t to, const CUtensorMap& map, int x, int y, int z,
                                         Barrier full) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(full.address)
      : "memory");
}

/// Brings the box into L2.
__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(x), "r"(y),
               "r"(z));
}

// For each lane, the 128 bytes around an address.
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

/// Loads a box into every block of the cluster, at the same address and barrier.
template <int Cluster>
__device__ __forceinline__ void broadcast_box(std::uint32_t to, const CUtensorMap& map, int x, int y, int z,
                                              Barrier full) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(full.address), "h"(std::uint16_t{(1U << Cluster) - 1})
      : "memory");
}

/// Loads consecutive bytes. Both addresses and the count are multiples of 16.
__device__ __forceinline__ void load_bytes(std::uint32_t to, const void* from, int count, Barrier full) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
      "l"(from), "r"(count), "r"(full.address)
      : "memory");
}

/// The same for bytes that nobody reads again, which the L2 cache should drop first.
__device__ __forceinline__ void load_bytes_once(std::uint32_t to, const void* from, int count, Barrier full) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], policy; }" ::"r"(to),
      "l"(from), "r"(count), "r"(full.address)
      : "memory");
}

/// Each thread calls this between its ordinary stores to shared memory and the barrier after which a bulk
/// copy or `wgmma` reads them.
__device__ __forceinline__ void publish_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Stores the part of the box that lies inside the tensor.
__device__ __forceinline__ void store_box(const CUtensorMap& map, int x, int y, int z, std::uint32_t from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
               "r"(x), "r"(y), "r"(z), "r"(from)
               : "memory");
}

/// Closes this thread's current group of bulk stores.
__device__ __forceinline__ void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until at most `Pending` of this thread's groups still read shared memory.
template <int Pending = 0>
__device__ __forceinline__ void wait_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace sheaf::cuda
