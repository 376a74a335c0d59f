// Which kernels the cuda backend chooses. No GPU is needed, and no CUDA.

#include "cuda/paths.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

namespace sheaf::cuda {
namespace {

constexpr Platform hopper = with_current_libraries(90);
constexpr Platform workstation = with_current_libraries(120);

Platform any_blackwell() { return with_current_libraries(GENERATE(100, 103)); }

AttentionShape heads_of(Index size) { return {DType::bf16, 16, 2, size, true, 8192, 8192, 32, 32, 8192}; }

}  // namespace

TEST_CASE("attention goes to cuDNN on Blackwell, for the passes that it has") {
  const Platform blackwell = any_blackwell();
  for (const Index size : {64, 80, 128}) CHECK(path_for(blackwell, heads_of(size)) == AttentionPath::cudnn);
  for (const Index size : {72, 256})
    CHECK(path_for(blackwell, heads_of(size)) == AttentionPath::cudnn_forward);
  CHECK(path_for(blackwell, heads_of(192)) == AttentionPath::own);
  CHECK(path_for(hopper, heads_of(128)) == AttentionPath::own);
  CHECK(path_for(workstation, heads_of(128)) == AttentionPath::cudnn_forward);

  AttentionShape sharded = heads_of(128);
  sharded.query_rows /= 2;
  CHECK(path_for(blackwell, sharded) == AttentionPath::own);
}

TEST_CASE("an older cuDNN gets less of attention") {
  const auto with_cudnn = [](int version) { return path_for({103, version, true}, heads_of(128)); };
  CHECK(with_cudnn(91801) == AttentionPath::cudnn);
  CHECK(with_cudnn(91800) == AttentionPath::cudnn_forward);
  CHECK(with_cudnn(91100) == AttentionPath::cudnn_forward);
  CHECK(with_cudnn(91002) == AttentionPath::own);
}

TEST_CASE("experts go to CUTLASS on Blackwell, if the build has its kernels") {
  Platform blackwell = any_blackwell();
  const ExpertsShape shape{DType::bf16, 64, 8, 2048, 512, 65536, GENERATE(false, true)};
  const ExpertsPath fused = shape.fp8 ? ExpertsPath::fused_fp8 : ExpertsPath::fused;
  CHECK(path_for(blackwell, shape) == ExpertsPath::grouped);
  CHECK(path_for(hopper, shape) == fused);
  CHECK(path_for(workstation, shape) == fused);
  blackwell.grouped_kernels = false;
  CHECK(path_for(blackwell, shape) == fused);
}

TEST_CASE("experts stay in bf16 unless each has rows enough to repay its cast") {
  CHECK(path_for(hopper, ExpertsShape{DType::bf16, 64, 8, 2048, 512, 2048, true}) == ExpertsPath::fused);
}

TEST_CASE("the head is fused on Hopper, and goes to cuBLASLt on Blackwell") {
  const Platform blackwell = any_blackwell();
  const auto paths = [&](DType type, Index vocabulary, Index hidden, bool fp8) {
    const HeadShape shape{type, vocabulary, hidden, 8192, fp8};
    return std::pair(path_for(hopper, shape), path_for(blackwell, shape));
  };
  using enum HeadPath;
  CHECK(paths(DType::bf16, 248'320, 2048, false) == std::pair(fused, chunked));
  CHECK(paths(DType::bf16, 248'320, 2048, true) == std::pair(fused_fp8, chunked_fp8));
  CHECK(paths(DType::bf16, 248'320, 512, true) == std::pair(fused_fp8, chunked));
  CHECK(paths(DType::bf16, 259, 2048, true) == std::pair(fused, chunked));
  CHECK(paths(DType::bf16, 248'320, 2050, true) == std::pair(chunked, chunked));
  CHECK(paths(DType::f32, 248'320, 2048, false) == std::pair(chunked, chunked));
}

}  // namespace sheaf::cuda
