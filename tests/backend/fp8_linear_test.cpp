#include <algorithm>
#include <catch2/generators/catch_generators.hpp>
#include <numeric>

#include "forms.hpp"
#include "support/fp8.hpp"

namespace sheaf::test {
namespace {

/// Large enough to gain, and no multiple of a tile.
constexpr LinearShape shape{1672, 1544, 1501};

struct Inputs {
  Index rows;
  std::vector<float> x;
  std::vector<float> weight;
  std::vector<float> dy;

  /// Each has a size of its own, far outside the formats' ranges.
  explicit Inputs(Index row_count, bool exact = false, std::uint64_t seed = 1) : rows(row_count) {
    const auto draw = [&](Index count, std::uint64_t part, float deviation) {
      const std::vector<float> values = normal_values(count, 3 * seed + part, deviation);
      return exact ? coarse(values, deviation) : values;
    };
    x = draw(rows * shape.inputs, 0, 3e3F);
    weight = draw(shape.outputs * shape.inputs, 1, 1e-5F);
    dy = draw(rows * shape.outputs, 2, 1e-9F);
  }
};

struct Results {
  std::vector<float> y;
  std::vector<float> dx;
  std::vector<float> dweight;

  bool operator==(const Results& other) const {
    return same_bits(y, other.y) && same_bits(dx, other.dx) && same_bits(dweight, other.dweight);
  }
};

Results in_fp32(const Inputs& in) {
  const auto portable = make_backend("portable", device());
  Rig rig;
  const Matrix x = rig.matrix(DType::f32, in.rows, shape.inputs, in.x);
  const Matrix weight = rig.matrix(DType::f32, shape.outputs, shape.inputs, in.weight);
  const Matrix dy = rig.matrix(DType::f32, in.rows, shape.outputs, in.dy);
  const auto result = [&](const Product& product) {
    portable->multiply(product);
    return read(product.out);
  };
  return {result(linear(x, weight, rig.matrix(DType::f32, in.rows, shape.outputs))),
          result(linear_input_grad(dy, weight, rig.matrix(DType::f32, in.rows, shape.inputs))),
          result(linear_weight_grad(dy, x, rig.matrix(DType::f32, shape.outputs, shape.inputs), false))};
}

/// A layer on the device. Outputs and workspace start as NaN.
class Layer {
 public:
  explicit Layer(const Inputs& in) : linear_(backend->fp8_linear(shape).operation) {
    REQUIRE(linear_);
    const auto rows = [&](Index cols) { return with_margin(rig_, DType::bf16, in.rows, cols, 8); };
    args = {{rows(shape.inputs)},
            rig_.matrix(DType::bf16, shape.outputs, shape.inputs),
            {rig_.poisoned(linear_->saved_bytes()), rig_.poisoned(linear_->scratch_bytes())}};
    y = rows(shape.outputs);
    grads = {.y = rows(shape.outputs),
             .x = rows(shape.inputs),
             .weight = rig_.matrix(DType::f32, shape.outputs, shape.inputs)};
    load(in);
  }

  void load(const Inputs& in) const {
    write(args.input.x, in.x);
    write(args.weight, in.weight);
    write(grads.y, in.dy);
  }

  /// Other layers use the scratch memory between the two calls.
  void enqueue(std::uint8_t litter = 0xff) const {
    linear_->forward(args, y, addend);
    device().fill(args.workspace.scratch, litter, linear_->scratch_bytes());
    linear_->backward(args, grads);
  }

  void clear_saved() const { device().fill(args.workspace.saved, 0, linear_->saved_bytes()); }
  Results results() const { return {read(y), read(grads.x), read(grads.weight)}; }

  Results operator()(std::uint8_t litter = 0xff) const {
    enqueue(litter);
    return results();
  }

  std::unique_ptr<Backend> backend = fp8_backend();
  LinearArgs args;
  LinearGrads grads;
  Matrix y;
  Matrix addend;

 private:
  std::unique_ptr<Fp8Linear> linear_;
  Rig rig_;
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
  CAPTURE(in.rows);
  const Results got = Layer(in)();
  const Results expected = in_fp32(in);
  CHECK(relative_error(got.y, expected.y, 0) < fp8_forward_error);
  CHECK(relative_error(got.dx, expected.dx, 0) < fp8_gradient_error);
  CHECK(relative_error(got.dweight, expected.dweight, 0) < fp8_gradient_error);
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
  layer.clear_saved();
  CHECK((layer(0) == first));

  const auto graph = layer.backend->capture([&] { layer.enqueue(); });
  Inputs other(shape.rows, false, 2);
  other.x[shape.inputs + 1] = 0x1p20F;  // outside the sample, so that this cast runs twice
  layer.load(other);
  graph->replay();
  CHECK((layer.results() == Layer(other)()));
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
  const std::vector<float> row_scales = normal_values(in.rows, 9);
  Rig rig;
  Layer layer(in);
  layer.args.input = {layer.args.input.x,
                      step,
                      rig.matrix(DType::bf16, in.rows, shape.inputs, gate),
                      rig.array(row_scales),
                      rig.array(weight),
                      offset,
                      eps};
  const Results got = layer();

  Inputs made = in;
  for (Index row = 0; row < in.rows; ++row) {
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
