#include "cuda/linear/fused.hpp"

#include "cuda/gemm/dense.cuh"
#include "cuda/linear/activations.cuh"

// A linear layer's GEMMs with an `Epilogue`.

namespace sheaf::cuda {
namespace {

using gemm::panel;

/// A band of the left operand must stay in the cache while the results stream through it. Each band reads the
/// right operand again, so a small one affords a small band.
Index band_rows(const Gemm& wide) {
  constexpr Index most_bytes = Index{16} << 20;
  return std::min(ceil_div(most_bytes, wide.a.cols * 2), ceil_div(wide.out.cols, 2));
}

/// The sum runs on through an adapter's ranks, if there is one. A tile takes the same columns from each of
/// `Parts` equal ranges of them.
template <Order RightOrder, int Parts = 1>
struct TwoProducts : gemm::DenseOperands<Order::k_major, RightOrder> {
  using Dense = gemm::DenseOperands<Order::k_major, RightOrder>;

  CUtensorMap thin_left;
  CUtensorMap thin_right;
  int wide_steps;
  int part_cols;

  TwoProducts(const Gemm& wide, const Gemm& thin)
      : Dense(wide.a, wide.b, band_rows(wide)),
        thin_left(thin.a ? gemm::panel_map(thin.a) : this->left),
        thin_right(thin.a ? gemm::panel_map(thin.b) : this->right),
        wide_steps(this->steps),
        part_cols(static_cast<int>(wide.out.cols / Parts)) {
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
    constexpr int each = gemm::tile_cols / panel / Parts;
    return Dense::right_corner({.col = tile.col / Parts + index / each * part_cols},
                               step < wide_steps ? step : step - wide_steps, index % each);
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

/// Adds a bias to the sums, and passes them on.
template <class Inner>
struct Biased : Inner {
  const float* bias;
  int cols;  ///< an even number
  UsedRows used;

  __device__ __forceinline__ void prepare(gemm::Rounded&, gemm::Place place, gemm::Staging) const {
    prefetch_to_l1(bias + min(place.col + lane_index() * 8, cols - 1));
  }

  __device__ __forceinline__ void hold(gemm::Rounded& held, const gemm::Sums& sums, gemm::Place place,
                                       gemm::Staging) const {
    const std::uint32_t kept[2] = {mask(place.row + sums.row(0)), mask(place.row + sums.row(2))};
#pragma unroll
    for (int i = 0; i < sums.size; i += 2) {
      const float2 pair =
          __ldg(reinterpret_cast<const float2*>(bias + min(place.col + sums.col(i), cols - 2)));
      held.block[i / 8].word[i / 2 % 4] =
          pack_bf16(sums.value[i] + pair.x, sums.value[i + 1] + pair.y) & kept[i / 2 % 2];
    }
  }

  __device__ __forceinline__ std::uint32_t mask(int row) const {
    return row < used.count && (used.piece_of_row == nullptr || used.piece_of_row[row] >= 0) ? ~0U : 0U;
  }
};

bool suits(const Matrix& matrix) {
  return !matrix || (matrix.type == DType::bf16 && matrix.rows > 0 && matrix.cols > 0 && is_aligned(matrix));
}

}  // namespace

bool multiply_fused(const Context& context, const Gemm& wide, const Epilogue& epilogue,
                    std::int32_t* counter) {
  using Kind = Activation::Kind;
  const auto& [thin, bias, used, activation] = epilogue;
  const auto& [kind, result, inputs] = activation;
  const bool only_sums = bias == nullptr && kind == Kind::none;
  if ((only_sums && !thin.a) || !context.has_wgmma() || wide.transpose_a ||
      !std::ranges::all_of(std::array{wide.a, wide.b, wide.out, wide.addend, thin.a, thin.b, result, inputs},
                           suits))
    return false;
  const auto run = [&](const auto& operands, const auto& finish) {
    check(cudaMemsetAsync(counter, 0, sizeof *counter, context.stream), "clearing a GEMM's counter");
    gemm::launch_gemm({context, counter}, operands, finish);
    return true;
  };
  const auto forward = [&](const auto& finish) {
    return run(TwoProducts<Order::k_major>(wide, epilogue.thin), finish);
  };
  const auto backward = [&](const auto& finish) {
    return run(TwoProducts<Order::k_minor>(wide, epilogue.thin), finish);
  };
  const gemm::StoreRows store{gemm::rows_map(wide.out)};

  if (only_sums) {
    const auto either = [&](const auto& finish) {
      return wide.transpose_b ? forward(finish) : backward(finish);
    };
    return wide.addend ? either(AddAndStore{store, typed<Bf16>(wide.addend)}) : either(store);
  }
  // A layer has weights as the right operand, and they lie the other way in the backward pass.
  const bool is_backward = static_cast<bool>(inputs);
  const Index cols = kind == Kind::swiglu && !is_backward ? result.cols : wide.out.cols;
  if (wide.addend || cols % 8 != 0 || wide.transpose_b == is_backward) return false;
  if (bias != nullptr) {
    if (is_backward || kind == Kind::swiglu || reinterpret_cast<std::uintptr_t>(bias) % sizeof(float2) != 0)
      return false;
    const auto biased = [&]<class Inner>(const Inner& inner) {
      return forward(Biased<Inner>{inner, epilogue.bias, static_cast<int>(cols), epilogue.used});
    };
    return kind == Kind::none ? biased(store) : biased(gemm::Activate<gemm::TanhGelu>(wide.out, result));
  }
  if (kind == Kind::tanh_gelu)
    return is_backward && backward(gemm::Differentiate<gemm::TanhGelu>(inputs, result));
  return is_backward ? backward(gemm::Differentiate<gemm::Swiglu>(inputs, result))
                     : run(TwoProducts<Order::k_major, 2>(wide, thin),
                           gemm::Activate<gemm::Swiglu>(wide.out, result));
}

}  // namespace sheaf::cuda
