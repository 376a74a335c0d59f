#pragma once

#include <memory>

#include "cuda/attention/kernels.hpp"

// cuDNN pairs each run of queries with keys of its own. A context rank has two pieces of each document, which
// share their keys, so it calls cuDNN in two turns: for the first pieces, and for the second. A causal piece
// gets its document's keys up to its own end, and a mask that ends at the bottom right.

namespace sheaf::cuda::attention {

/// 0 if the shape is neither of whole documents nor a context rank's.
inline int turns_of(const AttentionShape& shape) {
  if (shape.query_slots == 2 * shape.key_slots) return 2;
  return shape.query_rows == shape.key_rows && shape.query_slots == shape.key_slots ? 1 : 0;
}

/// One turn's pieces in cuDNN's form.
struct RaggedTable {
  /// Where each piece starts in one matrix.
  struct Offsets {
    Index* list = nullptr;  ///< [slots + 1], in elements
    Index stride = 0;
    bool of_keys = false;
  };

  int slots = 0;
  int turns = 1;
  bool causal = true;
  std::int32_t* query_lengths = nullptr;  ///< [slots]
  std::int32_t* key_lengths = nullptr;    ///< [slots]
  Offsets offsets[9];                     ///< of q, k, v, out, the lse, and the first four's gradients

  RaggedTable(Arena& arena, const AttentionShape& shape)
      : slots(static_cast<int>(shape.key_slots)),
        turns(turns_of(shape)),
        causal(shape.causal),
        query_lengths(arena.take<std::int32_t>(slots)),
        key_lengths(arena.take<std::int32_t>(slots)) {
    for (Offsets& matrix : offsets) matrix.list = arena.take<Index>(slots + 1);
  }
};

void fill_ragged_table(const Context& context, const AttentionArgs& args, const RaggedTable& ragged,
                       int turn);

/// Adds the rows of `from` that the turn's queries saw to `to`, which starts from zero in the first turn.
void add_key_gradient(const Context& context, const PieceTable& keys, const RaggedTable& ragged, int turn,
                      const Matrix& from, const Matrix& to);

struct CudnnScratch {
  RaggedTable table;
  /// Of one turn, and without gaps, since cuDNN's buffers for grouped heads take their strides.
  Matrix k_grad;
  Matrix v_grad;
  Index workspace_bytes;  ///< its exact need is known only once a plan is built
  void* workspace;        ///< lies last

  static CudnnScratch for_forward(Arena& arena, const AttentionShape& shape) { return {arena, shape, 0, 0}; }

  /// For each row and query head, cuDNN may keep all three gradients and δ in fp32.
  static CudnnScratch for_backward(Arena& arena, const AttentionShape& shape, Index spare_bytes) {
    const Index values = round_up(shape.query_rows, block_rows) * (shape.head_size + 1) +
                         round_up(shape.key_rows, block_rows) * 2 * shape.head_size;
    return {arena, shape, shape.key_rows, spare_bytes + values * shape.query_heads * size_of(DType::f32)};
  }

 private:
  /// cuDNN keeps a few tensor maps for each slot.
  CudnnScratch(Arena& arena, const AttentionShape& shape, Index grad_rows, Index more_bytes)
      : table(arena, shape),
        k_grad(arena.matrix(DType::bf16, grad_rows, shape.kv_heads * shape.head_size)),
        v_grad(arena.matrix(DType::bf16, grad_rows, k_grad.cols)),
        workspace_bytes((Index{1} << 20) + shape.key_slots * 4096 + more_bytes),
        workspace(arena.take<std::byte>(workspace_bytes)) {}
};

/// cuDNN's flash attention on ragged rows. It leaves unused query rows as they are. The first call with each
/// set of strides builds a plan, which then serves every table.
class Cudnn {
 public:
  Cudnn(const Context& context, const AttentionShape& shape);
  ~Cudnn();

  /// The loaded library's, or an earlier one if the front end of this build cannot use all of that.
  static int version();
  /// Whether the call's tables are of the shape's kind.
  bool takes(const AttentionArgs& args) const;

  void forward(const AttentionArgs& args, CudnnScratch scratch);
  /// By the algorithm that repeats bit for bit. Throws if that needs more workspace.
  void backward(const AttentionArgs& args, const AttentionGrads& grads, CudnnScratch scratch);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace sheaf::cuda::attention
