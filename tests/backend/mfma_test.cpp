#include "hip/mfma.hpp"

#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

namespace sheaf::test {
namespace {

/// V_MFMA_F32_16X16X16BF16_1K of CDNA 2, which is V_MFMA_F32_16X16X16_BF16 in CDNA 3, with the places that
/// AMD's Matrix Instruction Calculator gives for both:
///   A[i][k], B[k][j]   element k % 4 of lane 16 × (k / 4) + i, or + j
///   D[i][j]            register i % 4 of lane 16 × (i / 4) + j
struct EmulatedWave {
  struct Registers {
    std::array<float, 4> a;
    std::array<float, 4> b;
    float* d;
  };

  static inline int current = 0;
  static inline std::array<Registers, 64> lanes;

  /// Runs once the last lane has come to it.
  template <class Operand>
  static void mfma(const Operand& a, const Operand& b, float (&sums)[4]) {
    for (int i = 0; i < 4; ++i) {
      lanes.at(current).a.at(i) = bits_as<float>(std::uint32_t{a.term[i]} << 16);
      lanes.at(current).b.at(i) = bits_as<float>(std::uint32_t{b.term[i]} << 16);
    }
    lanes.at(current).d = sums;
    for (int i = 0; i < 16 && current == 63; ++i) {
      for (int j = 0; j < 16; ++j) {
        for (int k = 0; k < 16; ++k) {
          lanes.at(16 * (i / 4) + j).d[i % 4] +=
              lanes.at(16 * (k / 4) + i).a.at(k % 4) * lanes.at(16 * (k / 4) + j).b.at(k % 4);
        }
      }
    }
  }
};

TEST_CASE("AMD's matrix cores, emulated, put each sum where the tile product looks for it") {
  using Cores = hip::Mfma<EmulatedWave>;
  const bool a_along_rows = GENERATE(false, true);
  const bool b_along_rows = GENERATE(false, true);
  constexpr int stride = 24;
  // Small integers, so that every sum is exact.
  const auto left = [](int line, int term) {
    return static_cast<float>((7 * line + 3 * term * term) % 19 - 9);
  };
  const auto right = [](int line, int term) {
    return static_cast<float>((line * line + 5 * term) % 23 - 11);
  };
  std::array<Bf16, std::size_t{16} * stride> a{};
  std::array<Bf16, std::size_t{16} * stride> b{};
  for (int line = 0; line < 16; ++line) {
    for (int term = 0; term < 16; ++term) {
      a.at(a_along_rows ? line * stride + term : term * stride + line) = Bf16(left(line, term));
      b.at(b_along_rows ? line * stride + term : term * stride + line) = Bf16(right(line, term));
    }
  }
  float sums[Cores::lanes][1][4] = {};
  int& lane = EmulatedWave::current;
  for (lane = 0; lane < Cores::lanes; ++lane) {
    Cores::multiply_add(sums[lane], Cores::load(lane, a.data(), stride, a_along_rows, false),
                        Cores::load(lane, b.data(), stride, b_along_rows, true));
  }

  std::array<int, 256> owners{};
  std::array<int, 64> sharers{};
  for (lane = 0; lane < Cores::lanes; ++lane) {
    const int row = Cores::row(lane, 0);
    for (int i = 0; i < 4; ++i) {
      float expected = 0;
      const int col = Cores::col(lane, i);
      for (int term = 0; term < 16; ++term) expected += left(row, term) * right(col, term);
      CHECK(sums[lane][0][i] == expected);
      CHECK((i % 2 == 0 || col == Cores::col(lane, i - 1) + 1));
      CHECK(++owners.at(row * 16 + col) == 1);
    }
    CHECK(++sharers.at(row * 4 + Cores::sharer(lane)) == 1);
  }
}

}  // namespace
}  // namespace sheaf::test
