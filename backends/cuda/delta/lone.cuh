#pragma once

#include "cuda/delta/pass.hpp"

// A document is lone if its scans would run on long after the others', with most of the GPU idle. The length
// of a step then matters more than memory traffic, so kernels of their own take its gated norm off the scans.

namespace sheaf::cuda::delta {

/// If a rank is lone, so are those before it.
__device__ __forceinline__ bool is_lone(const Pass& pass, int rank) {
  if (rank >= pass.lone_ranks || rank >= pass.table.slots) return false;
  const Document* documents = pass.saved.documents;
  const Index steps = documents[rank].chunks();
  const Index others = pass.lone_ranks < pass.table.slots ? documents[pass.lone_ranks].chunks() : 0;
  const Index all = pass.chunk_head(pass.table.first_chunk[pass.table.slots], 0);
  // It outlasts both the documents that cannot be lone, and a multiprocessor's even share of all steps.
  return 4 * steps > 5 * others && steps * pass.multiprocessors > all;
}

SHEAF_INLINE int lone_blocks(const Pass& pass) {
  return pass.lone_ranks > 0 ? 2 * pass.stretches * pass.key_heads() : 0;
}

/// A block's share of the gradient of the norm's weights. `scan_backward` adds it to its own before
/// `chunk_backward` needs this memory.
__device__ __forceinline__ float* lone_share(const Pass& pass, int block) {
  return reinterpret_cast<float*>(pass.scratch.states) + block * pass.shape.value_size;
}

}  // namespace sheaf::cuda::delta
