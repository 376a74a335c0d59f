#include "cuda/experts/swiglu.cuh"

namespace sheaf::cuda::experts {
namespace {

using gemm::Place;
using gemm::Staging;

/// Works on the rounded projections, as the backward pass will.
template <bool Clamps>
struct SwiGlu {
  static constexpr int pieces = gemm::tile_cols / Strip::cols;

  struct Held {
    gemm::Rounded projections;
    RoutingWeights probs;
  };

  CUtensorMap activations;
  Projections projections;
  const float* prob;
  ClampedSwiglu kind;

  __device__ __forceinline__ void prepare(Held& held, Place place, Staging) const {
    held.probs.load(prob, place);
  }

  __device__ __forceinline__ void hold(Held& held, const gemm::Sums& sums, Place, Staging) const {
    held.projections.take(sums);
  }

  __device__ __forceinline__ void finish(int piece, const Held& held, Place place, Staging staging) const {
    const int col = place.col + Strip::box_col(piece);
    if (col >= projections.cols) return;
    const Strip gate = Strip::of(held.projections, piece);
    const Strip up = Strip::of(held.projections, pieces + piece);
    const float weight = held.probs.of[Strip::half_of_rows(piece)];
    const auto weighted = [&](Factors<Clamps> f) { return f.activation() * weight; };
    Strip result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 g = unpack_bf16(gate.word[i]);
      const float2 u = unpack_bf16(up.word[i]);
      result.word[i] = pack_bf16(weighted({kind, g.x, u.x}), weighted({kind, g.y, u.y}));
    }

    const Box box{staging.base + piece / 2 * Box::bytes};
    if (piece == 0) staging.make_room<0>();
    result.store(box, piece);
    if (piece % 2 == 1) {
      staging.send([&] { store_box(activations, col, place.row + Strip::box_row(piece), 0, box.base); });
    }
    uint4* saved = saved_at(projections, place, piece);
    __stcs(saved, bits_as<uint4>(gate));
    __stcs(saved + warp_size, bits_as<uint4>(up));
  }
};

}  // namespace

void activate(const gemm::Launch& launch, const Schedule& schedule, const Dispatch& dispatch,
              const Activate& args) {
  with_clamps(args.clamped, [&](auto clamps) {
    multiply_slots<GateUpGemm, clamps>(
        launch, schedule, args.inputs, dispatch.row_of_slot, args.activations.cols,
        SwiGlu<clamps>{box_map(args.activations, 1), args.projections, dispatch.prob, args.clamped});
  });
}

}  // namespace sheaf::cuda::experts
