#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/gemm/epilogue.cuh"

namespace sheaf::cuda::gemm {

/// An epilogue that stores fp32 sums, or has the memory system add them. Each value has one writer, so the
/// bits repeat. `Transposed` turns the left and the right half of a tile into two consecutive groups.
/// `Interleaved` is for the rows that `load_codes` transposes.
template <bool Transposed, bool Interleaved = false>
struct StoreSums {
  static constexpr int box_cols = 32;
  static constexpr int box_values = box_cols / 2;  ///< in each lane
  static constexpr int boxes = tile_cols / box_cols;
  /// What the registers have no room for leaves at once.
  static constexpr int held_boxes = 5;
  static constexpr int early_boxes = boxes - held_boxes;
  /// The first piece is empty, since the early boxes still fill the staging buffer.
  static constexpr int pieces = held_boxes + 1;

  struct Held {
    float value[held_boxes * box_values];
  };

  CUtensorMap out;
  bool add;

  StoreSums(const Matrix& matrix, Index groups, bool accumulate)
      : out(grouped_map(matrix, groups, Transposed ? box_cols : warp_rows,
                        Transposed ? warp_rows : box_cols)),
        add(accumulate) {}

  /// Additions are faster when they find their lines in the cache.
  __device__ __forceinline__ void prepare(Held&, Place place, Staging) const {
    if (add && cute::elect_one_sync()) {
#pragma unroll
      for (int index = 0; index < boxes; ++index) {
        const Corner at = corner_of(index, place);
        cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&out, at.x, at.y, at.z);
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void hold(Held& held, const Sums& sums, Place place, Staging staging) const {
#pragma unroll
    for (int index = 0; index < early_boxes; ++index) {
      store(index, sums.value + index * box_values, place, staging);
    }
#pragma unroll
    for (int i = 0; i < held_boxes * box_values; ++i) {
      held.value[i] = sums.value[early_boxes * box_values + i];
    }
  }

  __device__ __forceinline__ void finish(int piece, const Held& held, Place place, Staging staging) const {
    if (piece > 0) store(early_boxes + piece - 1, held.value + (piece - 1) * box_values, place, staging);
  }

 private:
  __device__ __forceinline__ static Corner corner_of(int index, Place place) {
    constexpr int per_half = boxes / 2;
    return Transposed ? Corner{place.row, place.col + index % per_half * box_cols,
                               2 * place.group + index / per_half}
                      : Corner{place.col + index * box_cols, place.row, place.group};
  }

  // A lane's first row, and the bit that sets its second apart.
  __device__ __forceinline__ static unsigned first_row() { return lane_index() / 4 * (Interleaved ? 2 : 1); }
  static constexpr unsigned second_row = Interleaved ? 1 : 8;

  /// Rows of 128 bytes.
  __device__ __forceinline__ static void fill(std::uint32_t box, const float* value) {
    const unsigned own = box + first_row() * 128 + (lane_index() % 4 * 8 ^ first_row() % 8 * 16);
#pragma unroll
    for (int i = 0; i < box_values; i += 2) {
      const unsigned down = i / 2 % 2 * second_row;
      shared_at<float2>((own ^ (i / 4 * 32) ^ (down % 8 * 16)) + down * 128) = {value[i], value[i + 1]};
    }
  }

  /// Rows of 64 bytes. Odd lanes store each pair the other way round, which avoids bank conflicts.
  __device__ __forceinline__ static void fill_transposed(std::uint32_t box, const float* value) {
    const unsigned pair = lane_index() % 4;
    const bool odd = pair % 2 == 1;
    const unsigned own = box + pair * 128 + odd * 64 + (first_row() * 4 ^ pair * 16);
#pragma unroll
    for (int i = 0; i < box_values; ++i) {
      shared_at<float>((own ^ ((i & 1) * 64 + i / 2 % 2 * second_row * 4)) + i / 4 * 8 * 64) =
          odd ? value[i ^ 1] : value[i];
    }
  }

  __device__ __forceinline__ void store(int index, const float* value, Place place, Staging staging) const {
    const std::uint32_t box = staging.base + index % 2 * Staging::half;
    staging.make_room<1>();
    Transposed ? fill_transposed(box, value) : fill(box, value);
    staging.send([&] {
      const Corner at = corner_of(index, place);
      if (add) {
        cute::SM90_TMA_REDUCE_ADD_3D::copy(&out, &shared_at<float>(box), at.x, at.y, at.z);
      } else {
        store_box(out, at.x, at.y, at.z, box);
      }
    });
  }
};

}  // namespace sheaf::cuda::gemm
