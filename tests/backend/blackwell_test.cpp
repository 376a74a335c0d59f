// The whole backend with a GB300's choices, on the GPU that is here.

#ifdef SHEAF_WITH_CUDA

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "backend/registry.hpp"
#include "check/self_test.hpp"
#include "check/suite.hpp"
#include "forms.hpp"

namespace sheaf::test {

using Catch::Matchers::ContainsSubstring;

TEST_CASE("Blackwell's paths pass the check on Hopper, but for cuDNN's backward pass, which gives way") {
  if (cuda::context_of(device()).compute_capability != 90) SKIP("this needs Hopper");
  cuda::Context blackwell = posing_as(103);
  blackwell.cudnn_version = 92500;
  cuda::Context without_libraries = blackwell;
  without_libraries.cudnn_version = without_libraries.cutlass_target = 0;
  const auto backend = check::with_self_test(cuda::make_backend(device(), blackwell),
                                             cuda::make_backend(device(), without_libraries));
  std::string table;
  check::run_suite(*backend, *make_backend("portable", device()), [&](const check::Finding& finding) {
    const std::string row = check::table_row(finding);
    table += row + "\n";
    INFO(row);
    if (!finding.verdict) return;
    CHECK(finding.verdict->error <= finding.verdict->bound);
    // On Hopper its memory grows with the square of the rows.
    if (finding.missed()) CHECK_THAT(row, ContainsSubstring("cuda (cuDNN) failed its self-test: cuDNN"));
  });
  for (const char* path : {"CUTLASS", "fp8, cuBLASLt", "cuDNN forward"})
    CHECK_THAT(table, ContainsSubstring(path));
}

TEST_CASE("MXFP8 gives way to one scale for each matrix where the libraries lack it") {
  if (cuda::context_of(device()).compute_capability != 90) SKIP("this needs Hopper");
  cuda::Context blackwell = posing_as(103);
  blackwell.cutlass_target = 103;
  const auto backend =
      check::with_self_test(cuda::make_backend(device(), blackwell), make_backend("cuda", device()));
  const Offer<Fp8Linear> linear = backend->fp8_linear({2048, 4096, 8192});
  CHECK(linear.operation->name() == "cuda (fp8)");
  CHECK_THAT(linear.reason, ContainsSubstring("cuda (MXFP8) failed its self-test: cuBLASLt"));
}

}  // namespace sheaf::test

#endif
