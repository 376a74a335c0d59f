#pragma once

#include "cuda/quant/tiles.cuh"

// A cast reads its matrix once. It guesses the scale from a sample of the rows, and checks every value
// against the guess. Only if one would overflow does a last kernel cast again, with the exact scale.

namespace sheaf::cuda::fp8 {

/// Binades left free above the sample. The rest may be 3.5 times as large in e4m3, and 224 times in e5m2.
template <Format format>
inline constexpr int headroom = format == Format::e4m3 ? 1 : 7;

enum class Round : std::uint8_t { guess, repair };

/// Value `i` of eight in bf16.
__device__ __forceinline__ float value_of(uint4 eight, int i) {
  const float2 pair = unpack_bf16(i < 2 ? eight.x : i < 4 ? eight.y : i < 6 ? eight.z : eight.w);
  return i % 2 == 0 ? pair.x : pair.y;
}

/// Zeros outside the matrix, but for the rest of a row's last eight, which may hold anything.
__device__ __forceinline__ uint4 load_eight(const MatrixOf<Bf16>& matrix, Index row, Index col) {
  return row < matrix.rows && col < matrix.cols ? *reinterpret_cast<const uint4*>(&matrix(row, col))
                                                : uint4{};
}

/// A `Transform` turns a matrix's values into those that are cast, and leaves zeros as they are. It reads
/// what else it needs with `load`, for eight columns at a time.
struct Unchanged {
  static constexpr int blocks = 3;  ///< that a multiprocessor's registers should hold
  struct Loaded {};

  __device__ __forceinline__ Loaded load(Index /*row*/, Index /*col*/) const { return {}; }
  __device__ __forceinline__ float operator()(float value, Loaded, Index /*col*/, int /*i*/) const {
    return value;
  }
};

template <class Transform>
struct Source {
  /// Eight columns of one row.
  struct Loaded {
    uint4 values;
    typename Transform::Loaded more;
    float factor;
  };

  MatrixOf<Bf16> matrix;
  const float* row_factors;
  Transform transform;
  FilledRows filled;

  /// A copy whose matrix ends with the filled rows of the period that has `row`.
  __device__ __forceinline__ Source around(int row) const {
    Source own = *this;
    if (filled.count != nullptr) own.matrix.rows = row - row % filled.period + *filled.count;
    return own;
  }

  __device__ __forceinline__ Loaded load(Index row, Index col) const {
    const float factor = row >= matrix.rows ? 0 : row_factors != nullptr ? row_factors[row] : 1;
    return {load_eight(matrix, row, col), transform.load(row, col), factor};
  }

  /// Gives the values without their row's factor, and returns their largest magnitude with it. They are zeros
  /// past the last column, and for a factor of zero.
  __device__ __forceinline__ std::uint32_t unpack(const Loaded& loaded, Index col,
                                                  float (&values)[patch]) const {
    const int count = loaded.factor == 0 ? 0 : static_cast<int>(min(matrix.cols - col, Index{patch}));
    uint4 eight = loaded.values;
    if (count != patch) {
      const auto kept = [&](int first) { return count > first + 1 ? ~0U : count > first ? 0xffffU : 0U; };
      eight = {eight.x & kept(0), eight.y & kept(2), eight.z & kept(4), eight.w & kept(6)};
    }
    float peak = 0;
#pragma unroll
    for (int i = 0; i < patch; ++i) {
      values[i] = transform(value_of(eight, i), loaded.more, col, i);
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(peak) : "f"(fabsf(values[i])));
    }
    return magnitude(peak * loaded.factor);
  }
};

/// The order of the warps does not matter to a maximum.
__device__ __forceinline__ void raise(std::uint32_t* largest, std::uint32_t peak) {
  peak = __reduce_max_sync(all_lanes, peak);
  if (lane_index() == 0 && peak > 0 && peak > __ldcg(largest)) atomicMax(largest, peak);
}

template <class Transform>
__global__ __launch_bounds__(tile_threads) void sample_kernel(Source<Transform> whole, Index step,
                                                              Scale* scale) {
  const Source<Transform> source = whole.around(static_cast<int>(blockIdx.x * step));
  std::uint32_t peak = 0;
#pragma unroll 4
  for (Index col = threadIdx.x * patch; col < source.matrix.cols; col += tile_threads * patch) {
    float values[patch];
    peak = max(peak, source.unpack(source.load(blockIdx.x * step, col), col, values));
  }
  raise(&scale->sampled, peak);
}

/// Returns the largest magnitude that this thread met, before `multiplier`.
template <Format format, class Transform>
__device__ __forceinline__ std::uint32_t cast_tile(const Source<Transform>& source, const Copies& to,
                                                   Index top, Index left, float multiplier) {
  Patch own{top, left};
  typename Source<Transform>::Loaded loaded[patch];
#pragma unroll
  for (int i = 0; i < patch; ++i) loaded[i] = source.load(own.row(i), own.col());
  std::uint32_t peak = 0;
#pragma unroll
  for (int i = 0; i < patch; ++i) {
    float v[patch];
    peak = max(peak, source.unpack(loaded[i], own.col(), v));
    const float f = loaded[i].factor * multiplier;
    own.codes[i] = {pack<format>(v[0] * f, v[1] * f, v[2] * f, v[3] * f),
                    pack<format>(v[4] * f, v[5] * f, v[6] * f, v[7] * f)};
  }
  if (to.plain) own.store(to.plain);
  if (to.transposed) own.store_transposed(to.transposed);
  return peak;
}

template <Format format, Round round, class Transform>
__global__ __launch_bounds__(tile_threads, Transform::blocks) void cast_kernel(Source<Transform> source,
                                                                               Copies to, Bands tiles,
                                                                               Scale* scale) {
  const auto run = [&](int index, float multiplier) {
    const int2 at = tiles[index];
    const Index top = Index{at.x} * tile;
    const Source<Transform> own = source.around(static_cast<int>(top));
    return top > own.matrix.rows ? 0U : cast_tile<format>(own, to, top, Index{at.y} * tile, multiplier);
  };
  const float guess = multiplier_for<format>(scale->sampled, headroom<format>);
  if constexpr (round == Round::guess) {
    const std::uint32_t peak = run(static_cast<int>(blockIdx.x), guess);
    raise(&scale->exceeded, __uint_as_float(peak) * guess <= largest(format) ? 0 : peak);
  } else {
    const std::uint32_t exceeded = scale->exceeded;
    const float multiplier = exceeded == 0 ? guess : multiplier_for<format>(exceeded);
    if (blockIdx.x == 0 && threadIdx.x == 0) scale->value = is_finite(exceeded) ? 1 / multiplier : NAN;
    for (unsigned index = blockIdx.x; exceeded != 0 && index < tiles.count(); index += gridDim.x) {
      run(static_cast<int>(index), multiplier);
      __syncthreads();
    }
  }
}

/// `quantize`, after `transform`.
template <Format format, class Transform>
void cast(const Context& context, const Matrix& from, const Copies& to, const float* row_factors,
          Transform transform, FilledRows filled = {}) {
  require_aligned(from, "an operand of an fp8 GEMM");
  const Source<Transform> source{typed<Bf16>(from), row_factors, transform, filled};
  const Index rows = std::max<Index>(source.matrix.rows, 1);
  const Bands tiles{gemm::count_of(rows, tile), gemm::count_of(source.matrix.cols, tile)};
  Scale* scale = to.either().scale;
  // An odd step does not fall in with a pattern of the rows, such as that of heads.
  const int step = static_cast<int>(std::clamp<Index>(rows / 256, 1, 64)) | 1;
  const int repairers = std::min(tiles.count(), Transform::blocks * context.multiprocessors);
  check(cudaMemsetAsync(scale, 0, sizeof(Scale), context.stream), "clearing an fp8 scale");
  sample_kernel<<<gemm::count_of(rows, step), tile_threads, 0, context.stream>>>(source, step, scale);
  cast_kernel<format, Round::guess>
      <<<tiles.count(), tile_threads, 0, context.stream>>>(source, to, tiles, scale);
  cast_kernel<format, Round::repair>
      <<<repairers, tile_threads, 0, context.stream>>>(source, to, tiles, scale);
  check(cudaGetLastError(), "launching a cast to fp8");
}

}  // namespace sheaf::cuda::fp8
