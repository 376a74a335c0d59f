#pragma once

#include <memory>
#include <string>

#include "core/arena.hpp"

namespace sheaf {

/// What a collective takes of a GPU at most, and what GEMMs that run beside one leave free.
inline constexpr int message_multiprocessors = 16;

/// What all fused operations of a backend have in common.
///
/// An operation is made once for a shape, and serves every layer of that shape. Its calls only enqueue
/// work on the backend's device. After one warm-up call they allocate nothing, wait for nothing and read
/// nothing back, so they can be captured. Results repeat bit for bit, and do not depend on what the
/// outputs or the workspace held before. Unused rows of inputs hold zeros, and so must those of outputs.
///
/// The gradient of a frozen weight is absent: an empty `Matrix` or a null pointer, each on its own. No GEMM
/// runs for it, and the other results keep their bits.
class Operation {
 public:
  virtual ~Operation() = default;

  /// For the log: the backend and the kernels that run, such as "cuda (cuDNN forward, own backward)".
  virtual std::string name() const = 0;
  /// Memory that a forward call fills for the backward call with the same arguments.
  virtual Index saved_bytes() const = 0;
  /// Memory that need not outlast one call.
  virtual Index scratch_bytes() const = 0;
  /// A shape that allows fp8 still runs in bf16 where fp8 cannot take it or would not gain.
  virtual bool runs_in_fp8() const { return false; }
};

/// Both blocks are aligned for an `Arena`.
struct Workspace {
  void* saved = nullptr;
  void* scratch = nullptr;
};

/// A backend's answer for a shape: an operation, or the reason why it has none.
template <class Op>
struct Offer {
  std::unique_ptr<Op> operation;
  std::string reason;
};

}  // namespace sheaf
