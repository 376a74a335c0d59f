#include "check/values.hpp"

#include <algorithm>
#include <cstring>
#include <limits>

#include "core/random.hpp"

namespace sheaf::check {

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

std::vector<float> used_rows_of(const std::vector<float>& values, const std::vector<Piece>& pieces,
                                Index cols) {
  std::vector<float> used(values.size());
  for (const Piece& piece : pieces) {
    const Index first = piece.first_row * cols;
    std::copy_n(values.begin() + first, piece.length * cols, used.begin() + first);
  }
  return used;
}

}  // namespace sheaf::check
