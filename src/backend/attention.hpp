#pragma once

#include <cmath>

#include "backend/operation.hpp"
#include "core/key_index.hpp"
#include "core/pieces.hpp"

namespace sheaf {

struct AttentionShape {
  DType type = DType::f32;
  Index query_heads = 0;
  Index kv_heads = 0;  ///< consecutive query heads share one
  Index head_size = 0;
  bool causal = true;
  // Upper bounds for the tables of a call.
  Index query_rows = 0;
  Index key_rows = 0;
  Index query_slots = 0;
  Index key_slots = 0;
  Index longest = 0;
  float scale = 0;     ///< of the scores: positive, or 0 for 1 / √head_size
  Index window = 0;    ///< when causal: a query sees only so many keys, its own among them; 0 for all
  bool sinks = false;  ///< each query head has a logit that joins only the softmax's denominator
  KeyIndex index;      ///< for causal attention without a window

  float softmax_scale() const { return scale != 0 ? scale : 1.0F / std::sqrt(static_cast<float>(head_size)); }
  bool operator==(const AttentionShape&) const = default;
};

/// Matrices are [rows, heads × head_size], and may be column ranges of wider ones.
///
/// A query piece attends to the whole document `keys.pieces[piece.document]`. When causal, its row `i`
/// sees that document's rows 0 to `piece.offset + i`, or the last `window` of them. On one rank both tables
/// are the same. Queries with twice the keys' slots are a context rank's: 2d and 2d + 1 are document d's.
struct AttentionArgs {
  PieceTable queries;
  PieceTable keys;
  Matrix q;
  Matrix k;
  Matrix v;
  Matrix out;  ///< written by `forward`, read by `backward`
  Workspace workspace;
  const float* sinks = nullptr;  ///< [query_heads], if the shape has them
  // For `forward`, if the shape has an index.
  Matrix index_queries;  ///< [rows, its heads × its head size]
  Matrix index_keys;     ///< a row for each block; see `KeyIndex::first_block`
};

struct AttentionGrads {
  Matrix out;  ///< the input of `backward`; the others are overwritten
  Matrix q;
  Matrix k;
  Matrix v;
  Matrix sinks;  ///< fp32 [rows, query_heads]: each row's term
};

/// softmax(scale × q · kᵀ) · v within each document.
class Attention : public Operation {
 public:
  virtual void forward(const AttentionArgs& args) = 0;
  virtual void backward(const AttentionArgs& args, const AttentionGrads& grads) = 0;
};

}  // namespace sheaf
