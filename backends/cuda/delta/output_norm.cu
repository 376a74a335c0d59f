// out = O / rms(O) * w * silu(z), for each head of each row. A thread takes eight channels.

#include "cuda/delta/elementwise.cuh"
#include "cuda/delta/launch.cuh"
#include "cuda/delta/layout.hpp"

namespace sheaf::cuda::delta {
namespace {

constexpr int threads = 256;
constexpr int batch = 2;  ///< heads that a thread loads before it uses the first

template <int Size>
constexpr int lanes = Size / 8;

template <int Size>
constexpr int heads_per_block = batch * threads / lanes<Size>;

/// A thread's part of one head of one row. It is loaded before it is known whether the row is in use, and
/// then results are selected, never multiplied by zero.
template <int Size>
struct Item {
  bool exists;
  int row;
  int head;
  int position;
  Packed<8> raw;
  Packed<8> z;

  __device__ __forceinline__ static int first_channel() { return threadIdx.x % lanes<Size> * 8; }
  __device__ __forceinline__ int col() const { return head * Size + first_channel(); }

  __device__ __forceinline__ void load(const Pass& pass, unsigned block, int index) {
    const auto heads = static_cast<unsigned>(pass.value_heads());
    const unsigned count = static_cast<unsigned>(pass.table.rows) * heads;
    const unsigned wanted = block * heads_per_block<Size> + (index * threads + threadIdx.x) / lanes<Size>;
    const unsigned item = min(wanted, count - 1);
    exists = wanted < count;
    row = static_cast<int>(item / heads);
    head = static_cast<int>(item % heads);
    position = pass.table.position[row];
    raw = Packed<8>::load(&pass.saved.raw_out(row, col()));
    z = Packed<8>::load(&pass.projected(row, pass.shape.z_column() + col()));
  }

  __device__ __forceinline__ float inverse_rms(float eps) const {
    float squares = 0.0F;
#pragma unroll
    for (int c = 0; c < 8; ++c) squares = fmaf(raw[c], raw[c], squares);
    return rsqrtf(lane_sum<lanes<Size>>(squares) / Size + eps);
  }

  __device__ __forceinline__ void store(Bf16* to, const float (&values)[8]) const {
    if (exists) (position >= 0 ? Packed<8>::round(values) : Packed<8>{}).store(to);
  }
};

template <int Size>
__device__ __forceinline__ void load_weights(float (&weights)[8], const Pass& pass) {
#pragma unroll
  for (int c = 0; c < 8; ++c) weights[c] = __ldg(pass.parameters.norm + Item<Size>::first_channel() + c);
}

template <int Size>
__global__ void __launch_bounds__(threads) norm_forward_kernel(const __grid_constant__ Pass pass) {
  Item<Size> items[batch];
#pragma unroll
  for (int i = 0; i < batch; ++i) items[i].load(pass, blockIdx.x, i);
  float weights[8];
  load_weights<Size>(weights, pass);
#pragma unroll
  for (const Item<Size>& item : items) {
    const float factor = item.inverse_rms(pass.shape.norm_eps);
    float out[8];
#pragma unroll
    for (int c = 0; c < 8; ++c) out[c] = item.raw[c] * factor * weights[c] * Silu(0.5F * item.z[c]).value;
    item.store(&pass.out(item.row, item.col()), out);
  }
}

template <int Size>
__device__ __forceinline__ void backward_item(const Pass& pass, const Item<Size>& item,
                                              const Packed<8>& d_out, const float (&weights)[8],
                                              float (&d_weights)[8]) {
  const float factor = item.inverse_rms(pass.shape.norm_eps);
  float d_z[8];
  float d_raw[8];
  float overlap = 0.0F;
#pragma unroll
  for (int c = 0; c < 8; ++c) {
    const Silu gate(0.5F * item.z[c]);
    const float normed = item.raw[c] * factor;
    const float d_scaled = d_out[c] * gate.value;
    if (item.exists && item.position >= 0) d_weights[c] = fmaf(d_scaled, normed, d_weights[c]);
    d_z[c] = d_out[c] * normed * weights[c] * gate.slope;
    d_raw[c] = d_scaled * weights[c];
    overlap = fmaf(d_raw[c], normed, overlap);
  }
  overlap = lane_sum<lanes<Size>>(overlap) * factor / Size;
#pragma unroll
  for (int c = 0; c < 8; ++c) d_raw[c] = factor * (d_raw[c] - item.raw[c] * overlap);
  item.store(&pass.d_out(item.row, item.col()), d_raw);
  item.store(&pass.d_projected(item.row, pass.shape.z_column() + item.col()), d_z);

  // The gates' gradients are written chunk by chunk, which would miss the unused rows.
  if (item.exists && item.position < 0 && item.first_channel() == 0) {
    pass.d_projected(item.row, pass.shape.b_column() + item.head) = Bf16(0.0F);
    pass.d_projected(item.row, pass.shape.a_column() + item.head) = Bf16(0.0F);
  }
}

template <int Size>
__global__ void __launch_bounds__(threads, norm_blocks_per_multiprocessor)
    norm_backward_kernel(const __grid_constant__ Pass pass) {
  float weights[8];
  load_weights<Size>(weights, pass);
  float d_weights[8] = {};
  const auto blocks =
      static_cast<unsigned>(ceil_div(pass.table.rows * pass.value_heads(), heads_per_block<Size>));
  for (unsigned block = blockIdx.x; block < blocks; block += gridDim.x) {
    Item<Size> items[batch];
    Packed<8> d_outs[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      items[i].load(pass, block, i);
      d_outs[i] = Packed<8>::load(&pass.d_out(items[i].row, items[i].col()));
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) backward_item(pass, items[i], d_outs[i], weights, d_weights);
  }

  __shared__ float shares[threads * 8];
#pragma unroll
  for (int c = 0; c < 8; ++c) shares[threadIdx.x * 8 + c] = d_weights[c];
  __syncthreads();
  if (threadIdx.x >= Size) return;
  float sum = 0.0F;
  for (unsigned i = threadIdx.x; i < threads * 8; i += Size) sum += shares[i];
  pass.scratch.norm.values[blockIdx.x * Size + threadIdx.x] = sum;
}

}  // namespace

void norm_forward(const Context& context, const Pass& pass) {
  with_size(pass, [&](auto size) {
    const Index blocks = ceil_div(pass.table.rows * pass.value_heads(), heads_per_block<size>);
    launch(norm_forward_kernel<size>, context, {blocks, threads}, pass, "Sheaf::Delta::norm_forward");
  });
}

void norm_backward(const Context& context, const Pass& pass) {
  with_size(pass, [&](auto size) {
    launch(norm_backward_kernel<size>, context, {pass.scratch.norm.count, threads}, pass,
           "Sheaf::Delta::norm_backward");
  });
}

}  // namespace sheaf::cuda::delta
