#include <algorithm>

#include "cuda/head/kernels.hpp"

namespace sheaf::cuda::head {

Index chunk_rows_for(const HeadShape& shape, Index chunk_bytes) {
  constexpr Index unit = 2 * gemm::tile_rows;
  constexpr Index enough = 16384;
  const Index most =
      std::clamp(chunk_bytes / (shape.vocabulary * size_of(shape.type)) / unit * unit, unit, enough);
  const Index rows = std::max(shape.rows, Index{1});
  return round_up(ceil_div(rows, ceil_div(rows, most)), unit);
}

Chunk lay_out_chunk(Arena& arena, const HeadShape& shape, Index rows) {
  Chunk chunk;
  // Whole cache lines for each row of a box.
  chunk.powers =
      arena.matrix(DType::bf16, rows, round_up(shape.vocabulary, gemm::panel)).col_range(0, shape.vocabulary);
  chunk.parts = arena.matrix(DType::f32, ceil_div(shape.vocabulary, gemm::tile_cols), rows);
  chunk.target_logits = arena.take<float>(rows);
  chunk.references = arena.take<float>(rows);
  chunk.others = arena.take<float>(rows);
  chunk.control = arena.take<Control>(1);
  return chunk;
}

void point_at(Chunk& chunk, const HeadArgs& args, Index first) {
  gemm::require_aligned(args.x, "the head's input");
  gemm::require_aligned(args.weight, "the head's weight");
  chunk.x = args.x.row_range(first, chunk.powers.rows);
  chunk.weight = args.weight;
  chunk.targets = args.targets + first;
}

void take_softmax(const Context& context, gemm::Instruction instruction, const Chunk& chunk) {
  const auto launch = [&](int product) {
    return gemm::Launch{context, instruction, chunk.control->counters + product};
  };
  find_target_logits(context, chunk);
  exponentiate(launch(0), chunk, Round::first);
  sum_parts(context, chunk, Round::first);
  // These four return at once unless a row has overflowed.
  find_maxima(launch(1), chunk);
  raise_references(context, chunk);
  exponentiate(launch(2), chunk, Round::repair);
  sum_parts(context, chunk, Round::repair);
}

void prepare_grads(const Context& context, const HeadArgs& args, const HeadGrads& grads) {
  gemm::require_aligned(grads.x, "the gradient of the head's input");
  if (args.x.rows > 0 || grads.accumulate) return;
  const Matrix& grad = grads.weight;
  check(cudaMemset2DAsync(grad.data, grad.stride * sizeof(float), 0, grad.cols * sizeof(float), grad.rows,
                          context.stream),
        "clearing the head's gradient");
}

}  // namespace sheaf::cuda::head
