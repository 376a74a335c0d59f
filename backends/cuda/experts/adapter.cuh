#pragma once

#include "cuda/experts/bias.cuh"
#include "cuda/experts/halves.cuh"

namespace sheaf::cuda::experts {

/// The ranks that one matmul takes.
inline constexpr int rank_group = 8;

/// This lane's two of the ranks from `first` on, in one row. They are zeros past the last, or unless
/// `present`.
__device__ __forceinline__ std::uint32_t load_ranks(const MatrixOf<Bf16>& matrix, Index row, int first,
                                                    bool present = true) {
  const int rank = first + lane_index() % 4 * 2;
  if (!present || rank >= matrix.cols) return 0;
  return __ldg(reinterpret_cast<const std::uint32_t*>(&matrix(row, rank))) &
         (rank + 1 < matrix.cols ? ~0U : 0xffffU);
}

/// An epilogue that adds an adapter's `LowRank` and a bias to the sums before they are rounded, and passes
/// them on. Either may be absent.
template <class Epilogue, Halves halves, bool Biased>
struct WithAddends {
  static constexpr int pieces = Epilogue::pieces;
  using Held = typename Epilogue::Held;

  Epilogue inner;
  MatrixOf<Bf16> thin;
  MatrixOf<Bf16> factor;
  BiasRows bias;
  int cols;  ///< of one half

  __device__ __forceinline__ void prepare(Held& held, gemm::Place place, gemm::Staging staging) const {
    inner.prepare(held, place, staging);
    const int own = lane_index() * 8;
    if (Biased && bias.covers(output(place, own)))
      prefetch_to_l1(&bias.place(place.group, output(place, own)));
    if (thin.cols == 0) return;
    if (exists(place, own)) prefetch_to_l1(factor.row(factor_row(place, own)));
    prefetch_to_l1(thin.row(place.row + lane_index() / 2));
  }

  __device__ __forceinline__ void hold(Held& held, const gemm::Sums& sums, gemm::Place place,
                                       gemm::Staging staging) const {
    gemm::Sums all = sums;
    const int down = lane_index() / 4;
#pragma unroll 1
    for (int rank = 0; rank < thin.cols; rank += rank_group) {
      const std::uint32_t upper = load_ranks(thin, place.row + down, rank);
      const std::uint32_t lower = load_ranks(thin, place.row + down + 8, rank);
#pragma unroll
      for (int col = 0; col < gemm::tile_cols; col += 8) {
        float* const sum = all.value + col / 2;
        asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
            : "r"(upper), "r"(lower),
              "r"(load_ranks(factor, factor_row(place, col) + down, rank, exists(place, col))));
      }
    }
    if (Biased && bias.values.cols > 0) add_bias(all, place);
    inner.hold(held, all, place, staging);
  }

  __device__ __forceinline__ void finish(int piece, Held& held, gemm::Place place,
                                         gemm::Staging staging) const {
    inner.finish(piece, held, place, staging);
  }

 private:
  static constexpr int span = tile_span<halves>;

  __device__ __forceinline__ bool exists(gemm::Place place, int col) const {
    return place.col + col % span < cols;
  }

  /// Within one expert.
  __device__ __forceinline__ int output(gemm::Place place, int col) const {
    return col / span * cols + place.col + col % span;
  }

  __device__ __forceinline__ int factor_row(gemm::Place place, int col) const {
    return place.group * (gemm::tile_cols / span) * cols + output(place, col);
  }

  __device__ __forceinline__ void add_bias(gemm::Sums& sums, gemm::Place place) const {
    const float weights[2] = {bias.weight(place.row + sums.row(0)), bias.weight(place.row + sums.row(2))};
#pragma unroll
    for (int half = 0; half < gemm::tile_cols; half += span) {
      const int first = output(place, half) + sums.col(0);
      const float* const values = &bias.place(place.group, first);
#pragma unroll
      for (int i = 0; i < span / 2; ++i) {
        const int col = i / 4 * 8 + i % 2;
        float& sum = sums.value[half / 2 + i];
        sum = fmaf(weights[i / 2 % 2], bias.covers(first + col) ? __ldg(values + col) : 0.0F, sum);
      }
    }
  }
};

}  // namespace sheaf::cuda::experts
