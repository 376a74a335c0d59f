#pragma once

#include "core/gelu.hpp"
#include "cuda/device/swiglu.cuh"
#include "cuda/gemm/epilogue.cuh"

// Epilogues that apply an activation, or its derivative. An activation has `inputs` values for each result,
// which lie in as many equal ranges of a matrix's columns.

namespace sheaf::cuda::gemm {

struct Swiglu {
  static constexpr int inputs = 2;

  __device__ __forceinline__ static float of(const float (&x)[inputs]) {
    return Factors<false>({}, x[0], x[1]).activation();
  }

  __device__ __forceinline__ static void pull_back(float grad, float (&x)[inputs]) {
    float unused = 0;
    const SwigluGradient found = differentiate<false>({{}, x[0], x[1]}, grad, 1, unused);
    x[0] = found.gate_grad;
    x[1] = found.up_grad;
  }
};

struct TanhGelu {
  static constexpr int inputs = 1;

  __device__ __forceinline__ static float of(const float (&x)[inputs]) { return x[0] * at(x[0]).below; }

  __device__ __forceinline__ static void pull_back(float grad, float (&x)[inputs]) {
    const auto [below, density] = at(x[0]);
    x[0] = grad * fmaf(x[0], density, below);
  }

 private:
  __device__ __forceinline__ static Distribution<float> at(float x) {
    return TanhDistribution::at(x, sigmoid(TanhDistribution::logit(x)));
  }
};

/// Stores the sums, and the activation of the rounded ones. A tile's columns are the same of each input in
/// turn.
template <class Function>
struct Activate {
  static constexpr int inputs = Function::inputs;
  static constexpr int panels = tile_cols / panel / inputs;
  static constexpr int pieces = panels * (inputs + 1);
  using Held = Rounded;

  CUtensorMap out[inputs + 1];

  Activate(const Matrix& sums, const Matrix& result) {
    for (int i = 0; i < inputs; ++i) out[i] = rows_map(sums.col_range(i * result.cols, result.cols));
    out[inputs] = rows_map(result);
  }

  __device__ __forceinline__ void prepare(Held&, Place, Staging) const {}
  __device__ __forceinline__ void hold(Held& held, const Sums& sums, Place, Staging) const {
    held.take(sums);
  }

  __device__ __forceinline__ void finish(int piece, const Held& held, Place place, Staging staging) const {
    const int index = piece / (inputs + 1);
    const int which = piece % (inputs + 1);
    const auto input = [&](int i, int block) {
      return held.block[(i * panels + index) * panel / 16 + block];
    };
    store_panel(piece, out[which], place.row, place.col / inputs + index * panel, staging, [&](int block) {
      if (which < inputs) return input(which, block);
      Fragment result;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float low[inputs], high[inputs];
#pragma unroll
        for (int i = 0; i < inputs; ++i) {
          const float2 pair = unpack_bf16(input(i, block).word[j]);
          low[i] = pair.x;
          high[i] = pair.y;
        }
        result.word[j] = pack_bf16(Function::of(low), Function::of(high));
      }
      return result;
    });
  }
};

/// Takes the sums, as the activation's gradient, back to its inputs. They pass through the staging memory, so
/// that a piece is four rows of a panel, and its loads and stores are whole cache lines.
template <class Function>
struct Differentiate {
  static constexpr int inputs = Function::inputs;
  static constexpr int piece_rows = 4;
  static constexpr int panel_pieces = warp_rows / piece_rows;
  static constexpr int pieces = tile_cols / panel * panel_pieces;

  struct alignas(16) Eight {
    std::uint32_t word[4];
  };

  struct Held {
    Rounded grads;
    Eight saved[pieces][inputs];  ///< only the next few pieces' take registers
  };

  MatrixOf<Bf16> saved;
  MatrixOf<Bf16> out;
  int rows;
  int width;

  Differentiate(const Matrix& of_inputs, const Matrix& result)
      : saved(typed<Bf16>(of_inputs)),
        out(typed<Bf16>(result)),
        rows(static_cast<int>(result.rows)),
        width(static_cast<int>(result.cols / inputs)) {}

  __device__ __forceinline__ void prepare(Held& held, Place place, Staging) const {
    load(held, place, 0);
    prefetch(place, 0);
    prefetch(place, 1);
  }

  __device__ __forceinline__ void hold(Held& held, const Sums& sums, Place, Staging) const {
    held.grads.take(sums);
  }

  __device__ __forceinline__ void finish(int piece, Held& held, Place place, Staging staging) const {
    const int index = piece / panel_pieces;
    const SharedTile<warp_rows, 2 * panel> two_panels{staging.base};
    if (piece % (2 * panel_pieces) == 0) {
      __syncwarp();
#pragma unroll
      for (int col = 0; col < two_panels.cols; col += 16)
        store_fragment(two_panels, 0, col, held.grads.block[(index * panel + col) / 16]);
      __syncwarp();
    }
    if (piece % panel_pieces == 0 && piece + 2 * panel_pieces < pieces) prefetch(place, index + 2);

    const Eight grads = shared_at<Eight>(two_panels.address(row_of(piece), col_of(piece) % two_panels.cols));
    Eight results[inputs];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      float low[inputs], high[inputs];
#pragma unroll
      for (int i = 0; i < inputs; ++i) {
        const float2 pair = unpack_bf16(held.saved[piece][i].word[j]);
        low[i] = pair.x;
        high[i] = pair.y;
      }
      const float2 grad = unpack_bf16(grads.word[j]);
      Function::pull_back(grad.x, low);
      Function::pull_back(grad.y, high);
#pragma unroll
      for (int i = 0; i < inputs; ++i) results[i].word[j] = pack_bf16(low[i], high[i]);
    }
#pragma unroll
    for (int i = 0; i < inputs; ++i) {
      if (exists(place, piece)) __stcs(at(out, place, piece, i), bits_as<uint4>(results[i]));
    }
    if (piece % 2 == 0) load(held, place, piece + 2);
  }

 private:
  // This lane's place in the warp's part of the tile.
  __device__ __forceinline__ static int row_of(int piece) {
    return piece % panel_pieces * piece_rows + lane_index() / 8;
  }
  __device__ __forceinline__ static int col_of(int piece) {
    return piece / panel_pieces * panel + lane_index() % 8 * 8;
  }

  __device__ __forceinline__ bool exists(Place place, int piece) const {
    return place.row + row_of(piece) < rows && place.col + col_of(piece) < width;
  }

  __device__ __forceinline__ uint4* at(const MatrixOf<Bf16>& matrix, Place place, int piece,
                                       int input) const {
    return reinterpret_cast<uint4*>(
        &matrix(place.row + row_of(piece), input * width + place.col + col_of(piece)));
  }

  /// Two pieces. A warp can only wait for all of its loads, so they start just after it has waited.
  __device__ __forceinline__ void load(Held& held, Place place, int first) const {
#pragma unroll
    for (int piece = first; piece < min(first + 2, pieces); ++piece) {
#pragma unroll
      for (int i = 0; i < inputs; ++i)
        held.saved[piece][i] =
            bits_as<Eight>(exists(place, piece) ? __ldcs(at(saved, place, piece, i)) : uint4{});
    }
  }

  __device__ __forceinline__ void prefetch(Place place, int index) const {
    const int row = place.row + lane_index() % warp_rows;
    const int col = place.col + index * panel;
    const int input = lane_index() / warp_rows;
    if (row < rows && col < width && input < inputs) prefetch_to_l2(&saved(row, input * width + col));
  }
};

}  // namespace sheaf::cuda::gemm
