#include "support/rig.hpp"

#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <cstring>
#include <limits>

#include "backend/registry.hpp"
#include "core/random.hpp"
#include "kernels/dispatch.hpp"
#include "kernels/pieces.hpp"

namespace sheaf::test {
namespace {

/// Lays something out twice, as a run does: once to size its block, and once in it.
template <class LayOut>
auto lay_out_in(Rig& rig, LayOut lay_out) {
  Arena counter;
  lay_out(counter);
  Arena arena(rig.poisoned(counter.peak()));
  return lay_out(arena);
}

template <class T>
std::vector<T> download_span(const Matrix& m) {
  return device().download(static_cast<const T*>(m.data), m.rows == 0 ? 0 : (m.rows - 1) * m.stride + m.cols);
}

}  // namespace

const Device& device() {
  static const std::string missing = missing_hardware();
  if (!missing.empty()) SKIP(missing);
  static const Device shared;
  return shared;
}

std::vector<float> normal_values(Index count, std::uint64_t seed, float deviation) {
  const Random random(seed);
  std::vector<float> values(count);
  for (Index i = 0; i < count; ++i) values[i] = static_cast<float>(Bf16(deviation * random.normal(i)));
  return values;
}

double relative_error(std::span<const float> a, std::span<const float> b, double floor) {
  constexpr double infinite = std::numeric_limits<double>::infinity();
  if (a.size() != b.size()) return infinite;
  double difference = 0;
  double size = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    difference += (double{a[i]} - b[i]) * (double{a[i]} - b[i]);
    size += double{b[i]} * b[i];
  }
  return std::isfinite(difference) ? std::sqrt(difference) / std::max(std::sqrt(size), floor) : infinite;
}

bool same_bits(std::span<const float> a, std::span<const float> b) {
  return a.size() == b.size() && (a.empty() || std::memcmp(a.data(), b.data(), a.size_bytes()) == 0);
}

std::vector<Piece> pieces_of(const std::vector<Index>& lengths, Index gap) {
  std::vector<Piece> pieces;
  std::int32_t row = 0;
  for (const Index length : lengths) {
    pieces.push_back(
        {0, static_cast<std::int32_t>(pieces.size()), 0, row, static_cast<std::int32_t>(length)});
    if (length > 0) row += static_cast<std::int32_t>(length + gap);
  }
  return pieces;
}

void* Rig::poisoned(Index bytes) {
  void* data = blocks_.emplace_back(device().allocate("Test::buffer", bytes)).get();
  device().fill(data, 0xff, bytes);
  return data;
}

Matrix Rig::matrix(DType type, Index rows, Index cols) {
  return lay_out_in(*this, [&](Arena& arena) { return arena.matrix(type, rows, cols); });
}

Matrix Rig::matrix(DType type, Index rows, Index cols, std::span<const float> values) {
  const Matrix result = matrix(type, rows, cols);
  write(result, values);
  return result;
}

PieceTable Rig::table(const std::vector<Piece>& pieces, Index rows) {
  const PieceTable result =
      lay_out_in(*this, [&](Arena& arena) { return lay_out_table(arena, std::ssize(pieces), rows, rows); });
  write(result, pieces);
  return result;
}

Dispatch Rig::dispatch(const PieceTable& table, const std::vector<std::int32_t>& experts_of,
                       const std::vector<float>& shares, Index experts, Index alignment) {
  const Dispatch result = lay_out_in(*this, [&](Arena& arena) {
    return lay_out_dispatch(arena, table.rows, experts, std::ssize(shares) / table.rows, alignment);
  });
  write(result, table, experts_of, shares);
  return result;
}

void write(const Matrix& matrix, std::span<const float> values) {
  REQUIRE(std::ssize(values) == matrix.rows * matrix.cols);
  with_scalar(matrix.type, [&]<class T>(T) {
    std::vector<T> stored = download_span<T>(matrix);  // keeps what lies between the rows
    for (Index r = 0; r < matrix.rows; ++r) {
      for (Index c = 0; c < matrix.cols; ++c)
        stored[r * matrix.stride + c] = static_cast<T>(values[r * matrix.cols + c]);
    }
    device().upload<T>(static_cast<T*>(matrix.data), stored);
  });
}

std::vector<float> read(const Matrix& matrix) {
  std::vector<float> values(matrix.rows * matrix.cols);
  with_scalar(matrix.type, [&]<class T>(T) {
    const std::vector<T> stored = download_span<T>(matrix);
    for (Index r = 0; r < matrix.rows; ++r) {
      for (Index c = 0; c < matrix.cols; ++c)
        values[r * matrix.cols + c] = static_cast<float>(stored[r * matrix.stride + c]);
    }
  });
  return values;
}

void write(const PieceTable& table, const std::vector<Piece>& pieces) {
  REQUIRE(std::ssize(pieces) == table.slots);
  device().upload<Piece>(table.pieces, pieces);
  index_pieces(device(), table);
}

void write(const Dispatch& dispatch, const PieceTable& table, const std::vector<std::int32_t>& experts_of,
           const std::vector<float>& shares) {
  Rig rig;
  const Choices choices{rig.array(experts_of), rig.array(shares)};
  const ExpertTally tally = lay_out_in(
      rig, [&](Arena& arena) { return lay_out_tally(arena, table, dispatch.experts, dispatch.top_k); });
  tally_experts(device(), table, choices, tally);
  build_dispatch(device(), table, choices, tally, dispatch);
  device().fence();
}

}  // namespace sheaf::test
