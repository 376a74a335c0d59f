// A GEMM's fused biases and activations, against the portable backend's passes in fp32.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "backend/registry.hpp"
#include "kernels/affine.hpp"
#include "kernels/swiglu.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

using Kind = Activation::Kind;

TEST_CASE("a product with a bias or an activation equals those passes after it") {
  const std::unique_ptr<Backend> backend = make_backend("auto", device());
  if (backend->name() != "cuda") SKIP("only the cuda backend has epilogues");
  const auto [rows, width, inner, rank] = GENERATE(table<Index, Index, Index, Index>(
      {{1, 8, 8, 0}, {301, 328, 133, 0}, {70, 136, 64, 12}, {5003, 2312, 200, 0}}));
  const auto [kind, is_backward] = GENERATE(table<Kind, bool>({{Kind::none, false},
                                                               {Kind::swiglu, false},
                                                               {Kind::swiglu, true},
                                                               {Kind::tanh_gelu, false},
                                                               {Kind::tanh_gelu, true}}));
  CAPTURE(rows, width, inner, rank, kind, is_backward);
  const Index inputs = kind == Kind::swiglu ? 2 * width : width;
  const Index cols = is_backward ? width : inputs;
  const Index used = rows - rows / 9;

  Rig rig;
  const auto drawn = [&](Index down, Index across, float deviation) {
    return rig.matrix(DType::bf16, down, across, normal_values(down * across, down + 3 * across, deviation));
  };
  const auto in_fp32 = [&, rows = rows](Index across) { return rig.matrix(DType::f32, rows, across); };
  const Matrix sums = in_fp32(cols);
  const auto product = [&, rows = rows, is_backward = is_backward](Index terms, const Matrix& so_far) {
    const float deviation = 1 / std::sqrt(static_cast<float>(terms));
    const Gemm gemm{drawn(rows, terms, 1),
                    is_backward ? drawn(terms, cols, deviation) : drawn(cols, terms, deviation),
                    sums,
                    so_far,
                    false,
                    !is_backward};
    make_backend("portable", device())->multiply(gemm);
    return gemm;
  };
  Gemm wide = product(inner, {});
  wide.out = rig.matrix(DType::bf16, rows, cols);
  Epilogue epilogue{rank > 0 ? product(rank, sums) : Gemm{}, nullptr, used, {kind}};
  if (rank > 0) epilogue.used = rig.table(pieces_of({used}), rows);  // as a decoder tells them
  Activation& activation = epilogue.activation;
  if (kind != Kind::none) activation.result = rig.matrix(DType::bf16, rows, is_backward ? inputs : width);
  if (is_backward) activation.inputs = drawn(rows, inputs, 2);
  if (!is_backward && kind != Kind::swiglu) epilogue.bias = rig.array(normal_values(cols, 5));
  if (!backend->multiply_fused(wide, epilogue)) SKIP("it needs Hopper");

  const Matrix expected =
      is_backward && kind == Kind::tanh_gelu ? sums : in_fp32(is_backward ? inputs : width);
  if (is_backward) {
    const Matrix saved = rig.matrix(DType::f32, rows, inputs, read(activation.inputs));
    kind == Kind::swiglu ? swiglu_backward(device(), {saved}, {sums, expected})
                         : gelu_backward(device(), Gelu::tanh, saved, sums);
  } else {
    kind == Kind::swiglu ? swiglu(device(), {sums}, expected)
                         : add_bias_gelu(device(), Gelu::tanh, sums, epilogue.bias, used, sums, {expected});
    CHECK(relative_error(read(wide.out), read(sums)) < 0x1p-8);
  }
  // An activation has its inputs' roundings, and its own.
  if (kind != Kind::none) CHECK(relative_error(read(activation.result), read(expected)) < 0x1p-7);
}

}  // namespace
}  // namespace sheaf::test
