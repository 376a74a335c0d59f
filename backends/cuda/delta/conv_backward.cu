// A thread slides down one range of rows with four channels. A tap counts only if the row's position is at
// least its distance, which keeps documents apart and gives unused rows zeros.

#include "cuda/delta/elementwise.cuh"
#include "cuda/delta/launch.cuh"
#include "cuda/delta/layout.hpp"

namespace sheaf::cuda::delta {
namespace {

constexpr int threads = ConvBlocks::threads;
constexpr int blocks_per_multiprocessor = ConvBlocks::per_multiprocessor;
constexpr int channels = ConvBlocks::channels;
constexpr int batch = 8;  ///< rows that a thread loads before it uses the first
constexpr int history = conv_taps - 1;

using Vector = Packed<channels>;

/// One channel's window. Index j of each array is j rows back.
struct Window {
  Taps taps;
  float input[conv_taps];
  float d_input[conv_taps];  ///< halved, as the taps are
  float d_taps[conv_taps];

  /// Takes one more row, and returns the finished gradient of the row `history` rows back.
  __device__ __forceinline__ float advance(float next, float d_activated, int position, bool counts) {
#pragma unroll
    for (int j = history; j > 0; --j) {
      input[j] = input[j - 1];
      d_input[j] = d_input[j - 1];
    }
    input[0] = next;
    d_input[0] = 0.0F;
    float half_sum = taps.half[0] * next;
#pragma unroll
    for (int j = 1; j < conv_taps; ++j) {
      if (position >= j) half_sum = fmaf(taps.half[j], input[j], half_sum);
    }
    const float d_sum = d_activated * Silu(half_sum).slope;
    const float counted = counts ? d_sum : 0.0F;
#pragma unroll
    for (int j = 0; j < conv_taps; ++j) {
      if (position >= j) {
        d_input[j] = fmaf(taps.half[j], d_sum, d_input[j]);
        d_taps[j] = fmaf(input[j], counted, d_taps[j]);
      }
    }
    return 2.0F * d_input[history];
  }
};

__global__ void __launch_bounds__(threads, blocks_per_multiprocessor)
    conv_backward_kernel(const __grid_constant__ Pass pass) {
  const Partials& partials = pass.scratch.conv;
  const int range = static_cast<int>(blockIdx.x) / ConvBlocks::across(pass.shape);
  const int channel =
      static_cast<int>(blockIdx.x % ConvBlocks::across(pass.shape) * threads + threadIdx.x) * channels;
  if (channel >= pass.shape.conv_channels()) return;
  const int rows = static_cast<int>(pass.table.rows);
  const int begin = static_cast<int>(pass.table.rows * range / partials.count);
  const int end = static_cast<int>(pass.table.rows * (range + 1) / partials.count);

  Window windows[channels] = {};
#pragma unroll
  for (int c = 0; c < channels; ++c) windows[c].taps = Taps::load(pass, channel + c);
#pragma unroll
  for (int j = 0; j < history; ++j) {
    const Vector input = begin > j ? Vector::load(&pass.projected(begin - 1 - j, channel)) : Vector{};
#pragma unroll
    for (int c = 0; c < channels; ++c) windows[c].input[j] = input[c];
  }

  // The rows just past the range add to its inputs' gradients, but not to its share of the weights'.
  const int readable = min(end + history, rows);
  const Bf16* next_input = &pass.projected(begin, channel);
  const Bf16* next_gradient = &pass.scratch.d_activated(begin, channel);
  Bf16* to = &pass.d_projected(begin - history, channel);
  for (int first = begin; first < end + history; first += batch) {
    Vector inputs[batch] = {};
    Vector gradients[batch] = {};
    int positions[batch];
#pragma unroll
    for (int r = 0; r < batch; ++r) {
      positions[r] = -1;
      if (first + r < readable) {
        positions[r] = pass.table.position[first + r];
        inputs[r] = Vector::load(next_input);
        gradients[r] = Vector::load(next_gradient);
      }
      next_input += pass.projected.stride;
      next_gradient += pass.scratch.d_activated.stride;
    }
#pragma unroll
    for (int r = 0; r < batch; ++r) {
      float finished[channels];
#pragma unroll
      for (int c = 0; c < channels; ++c) {
        finished[c] = windows[c].advance(inputs[r][c], gradients[r][c], positions[r], first + r < end);
      }
      const int row = first + r - history;
      if (row >= begin && row < end) Vector::round(finished).store(to);
      to += pass.d_projected.stride;
    }
  }

  const int width = static_cast<int>(pass.shape.conv_width);
  float* share = partials.values + Index{range} * partials.width + channel * width;
#pragma unroll
  for (int c = 0; c < channels; ++c) {
#pragma unroll
    for (int j = 0; j < conv_taps; ++j) {
      if (j < width) share[c * width + width - 1 - j] = windows[c].d_taps[j];
    }
  }
}

}  // namespace

void conv_backward(const Context& context, const Pass& pass) {
  const Index blocks = Index{pass.scratch.conv.count} * ConvBlocks::across(pass.shape);
  launch(conv_backward_kernel, context, {blocks, threads}, pass, "Sheaf::Delta::conv_backward");
}

}  // namespace sheaf::cuda::delta
