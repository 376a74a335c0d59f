#pragma once

#include <functional>
#include <memory>
#include <string>

#include "backend/attention.hpp"
#include "backend/delta.hpp"
#include "backend/epilogue.hpp"
#include "backend/experts.hpp"
#include "backend/fp8_linear.hpp"
#include "backend/gemm.hpp"
#include "backend/head.hpp"
#include "core/device.hpp"

namespace sheaf {

/// Recorded device work.
class Graph {
 public:
  virtual ~Graph() = default;
  virtual void replay() = 0;
};

/// A point in the device's queue, for timing and for waiting on part of the queue.
class Marker {
 public:
  virtual ~Marker() = default;
  virtual void record() = 0;
  /// Blocks until the device has reached the last `record`.
  virtual void wait() = 0;
  /// Whether the device stamps the time. If the host does, it is right only if `wait` comes before any
  /// further work.
  virtual bool is_timed_by_device() const = 0;
  /// Both markers have been reached, and come from one backend.
  virtual double seconds_since(const Marker& earlier) const = 0;
};

struct Hardware {
  std::string name;
  Index memory_bytes = 0;  ///< all that the device has, not what is free now; 0 if unknown
  bool fast_bf16 = false;
  bool fp8 = false;               ///< whether the backend has fp8 GEMMs here
  bool failed_self_test = false;  ///< the backend does without a path here, which `name` tells
};

/// The operations that need tensor cores, and graph capture.
class Backend {
 public:
  explicit Backend(const Device& device) : device_(device) {}
  virtual ~Backend() = default;

  const Device& device() const { return device_; }

  virtual std::string name() const = 0;
  virtual Hardware hardware() const = 0;

  /// Follows the rules of an `Operation` once it has seen a GEMM of the same sizes.
  virtual void multiply(const Gemm& gemm) = 0;
  /// Returns false, and does nothing, if the backend has no such GEMM.
  virtual bool multiply_fused(const Gemm& /*gemm*/, const Epilogue& /*epilogue*/) { return false; }

  // Making an operation is cheap and takes no large memory, so that a run can be planned first.
  virtual Offer<Attention> attention(const AttentionShape& shape) = 0;
  virtual Offer<DeltaMixer> delta_mixer(const DeltaShape& shape) = 0;
  virtual Offer<Experts> experts(const ExpertsShape& shape) = 0;
  virtual Offer<Head> head(const HeadShape& shape) = 0;
  /// Also declines a shape that would run no faster than through `multiply`.
  virtual Offer<Fp8Linear> fp8_linear(const LinearShape& /*shape*/) { return {nullptr, "it has no fp8"}; }

  // A frozen weight whose operation runs in fp8 is cast once, to codes in the backend's own layout.
  virtual Index fp8_bytes(Index /*rows*/, Index /*cols*/) const { return 0; }
  virtual void hold_in_fp8(const Matrix& /*weight*/, void* /*codes*/) {}

  virtual std::unique_ptr<Marker> marker() = 0;

  virtual bool can_capture() const { return false; }
  /// Records the work that `enqueue` issues, without running it.
  virtual std::unique_ptr<Graph> capture(const std::function<void()>& /*enqueue*/) { return nullptr; }

 private:
  const Device& device_;
};

}  // namespace sheaf
