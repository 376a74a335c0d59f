#include "cuda/quant/cast.cuh"

namespace sheaf::cuda::fp8 {
namespace {

__global__ __launch_bounds__(tile_threads) void transpose_kernel(Codes from, Codes to, Bands tiles) {
  const int2 at = tiles[static_cast<int>(blockIdx.x)];
  Patch own{Index{at.x} * tile, Index{at.y} * tile};
  own.load(from);
  own.store_transposed(to);
}

}  // namespace

Codes transpose(const Context& context, const Codes& from, Codes to) {
  const Bands tiles{gemm::count_of(from.rows, tile), gemm::count_of(from.cols, tile)};
  transpose_kernel<<<tiles.count(), tile_threads, 0, context.stream>>>(from, to, tiles);
  check(cudaGetLastError(), "transposing a weight in fp8");
  to.scale = from.scale;
  return to;
}

void quantize(const Context& context, const Matrix& from, const Copies& to, const float* row_factors,
              FilledRows filled) {
  if (to.either().format == Format::e4m3) {
    cast<Format::e4m3>(context, from, to, row_factors, Unchanged{}, filled);
  } else {
    cast<Format::e5m2>(context, from, to, row_factors, Unchanged{}, filled);
  }
}

}  // namespace sheaf::cuda::fp8
