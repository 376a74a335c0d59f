#include "cuda/experts/swiglu.cuh"

namespace sheaf::cuda::experts {
namespace {

using gemm::Place;
using gemm::Staging;

template <bool Clamps>
struct SwiGluBackward {
  static constexpr int pieces = 2 * gemm::tile_cols / Strip::cols;

  struct Held {
    gemm::Rounded grads;     ///< of the activations, before the prob
    Strip saved[pieces][2];  ///< gate and up; only the next few pieces' take registers
    RoutingWeights probs;
    float prob_grads[2];
  };

  CUtensorMap activations;
  CUtensorMap projection_grads;
  Projections projections;
  const float* prob;
  MatrixOf<float> prob_parts;
  ClampedSwiglu kind;

  __device__ __forceinline__ void prepare(Held& held, Place place, Staging) const {
    held.probs.load(prob, place);
    load_saved(held, place, 0);
  }

  __device__ __forceinline__ void hold(Held& held, const gemm::Sums& sums, Place, Staging) const {
    held.grads.take(sums);
    held.prob_grads[0] = held.prob_grads[1] = 0;
  }

  __device__ __forceinline__ void finish(int piece, Held& held, Place place, Staging staging) const {
    if (exists(place, piece)) finish_strip(piece, held, place, staging);
    if (piece % 2 == 1) load_saved(held, place, piece + 1);
    if (piece + 1 == pieces) store_share_grads(held, place);
  }

 private:
  __device__ __forceinline__ bool exists(Place place, int piece) const {
    return place.col + Strip::box_col(piece) < projections.cols;
  }

  /// How many pieces have been asked for when `done` are done. Loads run further ahead as registers come
  /// free.
  __device__ __forceinline__ static int loaded(int done) {
    return done < 0 ? 0 : min(done + 2 + min(done / 2, 4), pieces);
  }

  /// Comes just after a fence, which would wait for these loads.
  __device__ __forceinline__ void load_saved(Held& held, Place place, int done) const {
    const uint4* saved = saved_at(projections, place, 0);
#pragma unroll
    for (int piece = 0; piece < pieces; ++piece) {
      if (piece < loaded(done - 2) || piece >= loaded(done)) continue;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4* from = saved + (2 * piece + half) * warp_size;
        held.saved[piece][half] = bits_as<Strip>(exists(place, piece) ? __ldcs(from) : uint4{});
      }
    }
  }

  __device__ __forceinline__ void finish_strip(int piece, Held& held, Place place, Staging staging) const {
    const int half = Strip::half_of_rows(piece);
    const Strip grads = Strip::of(held.grads, piece);
    Strip activation, gate_grad, up_grad;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 gate = unpack_bf16(held.saved[piece][0].word[i]);
      const float2 up = unpack_bf16(held.saved[piece][1].word[i]);
      const float2 grad = unpack_bf16(grads.word[i]);
      const SwigluGradient low =
          differentiate<Clamps>({kind, gate.x, up.x}, grad.x, held.probs.of[half], held.prob_grads[half]);
      const SwigluGradient high =
          differentiate<Clamps>({kind, gate.y, up.y}, grad.y, held.probs.of[half], held.prob_grads[half]);
      activation.word[i] = pack_bf16(low.activation, high.activation);
      gate_grad.word[i] = pack_bf16(low.gate_grad, high.gate_grad);
      up_grad.word[i] = pack_bf16(low.up_grad, high.up_grad);
    }

    const Box activation_box{staging.base};
    const Box gate_box{staging.base + Box::bytes};
    const Box up_box{staging.base + 2 * Box::bytes};
    if (piece % 2 == 0) staging.make_room<0>();
    activation.store(activation_box, piece);
    gate_grad.store(gate_box, piece);
    up_grad.store(up_box, piece);
    if (piece % 2 == 0) return;
    staging.send([&] {
      const int row = place.row + Strip::box_row(piece);
      const int col = place.col + Strip::box_col(piece);
      store_box(activations, col, row, 0, activation_box.base);
      store_box(projection_grads, col, row, 0, gate_box.base);
      store_box(projection_grads, col, row, 1, up_box.base);
    });
  }

  __device__ __forceinline__ void store_share_grads(const Held& held, Place place) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = lane_sum<4>(held.prob_grads[half]);
      if (lane_index() % 4 == 0) {
        prob_parts(place.col / gemm::tile_cols, place.row + gemm::Sums::row(2 * half)) = total;
      }
      __syncwarp();
    }
  }
};

}  // namespace

void activate_backward(const gemm::Launch& launch, const Schedule& schedule, const Dispatch& dispatch,
                       const ActivateBackward& args) {
  with_clamps(args.clamped, [&](auto clamps) {
    multiply_slots<DownDgradGemm, clamps>(
        launch, schedule, args.inputs, dispatch.row_of_slot, args.activations.cols,
        SwiGluBackward<clamps>{box_map(args.activations, 1), box_map(args.projection_grads, 2),
                               args.projections, dispatch.prob, typed<float>(args.prob_parts), args.clamped});
  });
}

}  // namespace sheaf::cuda::experts
