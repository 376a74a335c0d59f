#pragma once

#include "cuda/attention/cudnn.hpp"
#include "cuda/attention/layout.hpp"
#include "cuda/blackwell/grouped.hpp"
#include "cuda/experts/layout.hpp"
#include "cuda/fp8/codes.hpp"
#include "cuda/head/layout.hpp"

namespace sheaf::cuda::blackwell {

/// Beyond what its front end lays out, cuDNN's engines may take this much.
inline constexpr Index cudnn_spare_bytes = Index{32} << 20;

struct AttentionScratch {
  /// Without gaps, since cuDNN's buffers for grouped heads take their strides.
  Matrix k_grad;
  Matrix v_grad;
  attention::CudnnScratch cudnn;

  /// For each row and query head, cuDNN may keep all three gradients and δ in fp32.
  AttentionScratch(Arena& arena, const AttentionShape& shape, Index spare_bytes)
      : k_grad(arena.matrix(DType::bf16, shape.key_rows, shape.kv_heads * shape.head_size)),
        v_grad(arena.matrix(DType::bf16, shape.key_rows, k_grad.cols)),
        cudnn(arena, shape,
              spare_bytes + round_up(shape.query_rows, attention::block_rows) * shape.query_heads *
                                (3 * shape.head_size + 1) * size_of(DType::f32)) {}
};

inline Footprint footprint(const Context& context, const AttentionShape& shape,
                           Index spare_bytes = cudnn_spare_bytes) {
  Footprint needs = attention::footprint(context, shape);
  Arena arena;
  const AttentionScratch scratch(arena, shape, spare_bytes);
  needs.scratch_bytes = std::max(needs.scratch_bytes, arena.peak());
  return needs;
}

/// A weight's gradient sums over whole groups of 16 bytes.
inline constexpr Index slot_alignment = 8;

struct ExpertsBuffers {
  Matrix projections;  ///< saved: [slots, 2 × width], the gate first
  Matrix wide;         ///< [slots, hidden]: gathered rows, and then the results that go back to rows
  Matrix narrow;       ///< [slots, width]: the activations, or their gradient
  Matrix projection_grads;
  void* workspace;

  ExpertsBuffers(Arena& saved, Arena& scratch, const Context& context, const ExpertsShape& shape, Index slots)
      : projections(saved.matrix(DType::bf16, slots, 2 * shape.width)),
        wide(scratch.matrix(DType::bf16, slots, shape.hidden)),
        narrow(scratch.matrix(DType::bf16, slots, shape.width)),
        projection_grads(scratch.matrix(DType::bf16, slots, 2 * shape.width)),
        workspace(scratch.take<std::byte>(grouped_workspace_bytes(shape.experts, context.multiprocessors))) {}
};

inline Index slots_for(const ExpertsShape& shape) {
  return Dispatch::capacity(shape.rows, shape.top_k, shape.experts, slot_alignment);
}

/// It takes the shapes that the fused kernels take.
inline Footprint footprint(const Context& context, const ExpertsShape& shape) {
  Arena saved;
  Arena scratch;
  const ExpertsBuffers buffers(saved, scratch, context, shape, slots_for(shape));
  return {experts::footprint(context, shape, {Instruction::mma_sync}).objection, saved.peak(), scratch.peak(),
          false, slot_alignment};
}

struct HeadScratch {
  fp8::Copies weight;
  fp8::Copies x;
  fp8::Copies scaled_x;  ///< times the rows' misses, which a sum over the rows cannot apply afterwards
  fp8::Copies d_logits;  ///< divided by them
  Matrix logits;         ///< with columns in eights; those past the vocabulary hold anything
  Matrix x_sums;
  float* misses;
  float* inverses;

  HeadScratch(Arena& arena, const HeadShape& shape, Index rows) {
    using fp8::Format;
    const Index tokens = round_up(shape.vocabulary, 8);
    // First, so that it stays in place from one chunk to the next.
    weight = fp8::Copies::lay_out(Format::e4m3, tokens, shape.hidden, &arena, &arena);
    x = fp8::Copies::lay_out(Format::e4m3, rows, shape.hidden, &arena, nullptr);
    scaled_x = fp8::Copies::lay_out(Format::e4m3, rows, shape.hidden, nullptr, &arena);
    d_logits = fp8::Copies::lay_out(Format::e5m2, rows, shape.vocabulary, &arena, &arena);
    logits = arena.matrix(DType::bf16, rows, tokens);
    x_sums = arena.matrix(DType::f32, rows, shape.hidden);
    misses = arena.take<float>(rows);
    inverses = arena.take<float>(rows);
  }
};

/// Of the head in fp8.
inline Footprint footprint(const Context& context, const HeadShape& shape) {
  Footprint needs = head::footprint<HeadScratch>(context, shape);
  needs.runs_in_fp8 = true;
  return needs;
}

}  // namespace sheaf::cuda::blackwell
