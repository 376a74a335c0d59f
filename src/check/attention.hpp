#pragma once

#include "backend/attention.hpp"
#include "check/rig.hpp"

namespace sheaf::check {

/// A call's tables and inputs on the host, with zeros in unused rows.
struct AttentionProblem {
  AttentionShape shape;
  std::vector<Piece> queries;
  std::vector<Piece> keys;
  bool one_table = false;
  std::vector<float> q;
  std::vector<float> k;
  std::vector<float> v;
  std::vector<float> out_grad;
  std::vector<float> sinks;  ///< if the shape has them
  // If it has an index: small integers, whose scores are exact in any type and often tie.
  std::vector<float> index_queries;
  std::vector<float> index_keys;  ///< with a row for each key, which is more than the blocks need
};

// All take the heads from `shape`, set its bounds and draw the inputs.
AttentionProblem with_tables(const AttentionShape& shape, const std::vector<Piece>& queries, Index query_rows,
                             const std::vector<Piece>& keys, Index key_rows, std::uint64_t seed = 1);
AttentionProblem whole_documents(const AttentionShape& shape, const std::vector<Index>& lengths, Index gap,
                                 Index rows, std::uint64_t seed = 1);
/// The middle one of three context ranks: the second and the fifth sixth of each document.
AttentionProblem shard_of(const AttentionShape& shape, const std::vector<Index>& lengths, Index rows);

struct AttentionResults {
  std::vector<float> out;
  std::vector<float> q_grad;
  std::vector<float> k_grad;
  std::vector<float> v_grad;
  std::vector<float> sink_grads;  ///< of each row
};

/// Rounding to bf16 has a relative error of about 1.7e-3. A gradient goes through up to four such roundings,
/// and so may the result that it is compared with.
constexpr double attention_bound(DType type) { return type == DType::f32 ? 1e-5 : 6e-3; }

/// A problem on the device. Outputs and workspace start as NaN.
class AttentionRun {
 public:
  AttentionRun(const Device& device, Attention& attention, const AttentionProblem& problem);

  void load(const AttentionProblem& problem) const;
  /// Zeros in the outputs and the workspace.
  void clear() const;
  /// Both passes. Others use the scratch memory between them, and leave `litter` there.
  void enqueue(std::uint8_t litter = 0xff) const;
  AttentionResults results() const;
  std::vector<Tensor> tensors() const;

  AttentionArgs args;
  AttentionGrads grads;

 private:
  Attention& attention_;
  Rig rig_;
};

}  // namespace sheaf::check
