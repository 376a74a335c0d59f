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

TEST_CASE("on inputs that fp8 holds, fp8 experts round only the factors that they compute") {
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
    // These have one factor that is computed, and so rounded: the activations, or the projections' gradients.
    for (const auto& [result, bound] : {std::pair{&Results::out, e4m3_error},
                                        {&Results::down_grad, e4m3_error},
                                        {&Results::x_grad, e5m2_error},
                                        {&Results::gate_up_grad, e5m2_error}}) {
      CHECK(relative_error(got.*result, exact.*result) < bound);
      got.*result = exact.*result;
    }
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

TEST_CASE("fp8 experts sum and accumulate each weight's gradient over its own slots, however many") {
  const std::vector<Form> all = forms();
  const std::vector<float> appeal{40, 0, 1, 0.05F, 3, 9, 2, 5};
  const ExpertsShape shape{DType::bf16, std::ssize(appeal), 2, 144, 80, 1500};
  const Problem problem(shape, pieces_of({GENERATE(Index{700}, 1, 1001), 0, 490}, 3), appeal, 3);
  const Results exact = experts_in_double(problem);
  for_each_offer(all, shape, [&](const Form&, Experts& experts) {
    Run run(experts, problem);
    run.enqueue();
    run.grads.accumulate = true;
    run.enqueue();
    const Results got = run.results();
    for (const auto result : {&Results::gate_up_grad, &Results::down_grad}) {
      const Index each = std::ssize(exact.*result) / shape.experts;
      for (Index expert = 0; expert < shape.experts; ++expert) {
        CAPTURE(expert);
        const auto own = [&](const Results& results, float times) {
          const auto first = (results.*result).begin() + expert * each;
          std::vector<float> values(first, first + each);
          for (float& value : values) value *= times;
          return values;
        };
        CHECK(relative_error(own(got, 1), own(exact, 2), /*floor=*/1e-30) < check::fp8_experts_bound());
      }
    }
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
