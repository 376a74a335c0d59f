#include "cuda/linear/adapted.hpp"

#include "cuda/gemm/dense.cuh"

// A linear layer's GEMM whose sum runs on through its adapter's ranks, so that the result is written once.

namespace sheaf::cuda {
namespace {

using gemm::panel;

template <Order RightOrder>
struct TwoProducts : gemm::DenseOperands<Order::k_major, RightOrder> {
  using Dense = gemm::DenseOperands<Order::k_major, RightOrder>;
  static constexpr Index band_bytes = Index{16} << 20;  // of the left operand, which stays in the cache

  CUtensorMap thin_left;
  CUtensorMap thin_right;
  int wide_steps;

  TwoProducts(const Gemm& wide, const Gemm& thin)
      : Dense(wide.a, wide.b, ceil_div(band_bytes, wide.a.cols * 2)),
        thin_left(gemm::panel_map(thin.a)),
        thin_right(gemm::panel_map(thin.b)),
        wide_steps(this->steps) {
    this->steps += gemm::count_of(thin.a.cols, panel);
  }

  __device__ __forceinline__ const CUtensorMap& left_map(int step) const {
    return step < wide_steps ? this->left : thin_left;
  }
  __device__ __forceinline__ const CUtensorMap& right_map(int step) const {
    return step < wide_steps ? this->right : thin_right;
  }
  __device__ __forceinline__ gemm::Corner left_corner(const gemm::Tile& tile, int step, int index) const {
    return Dense::left_corner(tile, step < wide_steps ? step : step - wide_steps, index);
  }
  __device__ __forceinline__ gemm::Corner right_corner(const gemm::Tile& tile, int step, int index) const {
    return Dense::right_corner(tile, step < wide_steps ? step : step - wide_steps, index);
  }
};

/// The addend arrives in the registers that then hold the result.
struct AddAndStore : gemm::StoreRows {
  MatrixOf<Bf16> addend;

  __device__ __forceinline__ void prepare(Held& held, gemm::Place place, gemm::Staging) const {
#pragma unroll
    for (int i = 0; i < gemm::Sums::size; i += 2) {
      const int row = place.row + gemm::Sums::row(i);
      const int col = place.col + gemm::Sums::col(i);
      held.block[i / 8].word[i / 2 % 4] = row < addend.rows && col < addend.cols
                                              ? *reinterpret_cast<const std::uint32_t*>(&addend(row, col))
                                              : 0;
    }
  }

  __device__ __forceinline__ void hold(Held& held, const gemm::Sums& sums, gemm::Place, gemm::Staging) const {
#pragma unroll
    for (int i = 0; i < gemm::Sums::size; i += 2) {
      std::uint32_t& word = held.block[i / 8].word[i / 2 % 4];
      const float2 pair = unpack_bf16(word);
      word = pack_bf16(sums.value[i] + pair.x, sums.value[i + 1] + pair.y);
    }
  }
};

bool suits(const Matrix& matrix) {
  return !matrix || (matrix.type == DType::bf16 && matrix.rows > 0 && matrix.cols > 0 && is_aligned(matrix));
}

}  // namespace

bool multiply_both(const Context& context, const Gemm& wide, const Gemm& thin, std::int32_t* counter) {
  if (!context.has_wgmma() || wide.transpose_a ||
      !std::ranges::all_of(std::array{wide.a, wide.b, wide.out, wide.addend, thin.a, thin.b}, suits))
    return false;
  check(cudaMemsetAsync(counter, 0, sizeof *counter, context.stream), "clearing a GEMM's counter");
  const auto run = [&](const auto& operands) {
    const gemm::StoreRows store{gemm::rows_map(wide.out)};
    if (!wide.addend) return gemm::launch_gemm({context, counter}, operands, store);
    gemm::launch_gemm({context, counter}, operands, AddAndStore{store, typed<Bf16>(wide.addend)});
  };
  wide.transpose_b ? run(TwoProducts<Order::k_major>(wide, thin))
                   : run(TwoProducts<Order::k_minor>(wide, thin));
  return true;
}

}  // namespace sheaf::cuda
