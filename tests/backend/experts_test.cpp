#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "experts_run.hpp"

namespace sheaf::test::routed {
namespace {

/// CUTLASS's form takes only `plain` experts, which have no adapters, biases or clamps.
std::vector<Form> forms([[maybe_unused]] bool plain = true) {
  std::vector<Form> all = backend_forms(&Backend::experts);
#ifdef SHEAF_WITH_CUDA
  const auto add = [&](const char* path, cuda::Context context, int multiprocessors) {
    context.multiprocessors = multiprocessors;
    all.insert(all.begin() + 1, cuda_form(std::string(path) + " on " + std::to_string(multiprocessors),
                                          &Backend::experts, context, path));
  };
  // On two multiprocessors, each block takes many tiles even of a small problem.
  const cuda::Context own = cuda::context_of(device());
  if (own.has_wgmma()) add("wgmma", own, 2);
  add("mma.sync", posing_as(120), 2);
  if (own.cutlass_target != 0 && plain) {
    for (const int multiprocessors : {2, own.multiprocessors})
      add("CUTLASS", posing_as(103), multiprocessors);
  }
#endif
  return all;
}

/// Holds `portable` to the definition, and every other form to `portable`.
void check_forms(const Problem& problem) {
  const std::vector<Form> all = forms();
  const Results portable = Run(*all.back().make(problem.shape).operation, problem)();
  for_each_offer(all, problem.shape, [&](const Form& form, Experts& experts) {
    const bool is_portable = form.label == "portable";
    const Results got = is_portable ? portable : Run(experts, problem)();
    check_close(got, is_portable ? experts_in_double(problem) : portable, tolerance(problem.shape.type));
    check_unused_rows(got, problem);
  });
}

/// One expert for each row, `counts[e]` rows for expert `e`.
Problem with_counts(DType type, const std::vector<Index>& counts, std::uint64_t seed = 1) {
  std::vector<std::int32_t> choices;
  for (std::int32_t e = 0; e < std::ssize(counts); ++e) choices.insert(choices.end(), counts[e], e);
  const Index rows = std::ssize(choices);
  Problem problem({type, std::ssize(counts), 1, 24, 16, rows}, pieces_of({rows}),
                  std::vector(counts.size(), 1.0F), seed);
  problem.choices = choices;
  return problem;
}

Matrix of_expert(const Matrix& weights, Index expert, Index experts) {
  return weights.row_range(expert * weights.rows / experts, weights.rows / experts);
}

}  // namespace

TEST_CASE("experts match their definition at sizes on and off the tiles") {
  const DType type = GENERATE(DType::f32, DType::bf16);
  const auto [hidden, width] = GENERATE(table<Index, Index>(
      {{8, 8}, {64, 64}, {40, 328}, {712, 24}, {256, 128}, {136, 264}, {2312, 8}, {8, 2312}}));
  CAPTURE(hidden, width);
  check_forms(uneven(type, hidden, width));
}

TEST_CASE("experts whose sizes are no multiple of 8 are right, or declined with a reason") {
  const Problem problem = uneven(GENERATE(DType::f32, DType::bf16), 21, 13);
  const Results exact = experts_in_double(problem);
  for (const Form& form : forms()) {
    const Offer<Experts> offer = form.make(problem.shape);
    CAPTURE(form.label);
    if (offer.operation) {
      check_close(Run(*offer.operation, problem)(), exact, tolerance(problem.shape.type));
    } else {
      CHECK((form.label != "portable" && !offer.reason.empty()));
    }
  }
}

TEST_CASE("experts' adapters match merged weights") {
  const DType type = GENERATE(DType::f32, DType::bf16);
  const auto [hidden, width, rank] =
      GENERATE(table<Index, Index, Index>({{264, 24, 8}, {40, 136, 3}, {64, 64, 21}}));
  const Problem problem = uneven(type, hidden, width, 1, /*biases=*/rank == 3);
  for_each_offer(forms(false), problem.shape, [&, rank = rank](const Form& form, Experts&) {
    check_adapters(form, problem, rank, tolerance(type));
  });
}

TEST_CASE("experts with biases and clamps match their definition, accumulate and repeat") {
  const DType type = GENERATE(DType::f32, DType::bf16);
  const auto [hidden, width, biases, limit] = GENERATE(table<Index, Index, bool, float>(
      {{8, 8, true, 2}, {328, 200, true, 2}, {72, 264, true, 0}, {136, 72, false, 1.5F}}));
  CAPTURE(hidden, width, biases, limit);
  Problem problem = uneven(type, hidden, width, 1, biases);
  problem.shape.clamped = {1.702F, limit};
  const Results exact = experts_in_double(problem);
  for_each_offer(forms(false), problem.shape, [&](const Form&, Experts& experts) {
    Run run(experts, problem);
    const Results first = run();
    check_close(first, exact, tolerance(type));
    check_unused_rows(first, problem);
    run.load(problem);
    check_same_bits(run(), first);

    run.grads.accumulate = true;
    const Results twice = run();
    for (const auto grad : {&Results::gate_up_bias_grad, &Results::down_bias_grad})
      CHECK(relative_error(twice.*grad, sum_of(first.*grad, first.*grad)) < 1e-6);
  });
}

TEST_CASE("experts take any routing") {
  const DType type = GENERATE(DType::f32, DType::bf16);
  SECTION("loads around the tiles") {
    check_forms(with_counts(type, {0, 1, 63, 64, 65, 0, 128, 129, 193, 257, 0}));
  }
  SECTION("one expert takes everything") { check_forms(with_counts(type, {0, 0, 700, 0})); }
  SECTION("every row takes every expert") {
    check_forms({{type, 10, 10, 16, 16, 70}, pieces_of({69}), std::vector(10, 1.0F)});
  }
  SECTION("more experts than rows") {
    check_forms({{type, 300, 3, 16, 8, 90}, pieces_of({40, 41}, 2), std::vector(300, 1.0F)});
  }
  SECTION("no row is used") { check_forms({{type, 3, 2, 16, 8, 20}, pieces_of({0}), {1, 1, 1}}); }
  SECTION("more rows than a grid's second dimension can count") {
    check_forms({{type, 2, 1, 8, 8, 70'000}, pieces_of({70'000}), {1, 2}});
  }
}

TEST_CASE("experts match portable at a production layer's widths") {
  if (Device::is_host()) SKIP("this size needs a GPU");
  const Problem problem({DType::bf16, 6, 2, 2048, 512, 2000}, pieces_of({1990}), {1, 9, 0, 2, 1, 4});
  const std::vector<Form> all = forms();
  const Results portable = Run(*all.back().make(problem.shape).operation, problem)();
  for_each_offer(all, problem.shape, [&](const Form&, Experts& experts) {
    const Run run(experts, problem);
    const Results first = run();
    check_close(first, portable, tolerance(DType::bf16));
    write(run.args.out, problem.out);
    check_same_bits(run(), first);
  });
}

TEST_CASE("an expert that falls idle gets a gradient of zero, or keeps what it has accumulated") {
  const DType type = GENERATE(DType::f32, DType::bf16);
  const bool accumulate = GENERATE(false, true);
  const Problem first = with_counts(type, {2, 3, 1});
  const Problem second = with_counts(type, {4, 0, 2}, 2);
  for_each_offer(forms(), first.shape, [&](const Form&, Experts& experts) {
    Run run(experts, first);
    run.enqueue();
    const std::vector<float> gate_up = read(of_expert(run.grads.gate_up, 1, 3));
    const std::vector<float> down = read(of_expert(run.grads.down, 1, 3));
    REQUIRE(!all_zero(of_expert(run.grads.down, 1, 3)));
    run.load(second);
    run.grads.accumulate = accumulate;
    run.enqueue();
    if (accumulate) {
      CHECK(same_bits(read(of_expert(run.grads.gate_up, 1, 3)), gate_up));
      CHECK(same_bits(read(of_expert(run.grads.down, 1, 3)), down));
    } else {
      CHECK(all_zero(of_expert(run.grads.gate_up, 1, 3)));
      CHECK(all_zero(of_expert(run.grads.down, 1, 3)));
    }
  });
}

TEST_CASE("experts accumulate the weights' gradients in fp32, and nothing else") {
  const DType type = GENERATE(DType::f32, DType::bf16);
  const Problem first = uneven(type, 136, 72);
  const Problem second = uneven(type, 136, 72, 2);
  for_each_offer(forms(), first.shape, [&](const Form&, Experts& experts) {
    Run run(experts, first);
    const Results before = run();
    Results expected = Run(experts, second)();
    expected.gate_up_grad = sum_of(expected.gate_up_grad, before.gate_up_grad);
    expected.down_grad = sum_of(expected.down_grad, before.down_grad);
    run.load(second);
    run.grads.accumulate = true;
    check_close(run(), expected, 1e-6);
  });
}

TEST_CASE("experts repeat bit for bit, whatever the outputs and the workspace held") {
  const Problem problem = uneven(GENERATE(DType::f32, DType::bf16), 136, 72);
  for_each_offer(forms(), problem.shape, [&](const Form&, Experts& experts) {
    const Run run(experts, problem);
    const Results first = run();
    CHECK(same_bits(read(run.grads.out), problem.out_grad));
    for (int repeat = 0; repeat < 3; ++repeat) {
      run.clear();
      write(run.args.out, problem.out);
      run.enqueue(0);
      check_same_bits(run.results(), first);
    }
  });
}

TEST_CASE("frozen experts get no gradient, and change no other result") {
  const Problem problem = uneven(GENERATE(DType::f32, DType::bf16), 136, 72);
  for_each_offer(forms(), problem.shape,
                 [&](const Form&, Experts& experts) { check_frozen(experts, problem); });
}

TEST_CASE("experts take fewer rows than they were made for") {
  const Problem problem = uneven(DType::bf16, 72, 40);
  ExpertsShape roomy = problem.shape;
  roomy.rows = 1000;
  const Results exact = experts_in_double(problem);
  for_each_offer(forms(), roomy, [&](const Form&, Experts& experts) {
    check_close(Run(experts, problem)(), exact, tolerance(DType::bf16));
  });
}

TEST_CASE("experts reach rows that start beyond 2^31 values") {
  const Problem problem = uneven(DType::bf16, 24, 16);
  for_each_offer(forms(), problem.shape, [&](const Form&, Experts& experts) {
    const Run near(experts, problem);
    FarRows far(problem.shape.rows, problem.shape.hidden, 4);
    ExpertsArgs args = near.args;
    ExpertsGrads grads = near.grads;
    for (Matrix* matrix : {&args.x, &args.out, &grads.out, &grads.x}) *matrix = far.spread(*matrix);
    experts.forward(args);
    experts.backward(args, grads);
    FarRows::copy(near.args.out, args.out);
    FarRows::copy(near.grads.x, grads.x);
    check_same_bits(near.results(), Run(experts, problem)());
  });
}

TEST_CASE("one captured graph of the experts serves other routings") {
  const Problem captured = uneven(DType::bf16, 136, 72);
  if (!forms().front().backend->can_capture()) SKIP("no backend of this build captures graphs");
  for_each_offer(forms(), captured.shape, [&](const Form& form, Experts& experts) {
    if (!form.backend->can_capture()) return;
    const Run run(experts, captured);
    run.enqueue();
    const auto graph = form.backend->capture([&] { run.enqueue(); });
    for (const std::uint64_t seed : {2, 3, 4}) {
      const Problem other = uneven(DType::bf16, 136, 72, seed);
      run.load(other);
      graph->replay();
      check_same_bits(run.results(), Run(experts, other)());
    }
  });
}

}  // namespace sheaf::test::routed
