#include <catch2/generators/catch_generators.hpp>

#include "experts_run.hpp"
#include "support/fp8.hpp"

namespace sheaf::test::routed {
namespace {

/// These take small shapes too, which the backend itself would run in bf16.
std::vector<Form> forms() {
  fp8_backend();
  std::vector<Form> all;
#ifdef SHEAF_WITH_CUDA
  for (cuda::Context few : {cuda::context_of(device()), posing_as(120)}) {
    few.multiprocessors = 4;
    few.cutlass_target = 0;
    few.tuning.always_fp8 = true;
    all.push_back(cuda_form(few.instruction_name(), &Backend::experts, few, few.instruction_name()));
  }
#endif
  return all;
}

}  // namespace

TEST_CASE("fp8 experts are as exact as bf16 on values that fp8 holds") {
  const std::vector<Form> all = forms();
  const auto [hidden, width, limit] = GENERATE(
      table<Index, Index, float>({{16, 16, 0}, {256, 128, 0}, {48, 336, 0}, {720, 48, 0}, {48, 144, 2}}));
  CAPTURE(hidden, width, limit);
  Problem problem = uneven(DType::bf16, hidden, width, 1, /*biases=*/limit > 0);
  problem.shape.clamped = {1.702F, limit};
  problem.x = coarse(problem.x);
  problem.gate_up = coarse(problem.gate_up, 1.5F / std::sqrt(static_cast<float>(hidden)));
  problem.down = coarse(problem.down, 1 / std::sqrt(static_cast<float>(width)));
  problem.out_grad = coarse(problem.out_grad);
  for (float& value : problem.out_grad) value *= 0x1p-20F;
  const Results exact = experts_in_double(problem);
  for_each_offer(all, problem.shape, [&](const Form&, Experts& experts) {
    Results got = Run(experts, problem)();
    check_unused_rows(got, problem);
    // The input's gradient alone has a factor that is computed, and so rounded to fp8.
    CHECK(relative_error(got.x_grad, exact.x_grad) < e5m2_error);
    got.x_grad = exact.x_grad;
    check_close(got, exact, tolerance(DType::bf16));
  });
}

TEST_CASE("fp8 experts match their definition to the formats' rounding, and repeat bit for bit in a graph") {
  const std::vector<Form> all = forms();
  const Problem captured = uneven(DType::bf16, 272, 80);
  const Problem problem = uneven(DType::bf16, 272, 80, 2);
  for_each_offer(all, problem.shape, [&](const Form& form, Experts& experts) {
    const Results got = Run(experts, problem)();
    check_close(got, experts_in_double(problem), check::fp8_experts_bound());

    const Run run(experts, captured);
    run.enqueue();
    const auto graph = form.backend->capture([&] { run.enqueue(0); });
    run.load(problem);
    run.clear();
    graph->replay();
    check_same_bits(run.results(), got);
  });
}

TEST_CASE("experts that are held in fp8, with adapters, match merged weights to the formats' rounding") {
  const Index rank = GENERATE(8, 11);
  const bool biases = GENERATE(false, true);
  Problem problem = uneven(DType::bf16, 272, 80, 1, biases);
  if (biases) problem.shape.clamped = {1.702F, 30};  // fp8 would move values across a nearer limit
  for (const Form& form : forms()) check_adapters(form, problem, rank, check::fp8_experts_bound());
}

TEST_CASE("frozen fp8 experts get no gradient, and change no other result") {
  const Problem problem = uneven(DType::bf16, 272, 80);
  for_each_offer(forms(), problem.shape,
                 [&](const Form&, Experts& experts) { check_frozen(experts, problem); });
}

}  // namespace sheaf::test::routed
