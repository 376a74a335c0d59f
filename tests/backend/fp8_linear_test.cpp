#include <algorithm>
#include <catch2/generators/catch_generators.hpp>
#include <numeric>

#include "check/linear.hpp"
#include "forms.hpp"
#include "support/fp8.hpp"

namespace sheaf::test {
namespace {

/// Large enough to gain, and no multiple of a tile.
constexpr LinearShape shape{1672, 1544, 1501};

using Results = check::LinearResults;

struct Inputs : check::LinearProblem {
  explicit Inputs(Index rows, bool exact = false, std::uint64_t seed = 1)
      : LinearProblem({{test::shape.inputs, test::shape.outputs, rows}}, seed) {
    if (!exact) return;
    x = coarse(x, x_deviation);
    weight = coarse(weight, weight_deviation);
    dy = coarse(dy, dy_deviation);
  }
};

bool same(const Results& a, const Results& b) {
  return same_bits(a.y, b.y) && same_bits(a.dx, b.dx) && same_bits(a.dweight, b.dweight);
}

Results in_fp32(Inputs in) {
  in.shape.type = DType::f32;
  const auto portable = make_backend("portable", device());
  return RunOn<check::LinearRun>(*check::make_plain_linear(*portable), in)();
}

struct Operations {
  std::unique_ptr<Backend> backend = fp8_backend();
  std::unique_ptr<Fp8Linear> linear = backend->fp8_linear(shape).operation;

  Operations() { REQUIRE(linear); }
};

struct Layer : Operations, RunOn<check::LinearRun> {
  explicit Layer(const Inputs& in) : RunOn(*linear, in) {}
};

/// Rounding a result to bf16, and the tensor cores' short sums.
void check_nearly_exact(const Results& got, const Results& expected) {
  CHECK(relative_error(got.y, expected.y, 0) < 4e-3);
  CHECK(relative_error(got.dx, expected.dx, 0) < 4e-3);
  CHECK(relative_error(got.dweight, expected.dweight, 0) < 5e-4);
}

bool all_nan(const std::vector<float>& values) {
  return std::ranges::all_of(values, [](float value) { return std::isnan(value); });
}

}  // namespace

TEST_CASE("an fp8 linear layer matches fp32 to the formats' rounding") {
  fp8_backend();
  const Inputs in(GENERATE(Index{1}, Index{130}, shape.rows));
  CAPTURE(in.shape.rows);
  const Results got = Layer(in)();
  const Results expected = in_fp32(in);
  CHECK(relative_error(got.y, expected.y, 0) < fp8_forward_error);
  CHECK(relative_error(got.dx, expected.dx, 0) < fp8_gradient_error);
  CHECK(relative_error(got.dweight, expected.dweight, 0) < fp8_gradient_error);
}

TEST_CASE("a weight that is held in fp8 gives the bits of one that is cast in each call") {
  const std::unique_ptr<Backend> backend = fp8_backend();
  const Inputs in(shape.rows);
  const Results cast = Layer(in)();
  const auto frozen = backend->fp8_linear({shape.inputs, shape.outputs, shape.rows, true}).operation;
  CHECK(frozen->saved_bytes() == 0);
  Rig rig;
  RunOn<check::LinearRun> held(*frozen, in);
  held.args.codes = hold_in_fp8(*backend, rig, held.args.weight);
  held.grads.weight = {};
  held.enqueue();
  CHECK(same_bits(read(held.y), cast.y));
  CHECK(same_bits(read(held.grads.x), cast.dx));
}

TEST_CASE("an fp8 linear layer is exact on values that fp8 holds, and adds to its outputs") {
  fp8_backend();
  const Inputs in(shape.rows, true);
  const Results once = in_fp32(in);
  Layer layer(in);
  check_nearly_exact(layer(), once);
  layer.addend = layer.y;
  layer.grads.addend = layer.grads.x;
  layer.grads.accumulate = true;
  check_nearly_exact(layer(),
                     {sum_of(once.y, once.y), sum_of(once.dx, once.dx), sum_of(once.dweight, once.dweight)});
}

TEST_CASE("an fp8 linear layer repeats bit for bit, whatever its workspace held, and from a graph") {
  fp8_backend();
  const Layer layer{Inputs(shape.rows)};
  const Results first = layer();
  layer.clear();
  layer.enqueue(0);
  CHECK(same(layer.results(), first));

  const auto graph = layer.backend->capture([&] { layer.enqueue(); });
  Inputs other(shape.rows, false, 2);
  other.x[shape.inputs + 1] = 0x1p20F;  // outside the sample, so that this cast runs twice
  layer.load(other);
  graph->replay();
  CHECK(same(layer.results(), Layer(other)()));
}

TEST_CASE("a frozen fp8 linear layer gets no gradient, and its input the same one") {
  fp8_backend();
  const Inputs in(shape.rows);
  Layer frozen(in);
  frozen.grads.weight = {};
  frozen.enqueue();
  CHECK(same_bits(read(frozen.grads.x), Layer(in)().dx));
}

TEST_CASE("an fp8 linear layer runs a norm or a gate inside its cast") {
  fp8_backend();
  using Step = LinearInput::Step;
  const Step step = GENERATE(Step::rms_norm, Step::sigmoid_gate, Step::silu_gate);
  CAPTURE(step);
  constexpr float offset = 1;
  constexpr float eps = 1e7;  // about the mean square
  Inputs in(130);
  const std::vector<float> gate = normal_values(std::ssize(in.x), 7, 3);
  const std::vector<float> weight = normal_values(shape.inputs, 8);
  const std::vector<float> row_scales = normal_values(in.shape.rows, 9);
  Rig rig;
  Layer layer(in);
  layer.args.input = {layer.args.input.x,
                      step,
                      rig.matrix(DType::bf16, in.shape.rows, shape.inputs, gate),
                      rig.array(row_scales),
                      rig.array(weight),
                      offset,
                      eps};
  const Results got = layer();

  Inputs made = in;
  for (Index row = 0; row < in.shape.rows; ++row) {
    const std::span x(&made.x[row * shape.inputs], shape.inputs);
    const double rms = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / shape.inputs + eps);
    for (Index col = 0; col < shape.inputs; ++col) {
      const double own = gate[row * shape.inputs + col];
      const double gated = (step == Step::silu_gate ? own : 1) / (1 + std::exp(-own)) * row_scales[row];
      x[col] *= static_cast<float>(step == Step::rms_norm ? (weight[col] + offset) / rms : gated);
    }
  }
  const Results expected = in_fp32(made);
  CHECK(relative_error(got.y, expected.y, 0) < fp8_forward_error);
  CHECK(relative_error(got.dweight, expected.dweight, 0) < fp8_gradient_error);

  in.x.back() = INFINITY;
  layer.load(in);
  CHECK(all_nan(layer().y));
}

TEST_CASE("fp8 hides no infinity and no NaN") {
  fp8_backend();
  const float bad = GENERATE(INFINITY, -INFINITY, NAN);
  Inputs in(130);
  in.dy.back() = bad;
  const Results backward = Layer(in)();
  CHECK((all_nan(backward.dx) && all_nan(backward.dweight)));
  in.x.back() = bad;
  CHECK(all_nan(Layer(in)().y));
}

TEST_CASE("a linear layer that cannot gain from fp8 is declined, with the reason") {
  const auto backend = fp8_backend();
  CHECK(backend->fp8_linear({2048, 64, 65536}).reason == "it is too small to gain");
  CHECK(backend->fp8_linear({2048, 2048, 256}).reason == "it is too small to gain");
  CHECK(backend->fp8_linear({2048, 2052, 65536}).reason == "its sizes are no multiples of 8");
}

}  // namespace sheaf::test
