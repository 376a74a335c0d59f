#include "checkpoint/stored_type.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

namespace sheaf {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

float from_f64(double value) { return static_cast<float>(value); }
float from_f32(float value) { return value; }
float from_bf16(Bf16 value) { return static_cast<float>(value); }

/// Selects by masks so that the loop vectorises, and forms no fp32 subnormal, which is slow or flushed.
float from_f16(std::uint16_t half) {
  const std::uint32_t magnitude = half & 0x7fffU;
  const std::uint32_t is_small = magnitude < 0x0400U ? ~0U : 0U;
  const std::uint32_t is_special = magnitude >= 0x7c00U ? ~0U : 0U;
  const std::uint32_t normal = ((magnitude << 13) + ((127U - 15U) << 23)) | (is_special & 0x7f800000U);
  const auto small =
      bits_as<std::uint32_t>(static_cast<float>(static_cast<std::int32_t>(magnitude)) * 0x1p-24F);
  return bits_as<float>((small & is_small) | (normal & ~is_small) | (half & 0x8000U) << 16);
}

float from_e5m2(std::uint8_t byte) { return from_f16(static_cast<std::uint16_t>(byte << 8)); }

/// The same fields as a half's, with a bias of 7 for 15; no infinity, and one NaN of each sign.
float from_e4m3(std::uint8_t byte) {
  if ((byte & 0x7fU) == 0x7fU) return std::numeric_limits<float>::quiet_NaN();
  return 0x1p8F * from_f16(static_cast<std::uint16_t>((byte & 0x80U) << 8 | (byte & 0x7fU) << 7));
}

template <class Stored, float (*widen)(Stored)>
void convert(const char* from, std::span<float> to) {
  for (std::size_t i = 0; i < to.size(); ++i) {
    Stored value;
    std::memcpy(&value, from + i * sizeof(Stored), sizeof(Stored));
    to[i] = widen(value);
  }
}

double to_f64(float value) { return value; }
Bf16 to_bf16(float value) { return Bf16(value); }

/// To the nearest, ties to even.
std::uint16_t to_f16(float value) {
  const auto bits = bits_as<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  std::uint32_t half = 0;
  if (magnitude > 0x7f800000U) {
    half = 0x7e00U;
  } else if (magnitude < bits_as<std::uint32_t>(0x1p-14F)) {
    half = static_cast<std::uint32_t>(std::nearbyint(bits_as<float>(magnitude) * 0x1p24F));
  } else {
    half = std::min((magnitude - ((127U - 15U) << 23) + 0xfffU + ((magnitude >> 13) & 1U)) >> 13, 0x7c00U);
  }
  return static_cast<std::uint16_t>(half | (bits >> 16 & 0x8000U));
}

template <class Stored, Stored (*narrow)(float)>
void store(std::span<const float> from, char* to) {
  for (std::size_t i = 0; i < from.size(); ++i) {
    const Stored value = narrow(from[i]);
    std::memcpy(to + i * sizeof(Stored), &value, sizeof(Stored));
  }
}

constexpr auto types = std::to_array<StoredType>({
    {"F64", 8, convert<double, from_f64>, store<double, to_f64>},
    {"F32", 4, convert<float, from_f32>, store<float, from_f32>},
    {"F16", 2, convert<std::uint16_t, from_f16>, store<std::uint16_t, to_f16>},
    {"BF16", 2, convert<Bf16, from_bf16>, store<Bf16, to_bf16>},
    {"F8_E5M2", 1, convert<std::uint8_t, from_e5m2>},
    {"F8_E4M3", 1, convert<std::uint8_t, from_e4m3>},
    {"BOOL", 1, nullptr},
    {"I8", 1, nullptr},
    {"U8", 1, nullptr},
    {"I16", 2, nullptr},
    {"U16", 2, nullptr},
    {"I32", 4, nullptr},
    {"U32", 4, nullptr},
    {"I64", 8, nullptr},
    {"U64", 8, nullptr},
});

}  // namespace

Index elements_of(const std::vector<Index>& shape) {
  return std::accumulate(shape.begin(), shape.end(), Index{1}, std::multiplies<>());
}

const StoredType* find_stored_type(std::string_view name) {
  const auto* const found = std::ranges::find(types, name, &StoredType::name);
  return found == types.end() ? nullptr : found;
}

void store_unbiased(const StoredType& type, std::span<const float> from, char* to, Random random,
                    Index first) {
  type.store(from, to);
  std::vector<float> nearest(from.size());
  type.convert(to, nearest);
  // In both types the next bit pattern has the next magnitude.
  std::vector<std::uint16_t> other_bits(from.size());
  std::memcpy(other_bits.data(), to, from.size() * sizeof(std::uint16_t));
  for (std::size_t i = 0; i < from.size(); ++i)
    other_bits[i] += std::abs(from[i]) < std::abs(nearest[i]) ? -1 : 1;
  std::vector<float> other(from.size());
  type.convert(reinterpret_cast<const char*>(other_bits.data()), other);
  for (std::size_t i = 0; i < from.size(); ++i) {
    // False beside an infinity or a NaN.
    if (random.uniform(first + i) < (from[i] - nearest[i]) / (other[i] - nearest[i]))
      std::memcpy(to + i * sizeof(std::uint16_t), &other_bits[i], sizeof(std::uint16_t));
  }
}

}  // namespace sheaf
