#pragma once

#include <memory>

#include "cuda/attention/kernels.hpp"

namespace sheaf::cuda::attention {

/// The forward pass by cuDNN's flash attention on ragged rows. It leaves unused rows as they are.
class CudnnForward {
 public:
  CudnnForward();
  CudnnForward(const CudnnForward&) = delete;
  CudnnForward& operator=(const CudnnForward&) = delete;
  ~CudnnForward();

  static bool takes(const AttentionShape& shape);
  /// Its documents are whole: queries and keys have one table.
  static bool takes(const AttentionArgs& args) { return args.queries.pieces == args.keys.pieces; }
  static Index scratch_bytes(const AttentionShape& shape);

  /// The first call with each set of strides builds a plan, which then serves every table.
  void run(const Call& call);

 private:
  struct Plans;
  std::unique_ptr<Plans> plans_;
};

/// A piece table in cuDNN's form.
struct RaggedTable {
  static constexpr int tensors = 5;  ///< q, k, v, out and the log sums

  int slots = 0;
  Index strides[tensors] = {};
  std::int32_t* lengths = nullptr;  ///< [slots]
  Index* offsets[tensors] = {};     ///< each [slots + 1], in elements
};

void fill_ragged_table(cudaStream_t stream, const PieceTable& table, const RaggedTable& ragged);

}  // namespace sheaf::cuda::attention
