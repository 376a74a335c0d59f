#pragma once

#include "backend/head.hpp"
#include "check/rig.hpp"

namespace sheaf::check {

/// A call's inputs on the host.
struct HeadProblem {
  static constexpr float scale = 0.375F;  ///< of the loss

  HeadShape shape;
  std::vector<float> x;
  std::vector<float> weight;
  std::vector<std::int32_t> targets;

  /// Every seventh row has no target. The first and the last token are targets too.
  explicit HeadProblem(const HeadShape& sizes, std::uint64_t seed = 1);
};

struct HeadResults {
  std::vector<float> losses;
  std::vector<float> x_grad;
  std::vector<float> weight_grad;
};

/// Rounding to bf16 has a relative error of about 1.7e-3. It hits logits of a few units, their gradient and
/// the result, on both sides of a comparison.
constexpr double head_bound(DType type) { return type == DType::f32 ? 1e-5 : 8e-3; }

/// A problem on the device. Outputs and workspace start as NaN.
class HeadRun {
 public:
  HeadRun(const Device& device, Head& head, const HeadProblem& problem);

  void load(const HeadProblem& problem) const;
  /// Zeros in the outputs and the workspace.
  void clear() const;
  std::vector<float> losses_alone() const;
  void enqueue() const { head_.forward_backward(args, grads); }
  HeadResults results() const;
  /// Also runs the pass that gives only the losses.
  std::vector<Tensor> tensors() const;

  HeadArgs args;
  HeadGrads grads;

 private:
  Head& head_;
  Rig rig_;
  std::int32_t* targets_;
  Matrix losses_;
};

}  // namespace sheaf::check
