// The memory that the cuda backend asks for. No GPU is needed, and no CUDA.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "cuda/attention/layout.hpp"

namespace sheaf::cuda {

TEST_CASE("the buffers of attention's backward pass fit in the scratch that it asked for") {
  const Context hopper{.multiprocessors = 132, .compute_capability = 90};
  const bool causal = GENERATE(true, false);
  const Index rows = GENERATE(128, 5000, 32768, 65536);
  const Index longest = GENERATE_COPY(Index{128}, Index{256}, rows);
  const Index slots = GENERATE_COPY(Index{1}, ceil_div(rows, longest), Index{600});
  CAPTURE(causal, rows, longest, slots);

  const AttentionShape shape{DType::bf16, 64, 8, 128, causal, rows, rows, slots, slots, longest};
  const attention::Layout layout(hopper, shape, attention::default_score_bytes(shape));
  for (const bool whole_documents : {true, false}) {
    Arena arena;
    layout.lay_out_backward(arena, shape, layout.rounds_for(shape, whole_documents));
    CHECK(arena.peak() <= layout.scratch_bytes());
  }
}

}  // namespace sheaf::cuda
