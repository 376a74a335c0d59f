#pragma once

#include "backend/experts.hpp"
#include "check/rig.hpp"
#include "core/index_range.hpp"

namespace sheaf::check {

/// A call's routing and inputs on the host.
struct ExpertsProblem {
  ExpertsShape shape;
  std::vector<Piece> pieces;
  std::vector<std::int32_t> choices;  ///< [rows, top_k]
  std::vector<float> probs;           ///< [rows, top_k]
  std::vector<float> x;
  std::vector<float> gate_up;
  std::vector<float> down;
  std::vector<float> out;  ///< before the call
  std::vector<float> out_grad;
  // If the shape has biases. That of `down` leaves outputs out at both ends, as a tensor rank's does.
  std::vector<float> gate_up_bias;
  std::vector<float> down_bias;
  IndexRange biased;

  /// Draws everything, with zeros in unused rows. Each row picks experts in proportion to `appeal`.
  ExpertsProblem(const ExpertsShape& sizes, std::vector<Piece> documents, const std::vector<float>& appeal,
                 std::uint64_t seed = 1);
};

struct ExpertsResults {
  std::vector<float> out;
  std::vector<float> x_grad;
  std::vector<float> share_grad;  ///< [rows, top_k]; zero for unused rows
  std::vector<float> gate_up_grad;
  std::vector<float> down_grad;
  std::vector<float> gate_up_bias_grad;
  std::vector<float> down_bias_grad;
};

/// Rounding to bf16 has a relative error of about 1.7e-3. A result goes through up to six such roundings, and
/// so may the one that it is compared with.
constexpr double experts_bound(DType type) { return type == DType::f32 ? 1e-5 : 8e-3; }

/// The longest chain has both gradient GEMMs, and the errors of gate and of up.
inline double fp8_experts_bound() { return std::sqrt(2) * std::hypot(fp8_forward_error, fp8_gradient_error); }

/// A problem on the device. Outputs and workspace start as NaN.
class ExpertsRun {
 public:
  ExpertsRun(const Device& device, Experts& experts, const ExpertsProblem& problem);

  void load(const ExpertsProblem& problem) const;
  /// Zeros in the gradients and the workspace.
  void clear() const;
  /// Both passes. Others use the scratch memory between them, and leave `litter` there.
  void enqueue(std::uint8_t litter = 0xff) const;
  ExpertsResults results() const;
  std::vector<Tensor> tensors() const;

  ExpertsArgs args;
  ExpertsGrads grads;

 private:
  Experts& experts_;
  Rig rig_;
  PieceTable table_;
};

}  // namespace sheaf::check
