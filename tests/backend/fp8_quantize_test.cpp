#include <algorithm>
#include <catch2/generators/catch_generators.hpp>

#include "forms.hpp"
#include "support/fp8.hpp"

#ifdef SHEAF_WITH_CUDA
#include "cuda/backend.hpp"
#include "cuda/quant/codes.hpp"

namespace sheaf::test {
namespace {

using cuda::fp8::Codes;
using cuda::fp8::Copies;
using cuda::fp8::Format;

int fraction_bits(Format format) { return format == Format::e4m3 ? 3 : 2; }
int least_exponent(Format format) { return format == Format::e4m3 ? -6 : -14; }

double decode(std::uint8_t code, Format format) {
  const int bits = fraction_bits(format);
  const int exponent = (code & 0x7f) >> bits;
  const int fraction = (code & ((1 << bits) - 1)) + (exponent > 0 ? 1 << bits : 0);
  return std::ldexp(code >= 0x80 ? -fraction : fraction,
                    std::max(exponent, 1) - 1 + least_exponent(format) - bits);
}

/// To the nearest, ties to even, with no largest value: a clipped code differs from it.
double rounded(double value, Format format) {
  const int last =
      std::max(value == 0 ? -99 : std::ilogb(value), least_exponent(format)) - fraction_bits(format);
  return std::ldexp(std::nearbyint(std::ldexp(value, -last)), last);
}

/// `expected(row, col)` is in units of the scale.
Index count_wrong(const Codes& codes, const std::function<double(Index, Index)>& expected) {
  const std::vector<std::uint8_t> bytes =
      device().download(codes.data, (codes.rows - 1) * codes.stride + codes.cols);
  Index wrong = 0;
  for (Index row = 0; row < codes.rows; ++row) {
    for (Index col = 0; col < codes.cols; ++col) {
      const double got = decode(bytes[row * codes.stride + col], codes.format);
      wrong += got == rounded(expected(row, col), codes.format) ? 0 : 1;
    }
  }
  return wrong;
}

void check_casts() {
  const Format format = GENERATE(Format::e4m3, Format::e5m2);
  const auto sizes = GENERATE(table<Index, Index>({{2, 1}, {128, 256}, {2181, 131}}));
  const Index rows = std::get<0>(sizes);
  const Index cols = std::get<1>(sizes);
  const float deviation = GENERATE(0.0F, 0x1p-60F, 0x1p40F);
  const float outlier = GENERATE(0.0F, 0x1p50F);
  CAPTURE(format, rows, cols, deviation, outlier);

  std::vector<float> values = normal_values(rows * cols, 1, deviation);
  values[cols] += outlier;  // in the second row, which the sample of a tall matrix leaves out
  std::vector<float> factors(rows, 0.75F);
  factors[0] = 0;
  values[0] = NAN;

  Rig rig;
  const Matrix from = rig.matrix(DType::bf16, rows, cols, values);
  values = read(from);
  Arena arena(rig.poisoned(Index{4} << 20));
  const Copies to = Copies::lay_out(format, rows, cols, &arena, &arena);
  cuda::fp8::quantize(cuda::context_of(device()), from, to, rig.array(factors));

  const double scale = device().download(&to.plain.scale->value, 1)[0];
  double peak = 0;
  const auto expected = [&](Index row, Index col) {
    const double value = row == 0 || row >= rows || col >= cols ? 0 : 0.75 * values[row * cols + col] / scale;
    peak = std::max(peak, std::abs(value));
    return value;
  };
  CHECK(count_wrong(to.plain, expected) == 0);
  CHECK(count_wrong(to.transposed, [&](Index col, Index row) { return expected(row, col); }) == 0);
  CHECK(scale == std::ldexp(1, std::ilogb(scale)));
  CHECK((peak == 0 || peak >= (format == Format::e4m3 ? 64 : 128)));
}

void check_filled_rows() {
  const Index period = 3 * Codes::line;
  const Index cols = 144;
  const std::int32_t count = GENERATE(0, 64, 128, 200, 384);
  CAPTURE(count);
  std::vector<float> values = normal_values(2 * period * cols, 1);
  for (Index i = 0; i < std::ssize(values); ++i) {
    if (i / cols % period >= count) values[i] = NAN;
  }

  Rig rig;
  const Matrix from = rig.matrix(DType::bf16, 2 * period, cols, values);
  values = read(from);
  Arena arena(rig.poisoned(Index{4} << 20));
  const Copies to = Copies::lay_out(Format::e4m3, from.rows, cols, &arena, &arena);
  cuda::fp8::quantize(cuda::context_of(device()), from, to, nullptr,
                      {rig.array(std::vector{count}), static_cast<int>(period)});

  const double scale = device().download(&to.plain.scale->value, 1)[0];
  const Index written = std::min(period, round_up(count + 1, Codes::line));
  for (const Index first : {Index{0}, period}) {
    const auto expected = [&](Index row, Index col) {
      return row < count && col < cols ? values[(first + row) * cols + col] / scale : 0;
    };
    Codes plain = to.plain;
    plain.data += first * plain.stride;
    plain.rows = written;
    Codes transposed = to.transposed;
    transposed.data += first;
    transposed.cols = written;
    CHECK(count_wrong(plain, expected) == 0);
    CHECK(count_wrong(transposed, [&](Index col, Index row) { return expected(row, col); }) == 0);
  }
}

}  // namespace
}  // namespace sheaf::test
#endif

TEST_CASE("a cast to fp8 gives the nearest codes in both layouts, clips nothing and wastes little range") {
  sheaf::test::fp8_backend();
#ifdef SHEAF_WITH_CUDA
  sheaf::test::check_casts();
#endif
}

TEST_CASE("a cast to fp8 reads only the filled rows, and ends them with zeros") {
  sheaf::test::fp8_backend();
#ifdef SHEAF_WITH_CUDA
  sheaf::test::check_filled_rows();
#endif
}
