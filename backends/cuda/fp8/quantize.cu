#include "cuda/fp8/tiles.cuh"

// A cast reads its matrix once. It guesses the scale from a sample of the rows, and checks every value
// against the guess. Only if one would overflow does a last kernel cast again, with the exact scale.

namespace sheaf::cuda::fp8 {
namespace {

/// Binades left free above the sample. The rest may be 3.5 times as large in e4m3, and 224 times in e5m2.
template <Format format>
constexpr int headroom = format == Format::e4m3 ? 1 : 7;

enum class Round : std::uint8_t { guess, repair };

struct Source {
  MatrixOf<Bf16> matrix;
  const float* row_factors;

  __device__ __forceinline__ float factor(Index row) const {
    return row >= matrix.rows ? 0 : row_factors != nullptr ? row_factors[row] : 1;
  }

  /// Eight values. Those past the last column may hold anything: see `trimmed`.
  __device__ __forceinline__ uint4 load(Index row, Index col) const {
    return row < matrix.rows && col < matrix.cols ? *reinterpret_cast<const uint4*>(&matrix(row, col))
                                                  : uint4{};
  }

  /// Zeros past the last column, and for a factor of zero.
  __device__ __forceinline__ uint4 trimmed(uint4 values, Index col, float factor) const {
    const int count = factor == 0 ? 0 : static_cast<int>(min(matrix.cols - col, Index{patch}));
    if (count == patch) return values;
    const auto kept = [&](int first) { return count > first + 1 ? ~0U : count > first ? 0xffffU : 0U; };
    return {values.x & kept(0), values.y & kept(2), values.z & kept(4), values.w & kept(6)};
  }
};

__device__ __forceinline__ std::uint32_t peak_of(uint4 values, float factor) {
  constexpr std::uint32_t no_signs = 0x7fff7fffU;
  const std::uint32_t pair = __vmaxu2(__vmaxu2(values.x & no_signs, values.y & no_signs),
                                      __vmaxu2(values.z & no_signs, values.w & no_signs));
  return magnitude(__uint_as_float(max(pair << 16, pair & 0xffff0000U)) * factor);
}

/// The order of the warps does not matter to a maximum.
__device__ __forceinline__ void raise(std::uint32_t* largest, std::uint32_t peak) {
  peak = __reduce_max_sync(all_lanes, peak);
  if (lane_index() == 0 && peak > 0 && peak > __ldcg(largest)) atomicMax(largest, peak);
}

__global__ __launch_bounds__(tile_threads) void sample_kernel(Source source, Index step, Scale* scale) {
  const Index row = blockIdx.x * step;
  const float factor = source.factor(row);
  std::uint32_t peak = 0;
#pragma unroll 4
  for (Index col = threadIdx.x * patch; col < source.matrix.cols; col += tile_threads * patch) {
    peak = max(peak, peak_of(source.trimmed(source.load(row, col), col, factor), factor));
  }
  raise(&scale->sampled, peak);
}

template <Format format>
__device__ __forceinline__ std::uint32_t pack_pairs(std::uint32_t first, std::uint32_t second, float factor) {
  const float2 low = unpack_bf16(first);
  const float2 high = unpack_bf16(second);
  return pack<format>(low.x * factor, low.y * factor, high.x * factor, high.y * factor);
}

/// Returns the largest magnitude that this thread met, before `multiplier`.
template <Format format>
__device__ __forceinline__ std::uint32_t cast_tile(const Source& source, const Copies& to, Index top,
                                                   Index left, float multiplier) {
  Patch own{top, left};
  uint4 values[patch];
  float factors[patch];
#pragma unroll
  for (int i = 0; i < patch; ++i) {
    values[i] = source.load(own.row(i), own.col());
    factors[i] = source.factor(own.row(i));
  }
  std::uint32_t peak = 0;
#pragma unroll
  for (int i = 0; i < patch; ++i) {
    const uint4 row = source.trimmed(values[i], own.col(), factors[i]);
    const float factor = factors[i] * multiplier;
    peak = max(peak, peak_of(row, factors[i]));
    own.codes[i] = {pack_pairs<format>(row.x, row.y, factor), pack_pairs<format>(row.z, row.w, factor)};
  }
  if (to.plain) own.store(to.plain);
  if (to.transposed) own.store_transposed(to.transposed);
  return peak;
}

template <Format format, Round round>
__global__ __launch_bounds__(tile_threads, 3) void cast_kernel(Source source, Copies to, Bands tiles,
                                                               Scale* scale) {
  const auto cast = [&](int index, float multiplier) {
    const int2 at = tiles[index];
    return cast_tile<format>(source, to, Index{at.x} * tile, Index{at.y} * tile, multiplier);
  };
  const float guess = multiplier_for<format>(scale->sampled, headroom<format>);
  if constexpr (round == Round::guess) {
    const std::uint32_t peak = cast(static_cast<int>(blockIdx.x), guess);
    raise(&scale->exceeded, __uint_as_float(peak) * guess <= largest(format) ? 0 : peak);
  } else {
    const std::uint32_t exceeded = scale->exceeded;
    const float multiplier = exceeded == 0 ? guess : multiplier_for<format>(exceeded);
    if (blockIdx.x == 0 && threadIdx.x == 0) scale->value = is_finite(exceeded) ? 1 / multiplier : NAN;
    for (unsigned index = blockIdx.x; exceeded != 0 && index < tiles.count(); index += gridDim.x) {
      cast(static_cast<int>(index), multiplier);
      __syncthreads();
    }
  }
}

template <Format format>
void launch(const Context& context, const Source& source, const Copies& to) {
  const Index rows = std::max<Index>(source.matrix.rows, 1);
  const Bands tiles{gemm::count_of(rows, tile), gemm::count_of(source.matrix.cols, tile)};
  Scale* scale = to.either().scale;
  // An odd step does not fall in with a pattern of the rows, such as that of heads.
  const int step = static_cast<int>(std::clamp<Index>(rows / 256, 1, 64)) | 1;
  const int repairers = std::min(tiles.count(), 3 * context.multiprocessors);
  check(cudaMemsetAsync(scale, 0, sizeof(Scale), context.stream), "clearing an fp8 scale");
  sample_kernel<<<gemm::count_of(rows, step), tile_threads, 0, context.stream>>>(source, step, scale);
  cast_kernel<format, Round::guess>
      <<<tiles.count(), tile_threads, 0, context.stream>>>(source, to, tiles, scale);
  cast_kernel<format, Round::repair>
      <<<repairers, tile_threads, 0, context.stream>>>(source, to, tiles, scale);
  check(cudaGetLastError(), "launching a cast to fp8");
}

}  // namespace

void quantize(const Context& context, const Matrix& from, const Copies& to, const float* row_factors) {
  gemm::require_aligned(from, "a factor of an fp8 product");
  const Source source{from.as<Bf16>(), row_factors};
  (to.either().format == Format::e4m3 ? launch<Format::e4m3> : launch<Format::e5m2>)(context, source, to);
}

}  // namespace sheaf::cuda::fp8
