#pragma once

#include "backend/delta.hpp"
#include "check/rig.hpp"

namespace sheaf::check {

/// The mixer's inputs, or their gradients.
struct DeltaValues {
  std::vector<float> projected;
  std::vector<float> conv;
  std::vector<float> a_log;
  std::vector<float> dt_bias;
  std::vector<float> norm;
};

/// A call's table and inputs on the host, with zeros in unused rows.
struct DeltaProblem {
  DeltaShape shape;
  std::vector<Piece> pieces;
  DeltaValues inputs;
  std::vector<float> d_out;

  /// Sets the shape's bounds, and draws the inputs. A row loses about exp(`a_log`) of the state's logarithm.
  DeltaProblem(const DeltaShape& heads, std::vector<Piece> documents, float a_log = -4);
};

struct DeltaResult {
  std::vector<float> out;
  DeltaValues grads;
};

/// The projection's gradient is cut up, or its few gate columns would vanish in the norm of the rest.
std::vector<Tensor> tensors_of(const DeltaShape& shape, const DeltaResult& result);

/// A gradient passes through about ten roundings to bf16, each of up to 0.4%.
constexpr double delta_bound(DType type) { return type == DType::f32 ? 1e-4 : 2e-2; }

/// A problem on the device. Outputs and workspace start as NaN.
class DeltaRun {
 public:
  DeltaRun(const Device& device, DeltaMixer& mixer, const DeltaProblem& problem);

  /// Leaves the parameters as they are.
  void load(const DeltaProblem& problem) const;
  /// Zeros in the workspace, and in the outputs that have rows.
  void clear() const;
  /// Both passes. Others use the scratch memory between them.
  void enqueue() const;
  DeltaResult result() const;
  std::vector<Tensor> tensors() const { return tensors_of(shape_, result()); }

  DeltaArgs args;
  DeltaGrads grads;

 private:
  DeltaMixer& mixer_;
  DeltaShape shape_;
  Rig rig_;
};

}  // namespace sheaf::check
