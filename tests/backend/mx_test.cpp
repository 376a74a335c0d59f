#include <algorithm>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>

#include "check/linear.hpp"
#include "check/trial.hpp"
#include "experts_run.hpp"
#include "kernels/mx/operations.hpp"
#include "portable/mx_emulation.hpp"

namespace sheaf::test {
namespace {

using Values = std::vector<float>;

/// By the OCP's definition of e4m3, for a code without its sign.
double value_of(int code) {
  return code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10);
}

/// Searches all codes.
int nearest_code(double value) {
  int best = 0;
  for (int code = 1; code < 127; ++code) {
    const double gain =
        std::abs(std::abs(value) - value_of(best)) - std::abs(std::abs(value) - value_of(code));
    if (gain > 0 || (gain == 0 && code % 2 == 0)) best = code;
  }
  return best;
}

/// The recipe in plain words, for blocks along the rows.
Values rounded(Values values, Index cols) {
  for (Index row = 0; row < std::ssize(values); row += cols) {
    for (Index col = 0; col < cols; col += 32) {
      const std::span block(&values[row + col], std::min<Index>(32, cols - col));
      const float peak = std::abs(std::ranges::max(block, {}, [](float value) { return std::abs(value); }));
      double scale = 0x1p-127;
      while (peak > 448 * scale) scale *= 2;
      for (float& value : block)
        value = static_cast<float>(std::copysign(scale * value_of(nearest_code(value / scale)), value));
    }
  }
  return values;
}

Values transposed(const Values& values, Index cols) {
  const Index rows = std::ssize(values) / cols;
  Values turned(values.size());
  for (Index i = 0; i < rows * cols; ++i) turned[i % cols * rows + i / cols] = values[i];
  return turned;
}

/// Normal values, whose sizes change from row to row and from column to column by up to 2^24.
Values spread(Index rows, Index cols, std::uint64_t seed) {
  Values values = normal_values(rows * cols, seed);
  for (Index i = 0; i < rows * cols; ++i)
    values[i] = std::ldexp(values[i], static_cast<int>(i / cols * 5 % 13 + i % cols / 7 % 13) - 20);
  return values;
}

mx::Codes poisoned_codes(Rig& rig, Index rows, Index cols) {
  mx::Codes codes(rows, cols);
  codes.data = static_cast<std::uint8_t*>(rig.poisoned(codes.size()));
  codes.scales = static_cast<std::uint8_t*>(rig.poisoned(codes.size() / mx::block));
  return codes;
}

/// Reads the scales in the order of their memory, as cuBLAS's manual gives it: tiles by rows, and in a tile
/// 32 rows, each with the rows 32, 64 and 96 below it, each with 4 blocks. The padding must be zeros.
Values decoded(const mx::Codes& codes, Index cols) {
  const auto data = device().download(codes.data, codes.size());
  const auto scales = device().download(codes.scales, codes.size() / 32);
  Values values(codes.rows * cols);
  Index in_padding = 0;
  for (Index i = 0; i < std::ssize(scales); ++i) {
    const Index across = codes.cols / 128;
    const Index row = i / 512 / across * 128 + i / 16 % 32 + i / 4 % 4 * 32;
    const Index first = i / 512 % across * 128 + i % 4 * 32;
    for (Index col = first; col < first + 32; ++col) {
      const int code = data[row * codes.cols + col];
      const double size = scales[i] == 255 ? NAN : std::ldexp(value_of(code % 128), scales[i] - 127);
      if (row < codes.rows && col < cols) {
        values[row * cols + col] = static_cast<float>(code < 128 ? size : -size);
      } else if (size != 0) {
        ++in_padding;
      }
    }
  }
  CHECK(in_padding == 0);
  return values;
}

/// a · bᵀ of the rounded operands, in double precision.
Values product_of_rounded(Values a, Values b, Index inner) {
  a = rounded(a, inner);
  b = rounded(b, inner);
  Values out;
  for (Index i = 0; i < std::ssize(a); i += inner) {
    for (Index j = 0; j < std::ssize(b); j += inner) {
      double sum = 0;
      for (Index k = 0; k < inner; ++k) sum += double{a[i + k]} * b[j + k];
      out.push_back(static_cast<float>(sum));
    }
  }
  return out;
}

TEST_CASE("MXFP8 rounds every bf16 value as PyTorch does") {
  // Each block starts with 448, so its scale is 1.
  Values values;
  for (std::uint32_t bits = 0; bits < 0x10000; ++bits) {
    if (values.size() % 32 == 0) values.push_back(448);
    if (const auto value = bits_as<float>(bits << 16); std::abs(value) <= 448) values.push_back(value);
  }
  const Index rows = ceil_div(std::ssize(values), 128);
  values.resize(rows * 128);
  Rig rig;
  const mx::Codes codes = poisoned_codes(rig, rows, 128);
  mx::cast(device(), {rig.matrix(DType::bf16, rows, 128, values)}, {codes});
  CHECK(same_bits(decoded(codes, 128), rounded(values, 128)));

  Index checksum = 0;
  const auto data = device().download(codes.data, codes.size());
  for (Index i = 0; i < 34'754; ++i) checksum += (i + 1) * data[i / 31 * 32 + i % 31 + 1];
  CHECK(checksum == 64'477'102'893);  // of `.to(torch.float8_e4m3fn)`
}

TEST_CASE("a cast to MXFP8 follows the recipe both ways, and widening undoes its layout") {
  const auto [rows, cols] = GENERATE(table<Index, Index>({{1, 8}, {130, 264}, {257, 43}}));
  Values values = spread(rows, cols, 1);
  // The largest that a scale holds, the least that needs the next one, and the ends of bf16's range.
  for (Index i = 0; const float edge : {448.0F, -450.0F, 0x1p127F, 0x1p-126F})
    values[i++ * 37 % rows * cols] = edge;
  Rig rig;
  const Matrix from = rig.with_margin(DType::bf16, rows, cols, 8);
  write(from, values);
  const mx::Copies to{poisoned_codes(rig, rows, cols), poisoned_codes(rig, cols, rows)};
  mx::cast(device(), {from}, to);
  CHECK(same_bits(decoded(to.plain, cols), rounded(values, cols)));
  CHECK(same_bits(decoded(to.transposed, rows), rounded(transposed(values, cols), rows)));

  const Matrix wide = rig.matrix(DType::bf16, rows, to.plain.cols);
  mx::widen(device(), to.plain, wide);
  CHECK(same_bits(read(wide.col_range(0, cols)), rounded(values, cols)));
}

TEST_CASE("a value that is not finite makes NaN of its block in MXFP8, and of no other") {
  Values values(128, 1);
  values[40] = GENERATE(INFINITY, -INFINITY, NAN);
  Rig rig;
  const mx::Codes codes = poisoned_codes(rig, 1, 128);
  mx::cast(device(), {rig.matrix(DType::bf16, 1, 128, values)}, {codes});
  const Matrix wide = rig.matrix(DType::bf16, 1, 128);
  mx::widen(device(), codes, wide);
  for (Index col = 0; const float value : read(wide))
    CHECK((col++ / 32 == 1 ? std::isnan(value) : value == 1));
}

TEST_CASE("an emulated linear layer is exact on its rounded operands") {
  const Index rows = GENERATE(1, 150);
  check::LinearProblem problem({{144, 48, rows}, DType::bf16});
  problem.x = spread(rows, 144, 1);
  problem.dy = spread(rows, 48, 2);
  const std::vector<check::Tensor> expected{
      {"out", product_of_rounded(problem.x, problem.weight, 144)},
      {"d_x", product_of_rounded(problem.dy, transposed(problem.weight, 144), 48)},
      {"d_weight", product_of_rounded(transposed(problem.dy, 48), transposed(problem.x, 144), rows)}};
  const auto backend = make_backend("portable", device());
  const auto linear = backend->fp8_linear({144, 48, 300}).operation;
  const double bound = check::linear_bound(DType::bf16);
  CHECK(check::hold<check::LinearRun>(*backend, *linear, problem, expected, bound).fault.empty());
  CHECK(relative_error(RunOn<check::LinearRun>(*linear, problem)().dweight, expected[2].values, 0) < 1e-5);
}

routed::Problem experts_problem(Index hidden, Index width) {
  routed::Problem problem = routed::uneven(DType::bf16, hidden, width);
  problem.shape.fp8 = true;
  return problem;
}

TEST_CASE("emulated experts match their definition to the format's rounding") {
  const auto [hidden, width] = GENERATE(table<Index, Index>({{128, 64}, {256, 192}}));
  const routed::Problem problem = experts_problem(hidden, width);
  const auto backend = make_backend("portable", device());
  const auto experts = backend->experts(problem.shape).operation;
  REQUIRE(experts->runs_in_fp8());
  const routed::Results defined = experts_in_double(problem);
  const std::vector<check::Tensor> exact{{"out", defined.out},
                                         {"d_x", defined.x_grad},
                                         {"d_prob", defined.share_grad},
                                         {"d_gate_up", defined.gate_up_grad},
                                         {"d_down", defined.down_grad},
                                         {"d_gate_up_bias"},
                                         {"d_down_bias"}};
  // The longest chain has both gradient products, and the errors of gate and of up.
  const check::Verdict verdict =
      check::hold<check::ExpertsRun>(*backend, *experts, problem, exact, 2 * check::fp8_forward_error);
  CHECK(verdict.fault.empty());
  CHECK(verdict.error > check::e4m3_error);
  routed::check_unused_rows(routed::Run(*experts, problem)(), problem);
  routed::check_frozen(*experts, problem);
}

TEST_CASE("experts in MXFP8 hand all six products to their multiplier") {
  const routed::Problem problem = experts_problem(128, 64);
  const auto backend = make_backend("portable", device());
  mx::Multiplier spy = emulate_mx(*backend, {});
  std::vector<mx::Gemm::Kind> kinds;
  spy.multiply = [&, multiply = spy.multiply](const mx::Gemm& product, void* scratch) {
    kinds.push_back(product.kind);
    multiply(product, scratch);
  };
  routed::Run(*mx::make_experts(device(), spy, problem.shape).operation, problem).enqueue();
  using enum mx::Gemm::Kind;
  CHECK(kinds == std::vector{forward, forward, weight_grad, input_grad, weight_grad, input_grad});
}

}  // namespace
}  // namespace sheaf::test
