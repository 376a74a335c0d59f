#include "cuda/experts/operands.cuh"

namespace sheaf::cuda::experts {
namespace {

using gemm::Outbox;
using gemm::Place;
using gemm::warp_rows;

/// A piece of either epilogue is one fragment wide, and two of them fill a box.
constexpr int piece_cols = 16;
constexpr int box_cols = Projections::block_cols;
using Box = SharedTile<warp_rows, box_cols>;
static_assert(box_cols == 2 * piece_cols);

/// This lane's fragment of the gate's projection. That of up lies a warp's width further on.
__device__ __forceinline__ uint4* saved_at(const Projections& projections, int row, unsigned col) {
  const Index pieces = Index{row / warp_rows} * (projections.cols / piece_cols) + col / piece_cols;
  return static_cast<uint4*>(projections.data) + pieces * 2 * warp_size + lane_index();
}

__device__ __forceinline__ float sigmoid(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + gemm::quick_exp(-value)));
  return result;
}

/// The shares of a lane's two rows, by the parity of a fragment's word.
struct Shares {
  float of[2];

  __device__ __forceinline__ void load(const float* share, Place place) {
    of[0] = share[place.row + gemm::Sums::row(0)];
    of[1] = share[place.row + gemm::Sums::row(2)];
  }
};

/// Works on the rounded projections, as the backward pass will.
struct SwiGlu {
  static constexpr int pieces = gemm::tile_cols / 2 / piece_cols;

  struct Held {
    gemm::Rounded projections;
    Shares shares;
  };

  CUtensorMap activations;
  Projections projections;
  const float* share;

  __device__ __forceinline__ void prepare(Held& held, Place place, Outbox) const {
    held.shares.load(share, place);
  }

  __device__ __forceinline__ void hold(Held& held, const gemm::Sums& sums, Place, Outbox) const {
    held.projections.take(sums);
  }

  __device__ __forceinline__ void finish(int piece, const Held& held, Place place, Outbox outbox) const {
    const int col = place.col + piece * piece_cols;
    if (col >= projections.cols) return;
    const Fragment& gate = held.projections.block[piece];
    const Fragment& up = held.projections.block[pieces + piece];
    Fragment result;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const float2 g = unpack_bf16(gate.word[word]);
      const float2 u = unpack_bf16(up.word[word]);
      const float weight = held.shares.of[word % 2];
      result.word[word] = pack_bf16(g.x * sigmoid(g.x) * u.x * weight, g.y * sigmoid(g.y) * u.y * weight);
    }

    const Box box{outbox.base};
    if (piece % 2 == 0) outbox.make_room<0>();
    store_fragment(box, 0, piece % 2 * piece_cols, result);
    if (piece % 2 == 1)
      outbox.send([&] { store_box(activations, col - piece_cols, place.row, 0, box.base); });

    uint4* saved = saved_at(projections, place.row, col);
    __stcs(saved, bits_as<uint4>(gate));
    __stcs(saved + warp_size, bits_as<uint4>(up));
  }
};

struct SwiGluBackward {
  static constexpr int pieces = gemm::tile_cols / piece_cols;

  struct Held {
    gemm::Rounded grads;  ///< of the activations, before the share
    Shares shares;
    float share_grads[2];
  };

  struct Results {
    float activation;
    float gate_grad;
    float up_grad;
  };

  CUtensorMap activations;
  CUtensorMap projection_grads;
  Projections projections;
  const float* share;
  MatrixOf<float> share_parts;

  __device__ __forceinline__ static Results differentiate(float gate, float up, float grad, float weight,
                                                          float& share_grad) {
    const float open = sigmoid(gate);
    const float silu = gate * open;
    const float activation = silu * up;
    share_grad = fmaf(grad, activation, share_grad);
    const float weighted = grad * weight;
    return {activation * weight, weighted * up * fmaf(silu, 1 - open, open), weighted * silu};
  }

  /// The projections arrive one piece ahead, in what three boxes leave of the outbox.
  __device__ __forceinline__ static std::uint32_t inbox(Outbox outbox, int half) {
    return outbox.base + 3 * Box::bytes + (half * warp_size + lane_index()) * sizeof(uint4);
  }

  __device__ __forceinline__ void fetch(int row, int col, Outbox outbox) const {
    if (col >= projections.cols) return;
    const uint4* saved = saved_at(projections, row, col);
    copy_async(inbox(outbox, 0), saved);
    copy_async(inbox(outbox, 1), saved + warp_size);
    commit_copies();
  }

  __device__ __forceinline__ void prepare(Held& held, Place place, Outbox outbox) const {
    held.shares.load(share, place);
    fetch(place.row, place.col, outbox);
    if (lane_index() == 0) {
      const int bytes = min(projections.cols - place.col, gemm::tile_cols) * warp_rows * 2 * sizeof(Bf16);
      asm volatile(
          "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(saved_at(projections, place.row, place.col)),
          "r"(bytes));
    }
    __syncwarp();
  }

  __device__ __forceinline__ void hold(Held& held, const gemm::Sums& sums, Place, Outbox) const {
    held.grads.take(sums);
    held.share_grads[0] = held.share_grads[1] = 0;
  }

  __device__ __forceinline__ void finish(int piece, Held& held, Place place, Outbox outbox) const {
    const int col = place.col + piece * piece_cols;
    if (col < projections.cols) finish_columns(piece, held, place.row, col, outbox);
    if (piece + 1 < pieces) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = lane_sum<4>(held.share_grads[half]);
      if (lane_index() % 4 == 0) {
        share_parts(place.col / gemm::tile_cols, place.row + gemm::Sums::row(2 * half)) = total;
      }
      __syncwarp();
    }
  }

  __device__ __forceinline__ void finish_columns(int piece, Held& held, int row, int col,
                                                 Outbox outbox) const {
    wait_copies();
    const auto gates = bits_as<Fragment>(shared_at<uint4>(inbox(outbox, 0)));
    const auto ups = bits_as<Fragment>(shared_at<uint4>(inbox(outbox, 1)));
    if (piece + 1 < pieces) fetch(row, col + piece_cols, outbox);

    Fragment activation, gate_grad, up_grad;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const float2 gate = unpack_bf16(gates.word[word]);
      const float2 up = unpack_bf16(ups.word[word]);
      const float2 grad = unpack_bf16(held.grads.block[piece].word[word]);
      const float weight = held.shares.of[word % 2];
      const Results low = differentiate(gate.x, up.x, grad.x, weight, held.share_grads[word % 2]);
      const Results high = differentiate(gate.y, up.y, grad.y, weight, held.share_grads[word % 2]);
      activation.word[word] = pack_bf16(low.activation, high.activation);
      gate_grad.word[word] = pack_bf16(low.gate_grad, high.gate_grad);
      up_grad.word[word] = pack_bf16(low.up_grad, high.up_grad);
    }

    const Box activation_box{outbox.base};
    const Box gate_box{outbox.base + Box::bytes};
    const Box up_box{outbox.base + 2 * Box::bytes};
    if (piece % 2 == 0) outbox.make_room<0>();
    store_fragment(activation_box, 0, piece % 2 * piece_cols, activation);
    store_fragment(gate_box, 0, piece % 2 * piece_cols, gate_grad);
    store_fragment(up_box, 0, piece % 2 * piece_cols, up_grad);
    if (piece % 2 == 0) return;
    outbox.send([&] {
      store_box(activations, col - piece_cols, row, 0, activation_box.base);
      store_box(projection_grads, col - piece_cols, row, 0, gate_box.base);
      store_box(projection_grads, col - piece_cols, row, 1, up_box.base);
    });
  }
};

CUtensorMap box_map(const Matrix& matrix, Index groups) {
  return gemm::grouped_map(matrix, groups, warp_rows, box_cols);
}

}  // namespace

void activate(const gemm::Launch& launch, const Plan& plan, const Dispatch& dispatch, const Activate& args) {
  const SlotOperands<1, true, Order::k_major, Halves::side_by_side> operands(
      gemm::gathered_rows(args.x, dispatch.row_of_slot), args.gate_up, plan, args.activations.cols,
      args.x.cols);
  gemm::launch_product(launch, operands,
                       SwiGlu{box_map(args.activations, 1), args.projections, dispatch.share});
}

void activate_backward(const gemm::Launch& launch, const Plan& plan, const Dispatch& dispatch,
                       const ActivateBackward& args) {
  const SlotOperands<1, true, Order::k_minor, Halves::none> operands(
      gemm::gathered_rows(args.out_grad, dispatch.row_of_slot), args.down, plan, args.activations.cols,
      args.out_grad.cols);
  gemm::launch_product(launch, operands,
                       SwiGluBackward{box_map(args.activations, 1), box_map(args.projection_grads, 2),
                                      args.projections, dispatch.share, args.share_parts.as<float>()});
}

}  // namespace sheaf::cuda::experts
