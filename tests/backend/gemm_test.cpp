#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <sheaf/error.hpp>

#include "backend/registry.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

enum class Addend : std::uint8_t { none, separate, in_place };

struct Case {
  Index rows = 0;
  Index cols = 0;
  Index inner = 0;
  DType type = DType::f32;
  DType out_type = DType::f32;
  bool transpose_a = false;
  bool transpose_b = false;
  Addend addend = Addend::none;
  Index margin = 0;  ///< columns of NaN on each side of every matrix
};

std::vector<float> multiply_in_double(const Case& c, const std::vector<float>& a, const std::vector<float>& b,
                                      std::vector<float> sums) {
  for (Index i = 0; i < c.rows; ++i) {
    for (Index j = 0; j < c.cols; ++j) {
      double sum = c.addend == Addend::none ? 0.0 : sums[i * c.cols + j];
      for (Index k = 0; k < c.inner; ++k) {
        sum += double{a[c.transpose_a ? k * c.rows + i : i * c.inner + k]} *
               b[c.transpose_b ? j * c.inner + k : k * c.cols + j];
      }
      sums[i * c.cols + j] = static_cast<float>(sum);
    }
  }
  return sums;
}

void check_product(Backend& backend, const Case& c) {
  CAPTURE(backend.name(), c.rows, c.cols, c.inner, c.type, c.out_type, c.transpose_a, c.transpose_b, c.addend,
          c.margin);
  Rig rig;
  const auto framed = [&](DType type, Index rows, Index cols) {
    return rig.matrix(type, rows, cols + 2 * c.margin);
  };
  const auto filled = [&](DType type, Index rows, Index cols, bool transposed,
                          const std::vector<float>& values) {
    if (transposed) std::swap(rows, cols);
    const Matrix matrix = framed(type, rows, cols).col_range(c.margin, cols);
    write(matrix, values);
    return matrix;
  };
  const auto a = normal_values(c.rows * c.inner, 1);
  const auto b = normal_values(c.inner * c.cols, 2);
  const auto addend = normal_values(c.rows * c.cols, 3);
  const Matrix frame = framed(c.out_type, c.rows, c.cols);
  const auto margins = [&] {
    auto values = read(frame.col_range(0, c.margin));
    for (const float value : read(frame.col_range(c.margin + c.cols, c.margin))) values.push_back(value);
    return values;
  };
  const auto untouched = margins();

  Gemm product{.a = filled(c.type, c.rows, c.inner, c.transpose_a, a),
               .b = filled(c.type, c.inner, c.cols, c.transpose_b, b),
               .out = frame.col_range(c.margin, c.cols),
               .transpose_a = c.transpose_a,
               .transpose_b = c.transpose_b};
  if (c.addend == Addend::separate) product.addend = filled(c.out_type, c.rows, c.cols, false, addend);
  if (c.addend == Addend::in_place) product.addend = product.out;
  const auto run = [&] {
    if (c.addend == Addend::in_place) write(product.out, addend);
    backend.multiply(product);
    return read(product.out);
  };

  const auto result = run();
  // One rounding to bf16 errs by at most 2^-8 of each value.
  const double tolerance = c.out_type == DType::bf16 ? 0x1p-8 : 2e-6;
  CHECK(relative_error(result, multiply_in_double(c, a, b, addend)) <= tolerance);
  CHECK(same_bits(run(), result));
  CHECK(same_bits(margins(), untouched));
}

/// Every combination of types, transposes and addend.
void check_forms(Backend& backend, Case c) {
  for (const auto& [type, out_type] : {std::pair{DType::f32, DType::f32}, std::pair{DType::bf16, DType::bf16},
                                       std::pair{DType::bf16, DType::f32}}) {
    for (const int transposes : {0, 1, 2, 3}) {
      for (const Addend addend : {Addend::none, Addend::separate, Addend::in_place}) {
        c.type = type;
        c.out_type = out_type;
        c.transpose_a = (transposes & 1) != 0;
        c.transpose_b = (transposes & 2) != 0;
        c.addend = addend;
        check_product(backend, c);
      }
    }
  }
}

TEST_CASE("products match double precision") {
  const auto backend = make_backend(GENERATE(from_range(backend_names())), device());
  for (const Case& sizes : {Case{1, 1, 1}, Case{64, 64, 64}, Case{70, 131, 37}, Case{3, 17, 1201},
                            Case{270, 1, 16}, Case{13, 600, 8}, Case{67, 75, 83}}) {
    check_forms(*backend, sizes);
  }
}

TEST_CASE("products take unaligned windows of wider matrices and leave the rest alone") {
  const auto backend = make_backend(GENERATE(from_range(backend_names())), device());
  check_forms(*backend, {.rows = 45, .cols = 50, .inner = 33, .margin = 3});
}

TEST_CASE("a product of no terms is its addend or zero") {
  const auto backend = make_backend(GENERATE(from_range(backend_names())), device());
  check_forms(*backend, {.rows = 5, .cols = 9, .inner = 0, .margin = 8});
}

TEST_CASE("a product without outputs does nothing") {
  const auto backend = make_backend(GENERATE(from_range(backend_names())), device());
  check_forms(*backend, {.rows = 0, .cols = 9, .inner = 4, .margin = 8});
  check_forms(*backend, {.rows = 5, .cols = 0, .inner = 4, .margin = 8});
}

TEST_CASE("the registry picks the fastest backend and names the choices") {
  CHECK(backend_names().back() == "portable");
  CHECK(make_backend("auto", device())->name() == backend_names().front());
  CHECK_THROWS_AS(make_backend("tpu", device()), InputError);
  CHECK_THROWS_WITH(make_backend("tpu", device()), Catch::Matchers::ContainsSubstring("portable"));
}

}  // namespace

TEST_CASE("a product with an adapter's thin one is their sum, rounded once") {
  const std::unique_ptr<Backend> backend = make_backend("auto", device());
  const auto [rows, cols, inner, rank] =
      GENERATE(table<Index, Index, Index, Index>({{1, 8, 8, 1}, {300, 521, 133, 12}, {2100, 2312, 64, 80}}));
  const bool transposed = GENERATE(false, true);
  const Addend addend = GENERATE(Addend::none, Addend::separate, Addend::in_place);
  CAPTURE(rows, cols, inner, rank, transposed, addend);
  Rig rig;
  std::vector<float> expected = normal_values(rows * cols, 3);
  const Matrix added = addend == Addend::none ? Matrix{} : rig.matrix(DType::bf16, rows, cols, expected);
  const Matrix out = addend == Addend::in_place ? added : rig.matrix(DType::bf16, rows, cols);
  const auto product = [&, rows = rows, cols = cols](Index terms, Addend so_far) {
    const auto a = normal_values(rows * terms, terms);
    const auto b = normal_values(terms * cols, terms + 1000);
    const Case sizes{.rows = rows, .cols = cols, .inner = terms, .transpose_b = transposed, .addend = so_far};
    expected = multiply_in_double(sizes, a, b, expected);
    return Gemm{rig.matrix(DType::bf16, rows, terms, a),
                rig.matrix(DType::bf16, transposed ? cols : terms, transposed ? terms : cols, b),
                out,
                added,
                false,
                transposed};
  };
  if (backend->name() != "cuda") SKIP("only the cuda backend joins two products");
  const Gemm wide = product(inner, addend);
  if (!backend->multiply_fused(wide, {product(rank, Addend::separate)})) SKIP("it needs Hopper");
  CHECK(relative_error(read(out), expected) < 0x1p-8);
}
}  // namespace sheaf::test
