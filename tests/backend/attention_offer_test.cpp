// What the cuda backend decides about attention before it touches a GPU.

#ifdef SHEAF_WITH_CUDA

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "cuda/attention/attention.hpp"

namespace sheaf::cuda {
namespace {

using Catch::Matchers::ContainsSubstring;

constexpr Context hopper{.multiprocessors = 132, .compute_capability = 90};
constexpr Context blackwell{.multiprocessors = 160, .compute_capability = 103};

AttentionShape shape_of(Index head_size, Index rows = 8192) {
  return {DType::bf16, 16, 2, head_size, true, rows, rows, 32, 32, rows};
}

TEST_CASE("cuda declines attention with a reason", "[attention]") {
  AttentionShape fp32 = shape_of(128);
  fp32.type = DType::f32;
  CHECK_THAT(make_attention(hopper, fp32).reason, ContainsSubstring("fp32"));
  CHECK_THAT(make_attention(hopper, shape_of(20)).reason, ContainsSubstring("not 20"));
  CHECK_THAT(make_attention(hopper, shape_of(512)).reason, ContainsSubstring("not 512"));
  CHECK_THAT(make_attention({.compute_capability = 80}, shape_of(128)).reason, ContainsSubstring("not 8.0"));
}

TEST_CASE("cuda names the attention kernels that it runs", "[attention]") {
  CHECK(make_attention(hopper, shape_of(256)).operation->name() == "cuda (wgmma)");
  CHECK(make_attention(blackwell, shape_of(256)).operation->name() == "cuda (mma.sync)");
  CHECK(make_attention(blackwell, shape_of(256), {.cudnn_forward = true}).operation->name() ==
        "cuda (cuDNN forward, mma.sync backward)");
}

TEST_CASE("cuda's attention needs memory in proportion to the rows", "[attention]") {
  const auto scratch = [](Index rows) {
    return make_attention(hopper, shape_of(256, rows)).operation->scratch_bytes();
  };
  CHECK(scratch(262144) < scratch(65536) * 41 / 10);
}

TEST_CASE("cuda's attention refuses a call that is outside its shape", "[attention]") {
  const auto attention = make_attention(hopper, shape_of(64, 100)).operation;
  AttentionArgs args;
  args.queries = args.keys = {.slots = 1, .rows = 101, .longest = 100};
  CHECK_THROWS_WITH(attention->forward(args), ContainsSubstring("got 101"));
  args.queries.rows = args.keys.rows = 100;
  args.q = {nullptr, DType::bf16, 100, 1024, 1028};
  CHECK_THROWS_WITH(attention->forward(args), ContainsSubstring("stride 1028"));
}

}  // namespace
}  // namespace sheaf::cuda

#endif
