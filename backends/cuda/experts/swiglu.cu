#include "cuda/experts/operands.cuh"

namespace sheaf::cuda::experts {
namespace {

using gemm::Outbox;
using gemm::Place;
using gemm::warp_rows;

constexpr int block_cols = Projections::block_cols;
constexpr int block_fragments = block_cols / 16;
using Box = SharedTile<warp_rows, block_cols>;

/// This lane's part of a block of the projections: the gate's fragments and then up's, a warp's width apart.
__device__ __forceinline__ uint4* saved_block(const Projections& projections, int row, int block) {
  const Index index = Index{row / warp_rows} * projections.blocks + block;
  return static_cast<uint4*>(projections.data) + index * (2 * block_fragments * warp_size) + lane_index();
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
  struct Held {
    gemm::Rounded projections;
    Shares shares;
  };

  CUtensorMap activations;
  Projections projections;
  const float* share;

  __device__ __forceinline__ void prepare(Held& held, Place place) const { held.shares.load(share, place); }

  __device__ __forceinline__ void hold(Held& held, const gemm::Sums& sums, Place, Outbox) const {
    held.projections.take(sums);
  }

  __device__ __forceinline__ void finish(int piece, const Held& held, Place place, Outbox outbox) const {
    const int own = piece / 2;
    const int block = place.col / block_cols + own;
    if (piece % 2 == 0 || block >= projections.blocks) return;
    const Fragment* gate = held.projections.block + own * block_fragments;
    const Fragment* up = gate + gemm::tile_cols / 2 / 16;

    const Box box{outbox.base};
    outbox.make_room<0>();
#pragma unroll
    for (int i = 0; i < block_fragments; ++i) {
      Fragment result;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const float2 g = unpack_bf16(gate[i].word[word]);
        const float2 u = unpack_bf16(up[i].word[word]);
        const float weight = held.shares.of[word % 2];
        result.word[word] = pack_bf16(g.x * sigmoid(g.x) * u.x * weight, g.y * sigmoid(g.y) * u.y * weight);
      }
      store_fragment(box, 0, i * 16, result);
    }
    outbox.send([&] { store_box(activations, block * block_cols, place.row, 0, box.base); });

    uint4* saved = saved_block(projections, place.row, block);
#pragma unroll
    for (int i = 0; i < block_fragments; ++i) {
      __stcs(saved + i * warp_size, bits_as<uint4>(gate[i]));
      __stcs(saved + (block_fragments + i) * warp_size, bits_as<uint4>(up[i]));
    }
  }
};

struct SwiGluBackward {
  struct Held {
    gemm::Rounded grads;                  ///< of the activations, before the share
    Fragment saved[2 * block_fragments];  ///< loaded one piece ahead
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

  __device__ __forceinline__ void load_saved(Held& held, Place place, int piece) const {
    const int block = min(place.col / block_cols + piece, projections.blocks - 1);
    const uint4* saved = saved_block(projections, place.row, block);
#pragma unroll
    for (int i = 0; i < 2 * block_fragments; ++i) {
      held.saved[i] = bits_as<Fragment>(__ldcs(saved + i * warp_size));
    }
  }

  __device__ __forceinline__ void prepare(Held& held, Place place) const {
    held.shares.load(share, place);
    load_saved(held, place, 0);
    if (lane_index() == 0) {
      const int first = place.col / block_cols;
      const int bytes = min(projections.blocks - first, gemm::pieces) * 2 * Box::bytes;
      asm volatile(
          "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(saved_block(projections, place.row, first)),
          "r"(bytes));
    }
    __syncwarp();
  }

  __device__ __forceinline__ void hold(Held& held, const gemm::Sums& sums, Place, Outbox) const {
    held.grads.take(sums);
    held.share_grads[0] = held.share_grads[1] = 0;
  }

  __device__ __forceinline__ void finish(int piece, Held& held, Place place, Outbox outbox) const {
    static_assert(gemm::pieces * block_cols == gemm::tile_cols);
    const int col = place.col + piece * block_cols;
    if (col < projections.blocks * block_cols) finish_block(piece, held, place.row, col, outbox);
    if (piece + 1 < gemm::pieces) {
      load_saved(held, place, piece + 1);
      return;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = lane_sum<4>(held.share_grads[half]);
      if (lane_index() % 4 == 0) {
        share_parts(place.col / gemm::tile_cols, place.row + gemm::Sums::row(2 * half)) = total;
      }
    }
  }

  __device__ __forceinline__ void finish_block(int piece, Held& held, int row, int col, Outbox outbox) const {
    const Box activation_box{outbox.base};
    const Box gate_box{outbox.base + Box::bytes};
    const Box up_box{outbox.base + 2 * Box::bytes};
    outbox.make_room<0>();
#pragma unroll
    for (int i = 0; i < block_fragments; ++i) {
      Fragment activation, gate_grad, up_grad;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const float2 gate = unpack_bf16(held.saved[i].word[word]);
        const float2 up = unpack_bf16(held.saved[block_fragments + i].word[word]);
        const float2 grad = unpack_bf16(held.grads.block[piece * block_fragments + i].word[word]);
        const float weight = held.shares.of[word % 2];
        const Results low = differentiate(gate.x, up.x, grad.x, weight, held.share_grads[word % 2]);
        const Results high = differentiate(gate.y, up.y, grad.y, weight, held.share_grads[word % 2]);
        activation.word[word] = pack_bf16(low.activation, high.activation);
        gate_grad.word[word] = pack_bf16(low.gate_grad, high.gate_grad);
        up_grad.word[word] = pack_bf16(low.up_grad, high.up_grad);
      }
      store_fragment(activation_box, 0, i * 16, activation);
      store_fragment(gate_box, 0, i * 16, gate_grad);
      store_fragment(up_box, 0, i * 16, up_grad);
    }
    outbox.send([&] {
      store_box(activations, col, row, 0, activation_box.base);
      store_box(projection_grads, col, row, 0, gate_box.base);
      store_box(projection_grads, col, row, 1, up_box.base);
    });
  }
};

CUtensorMap block_map(const Matrix& matrix, Index groups) {
  return gemm::grouped_map(matrix, groups, warp_rows, block_cols);
}

}  // namespace

void activate(const gemm::Launch& launch, const Plan& plan, const Dispatch& dispatch, const Activate& args) {
  const SlotOperands<true, Order::k_major, Halves::side_by_side> operands(
      gemm::gathered_rows(args.x, dispatch.row_of_slot), args.gate_up, plan, args.activations.cols,
      args.x.cols);
  gemm::launch_product(launch, operands,
                       SwiGlu{block_map(args.activations, 1), args.projections, dispatch.share});
}

void activate_backward(const gemm::Launch& launch, const Plan& plan, const Dispatch& dispatch,
                       const ActivateBackward& args) {
  const SlotOperands<true, Order::k_minor, Halves::none> operands(
      gemm::gathered_rows(args.out_grad, dispatch.row_of_slot), args.down, plan, args.activations.cols,
      args.out_grad.cols);
  gemm::launch_product(launch, operands,
                       SwiGluBackward{block_map(args.activations, 1), block_map(args.projection_grads, 2),
                                      args.projections, dispatch.share, args.share_parts.as<float>()});
}

}  // namespace sheaf::cuda::experts
