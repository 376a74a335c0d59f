#include "cuda/experts/operands.cuh"

namespace sheaf::cuda::experts {
namespace {

using gemm::Outbox;
using gemm::Place;
using gemm::warp_rows;

constexpr int box_cols = 32;
constexpr int box_values = box_cols / 2;  // in each lane
constexpr int boxes = gemm::tile_cols / box_cols;

/// Stores fp32 sums, or has the memory system add them. Each value has one writer, so the bits repeat.
/// `Transposed` is for gate and up side by side, whose gradients lie as [width, hidden].
template <bool Transposed>
struct StoreGrad {
  /// What the registers have no room for leaves at once.
  static constexpr int held_boxes = 5;
  static constexpr int early_boxes = boxes - held_boxes;

  struct Held {
    float value[held_boxes * box_values];
  };

  CUtensorMap grad;
  bool accumulate;

  /// Rows of 128 bytes.
  __device__ __forceinline__ static void fill(std::uint32_t box, const float* value) {
    const unsigned row = lane_index() / 4;
    const unsigned own = box + row * 128 + (lane_index() % 4 * 8 ^ row * 16);
#pragma unroll
    for (int i = 0; i < box_values; i += 2) {
      shared_at<float2>((own ^ (i / 4 * 32)) + (i & 2) * 4 * 128) = {value[i], value[i + 1]};
    }
  }

  /// Rows of 64 bytes. Odd lanes store each pair the other way round, which avoids bank conflicts.
  __device__ __forceinline__ static void fill_transposed(std::uint32_t box, const float* value) {
    const unsigned pair = lane_index() % 4;
    const bool odd = pair % 2 == 1;
    const unsigned own = box + pair * 128 + odd * 64 + (lane_index() / 4 * 4 ^ pair * 16);
#pragma unroll
    for (int i = 0; i < box_values; ++i) {
      shared_at<float>((own ^ ((i & 1) * 64 + (i & 2) * 16)) + i / 4 * 8 * 64) =
          odd ? value[i ^ 1] : value[i];
    }
  }

  __device__ __forceinline__ void store(int index, const float* value, Place place, Outbox outbox) const {
    const std::uint32_t box = outbox.base + index % 2 * Outbox::half;
    outbox.make_room<1>();
    Transposed ? fill_transposed(box, value) : fill(box, value);
    outbox.send([&] {
      constexpr int per_half = boxes / 2;
      const Corner at = Transposed ? Corner{place.row, place.col + index % per_half * box_cols,
                                            2 * place.group + index / per_half}
                                   : Corner{place.col + index * box_cols, place.row, place.group};
      if (accumulate) {
        cute::SM90_TMA_REDUCE_ADD_3D::copy(&grad, &shared_at<float>(box), at.x, at.y, at.z);
      } else {
        store_box(grad, at.x, at.y, at.z, box);
      }
    });
  }

  __device__ __forceinline__ void prepare(Held&, Place) const {}

  __device__ __forceinline__ void hold(Held& held, const gemm::Sums& sums, Place place, Outbox outbox) const {
#pragma unroll
    for (int index = 0; index < early_boxes; ++index) {
      store(index, sums.value + index * box_values, place, outbox);
    }
#pragma unroll
    for (int i = 0; i < held_boxes * box_values; ++i)
      held.value[i] = sums.value[early_boxes * box_values + i];
  }

  __device__ __forceinline__ void finish(int piece, const Held& held, Place place, Outbox outbox) const {
    const int own = piece - 1;
    if (own >= 0 && own < held_boxes) store(early_boxes + own, held.value + own * box_values, place, outbox);
  }
};

}  // namespace

void down_grad(const gemm::Launch& launch, const Plan& plan, const Dispatch& dispatch,
               const WeightGrad& args) {
  const CUtensorMap grad = gemm::grouped_map(args.grad, plan.experts, warp_rows, box_cols);
  gemm::launch_product(launch, WeightGradOperands<Halves::none>(plan, dispatch, args),
                       StoreGrad<false>{grad, args.accumulate});
}

void gate_up_grad(const gemm::Launch& launch, const Plan& plan, const Dispatch& dispatch,
                  const WeightGrad& args) {
  const CUtensorMap grad = gemm::grouped_map(args.grad, 2 * plan.experts, box_cols, warp_rows);
  gemm::launch_product(launch, WeightGradOperands<Halves::side_by_side>(plan, dispatch, args),
                       StoreGrad<true>{grad, args.accumulate});
}

}  // namespace sheaf::cuda::experts
