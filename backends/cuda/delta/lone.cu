#include "cuda/delta/launch.cuh"
#include "cuda/delta/lone.cuh"
#include "cuda/delta/output_norm.cuh"

namespace sheaf::cuda::delta {
namespace {

/// The blocks take the lone documents' places in turn.
template <class Visit>
__device__ __forceinline__ void for_each_place(const Pass& pass, Visit visit) {
  const int heads = pass.value_heads();
  int item = static_cast<int>(blockIdx.x);
  for (int rank = 0; is_lone(pass, rank); ++rank) {
    const Document document = pass.saved.documents[rank];
    const int items = document.chunks() * heads;
    for (; item < items; item += static_cast<int>(gridDim.x))
      visit(Place{document.first_chunk + item / heads, document.span(item / heads), item % heads});
    item -= items;
  }
}

/// Finds O in the place of `out`.
template <int Size>
__global__ void __launch_bounds__(Strip<Size>::count, 2)
    lone_forward_kernel(const __grid_constant__ Pass pass) {
  constexpr int rows = Strip<Size>::rows;
  const Strip<Size> strip(dynamic_shared());
  const NormForward<Size> norm(pass, strip);
  for_each_place(pass, [&](const Place& place) {
    norm.fetch(place);
    const Lines raw = strip.of(pass.out, place.span, place.head);
#pragma unroll
    for (int r = 0; r < rows; ++r) strip.fetch(norm.slots + r, raw, r);
    commit_copies();
    wait_copies();
    norm.run(place, [&](int r) { return strip.slot(norm.slots + r); });
  });
}

template <int Size>
__global__ void __launch_bounds__(Strip<Size>::count, 2)
    lone_backward_kernel(const __grid_constant__ Pass pass) {
  NormBackward<Size> norm(pass, Strip<Size>(dynamic_shared()));
  Place fetched{};
  const auto advance = [&](const Place& next) {
    norm.advance(fetched, next, [](int, const Packed<8>&) {});
    fetched = next;
  };
  for_each_place(pass, advance);
  advance({});
  const float share = norm.sum_weight_gradients();
  if (threadIdx.x < Size) lone_share(pass, static_cast<int>(blockIdx.x))[threadIdx.x] = share;
}

template <int Size>
Grid grid_of(const Pass& pass) {
  return {lone_blocks(pass), Strip<Size>::count, Strip<Size>::slot_bytes};
}

}  // namespace

void lone_forward(const Context& context, const Pass& pass) {
  with_size(pass, [&](auto size) {
    launch(lone_forward_kernel<size>, context, grid_of<size>(pass), pass, "Sheaf::Delta::lone_forward");
  });
}

void lone_backward(const Context& context, const Pass& pass) {
  with_size(pass, [&](auto size) {
    launch(lone_backward_kernel<size>, context, grid_of<size>(pass), pass, "Sheaf::Delta::lone_backward");
  });
}

}  // namespace sheaf::cuda::delta
