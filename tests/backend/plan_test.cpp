// Which kernels the cuda backend chooses, and their memory. No GPU is needed, and no CUDA.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "backend/projection.hpp"
#include "cuda/planner.hpp"

namespace sheaf::cuda {
namespace {

using Catch::Matchers::ContainsSubstring;

constexpr Gpu hopper = Gpu::with_current_libraries(90, 132);
constexpr Gpu workstation = Gpu::with_current_libraries(120, 188);

Gpu any_blackwell() { return Gpu::with_current_libraries(GENERATE(100, 103), 152); }

AttentionShape heads_of(Index size, Index rows = 8192) {
  return {DType::bf16, 16, 2, size, true, rows, rows, 32, 32, rows};
}

/// Empty if the plan declines.
std::string path_for(const Gpu& gpu, const auto& shape) { return plan_for(gpu, shape).name; }

}  // namespace

TEST_CASE("attention goes to cuDNN on Blackwell, for the passes that it has") {
  const Gpu blackwell = any_blackwell();
  for (const Index size : {64, 80, 128, 256}) CHECK(path_for(blackwell, heads_of(size)) == "cuda (cuDNN)");
  CHECK(path_for(blackwell, heads_of(72)) == "cuda (cuDNN forward, mma.sync backward)");
  CHECK(path_for(blackwell, heads_of(192)) == "cuda (mma.sync)");
  CHECK(path_for(hopper, heads_of(128)) == "cuda (wgmma)");
  CHECK(path_for(workstation, heads_of(128)) == "cuda (cuDNN forward, mma.sync backward)");

  AttentionShape sharded = heads_of(256);
  sharded.query_rows /= 2;
  CHECK(path_for(blackwell, sharded) == "cuda (mma.sync)");
  sharded.query_slots *= 2;  // as a context rank has
  CHECK(path_for(blackwell, sharded) == "cuda (cuDNN)");
}

TEST_CASE("attention's memory grows with the rows, also with an index and a slot for every 16") {
  const auto [index, pieces] =
      GENERATE(table<KeyIndex, Index>({{KeyIndex{}, 1}, {{4, 256, 4, 512}, 1}, {{4, 256, 4, 512}, 2}}));
  const auto plan = [&, index = index, pieces = pieces](Index rows) {
    AttentionShape shape = heads_of(256, rows);
    shape.query_rows /= pieces;
    shape.key_slots = rows / 16;
    shape.query_slots = pieces * shape.key_slots;
    shape.index = index;
    return plan_for(hopper, shape);
  };
  const Plan shorter = plan(1 << 16);
  const Plan longer = plan(1 << 20);
  CHECK(longer.saved_bytes <= 16 * shorter.saved_bytes);
  CHECK(longer.scratch_bytes <= 16 * shorter.scratch_bytes + (1 << 20));
}

TEST_CASE("an older cuDNN gets less of attention") {
  const auto with_cudnn = [](int version) { return path_for(Gpu{103, 152, version}, heads_of(128)); };
  CHECK(path_for(Gpu{103, 152, 92401}, heads_of(256)) == "cuda (cuDNN forward, mma.sync backward)");
  CHECK(with_cudnn(91801) == "cuda (cuDNN)");
  CHECK(with_cudnn(91800) == "cuda (cuDNN forward, mma.sync backward)");
  CHECK(with_cudnn(91100) == "cuda (cuDNN forward, mma.sync backward)");
  CHECK(with_cudnn(91002) == "cuda (mma.sync)");
}

TEST_CASE("experts go to CUTLASS on Blackwell, if the build has its kernels") {
  Gpu blackwell = any_blackwell();
  const ExpertsShape shape{DType::bf16, 64, 8, 2048, 512, 65536, GENERATE(false, true)};
  const auto runs = [&](const Gpu& gpu) {
    const Plan plan = plan_for(gpu, shape);
    return std::pair(plan.path, plan.fp8);
  };
  CHECK(runs(blackwell) == std::pair(Path::library, false));
  CHECK(runs(hopper) == std::pair(Path::own, shape.fp8));
  CHECK(runs(workstation) == std::pair(Path::own, shape.fp8));
  blackwell.cutlass_target = 0;
  CHECK(runs(blackwell) == std::pair(Path::own, shape.fp8));
}

TEST_CASE("fp8 is MXFP8 on Blackwell, for weights that train") {
  const auto backend = project_backend("cuda", {"GB300", 0, 103, 152});
  const auto linear = [&](const LinearShape& shape) { return backend->fp8_linear(shape).operation->name(); };
  CHECK(linear({2048, 12352, 16384}) == "cuda (MXFP8)");
  CHECK(linear({2048, 12344, 16384}) == "cuda (fp8)");
  CHECK(linear({2048, 12352, 16384, true}) == "cuda (fp8, held so)");
  CHECK_FALSE(backend->fp8_linear({512, 512, 16384}).operation);

  const auto experts = [&](Index width, Index rows, bool fp8) {
    return backend->experts({DType::bf16, 32, 8, 2048, width, rows, fp8}).operation->name();
  };
  CHECK(experts(512, 65536, true) == "cuda (MXFP8, CUTLASS grouped products)");
  for (const auto& name : {experts(512, 65536, false), experts(512, 2000, true), experts(528, 65536, true)})
    CHECK(name == "cuda (CUTLASS grouped products)");
}

TEST_CASE("experts stay in bf16 unless each has rows enough to repay its cast") {
  CHECK(path_for(hopper, ExpertsShape{DType::bf16, 64, 8, 2048, 512, 2048, true}) ==
        "cuda (fused grouped products, wgmma)");
}

TEST_CASE("the head is fused on Hopper, and goes to cuBLASLt on Blackwell") {
  const Gpu blackwell = any_blackwell();
  enum Kind : std::uint8_t { fused, fused_fp8, chunked, chunked_fp8 };
  const auto paths = [&](DType type, Index vocabulary, Index hidden, bool fp8) {
    const HeadShape shape{type, vocabulary, hidden, 8192, fp8};
    const auto kind = [&](const Gpu& gpu) {
      const Plan plan = plan_for(gpu, shape);
      if (!plan.objection.empty()) return chunked;
      return plan.path == Path::library ? chunked_fp8 : plan.fp8 ? fused_fp8 : fused;
    };
    return std::pair(kind(hopper), kind(blackwell));
  };
  CHECK(paths(DType::bf16, 248'320, 2048, false) == std::pair(fused, chunked));
  CHECK(paths(DType::bf16, 248'320, 2048, true) == std::pair(fused_fp8, chunked_fp8));
  CHECK(paths(DType::bf16, 248'320, 512, true) == std::pair(fused_fp8, chunked));
  CHECK(paths(DType::bf16, 259, 2048, true) == std::pair(fused, chunked));
  CHECK(paths(DType::bf16, 248'320, 2050, true) == std::pair(chunked, chunked));
  CHECK(paths(DType::f32, 248'320, 2048, false) == std::pair(chunked, chunked));
}

TEST_CASE("cuda declines attention with a reason", "[attention]") {
  AttentionShape fp32 = heads_of(128);
  fp32.type = DType::f32;
  CHECK_THAT(plan_for(hopper, fp32).objection, ContainsSubstring("fp32"));
  CHECK_THAT(plan_for(hopper, heads_of(20)).objection, ContainsSubstring("not 20"));
  CHECK_THAT(plan_for(hopper, heads_of(512)).objection, ContainsSubstring("not 512"));
  CHECK_THAT(plan_for(Gpu{80, 108}, heads_of(128)).objection, ContainsSubstring("not 8.0"));
}

TEST_CASE("cuda declines every fused operation before compute capability 9.0") {
  const auto needs_hopper = [](const auto& shape) {
    CHECK(plan_for(hopper, shape).objection.empty());
    CHECK_THAT(plan_for(Gpu{80, 108}, shape).objection, ContainsSubstring("compute capability 9.0"));
  };
  needs_hopper(heads_of(128));
  needs_hopper(DeltaShape{DType::bf16, 16, 32, 128, 128, 4, 1e-6F, 8192, 32});
  needs_hopper(ExpertsShape{DType::bf16, 64, 8, 2048, 512, 8192});
  needs_hopper(HeadShape{DType::bf16, 248'320, 2048, 8192});
}

TEST_CASE("cuda's attention needs memory in proportion to the rows", "[attention]") {
  const auto scratch = [](Index rows) { return plan_for(hopper, heads_of(256, rows)).scratch_bytes; };
  CHECK(scratch(262144) < scratch(65536) * 41 / 10);
}

TEST_CASE("the buffers of attention's backward pass fit in the scratch that it asked for") {
  const bool causal = GENERATE(true, false);
  const Index rows = GENERATE(128, 5000, 32768, 65536);
  const Index longest = GENERATE_COPY(Index{128}, Index{256}, rows);
  const Index slots = GENERATE_COPY(Index{1}, ceil_div(rows, longest), Index{600});
  CAPTURE(causal, rows, longest, slots);

  const AttentionShape shape{DType::bf16, 64, 8, 128, causal, rows, rows, slots, slots, longest};
  const attention::Layout layout(hopper, shape);
  for (const bool whole_documents : {true, false}) {
    Arena arena;
    layout.lay_out_backward(arena, shape, layout.rounds_for(shape, whole_documents));
    CHECK(arena.peak() <= plan_for(hopper, shape).scratch_bytes);
  }
}

}  // namespace sheaf::cuda
