#include "engine/upload.hpp"

#include <algorithm>

#include "io/ordered_workers.hpp"

namespace sheaf {

void upload_all(const Device& device, std::span<const Upload> uploads) {
  struct Piece {
    const Upload* upload;
    IndexRange rows;
  };
  std::vector<Piece> pieces;
  Index capacity = 0;
  for (const Upload& upload : uploads) {
    if (upload.then) {
      pieces.push_back({&upload, {}});
      continue;
    }
    const TensorBlock& from = upload.from;
    // By the stride, since what lies between the rows may be read too.
    const Index most = std::max<Index>(1, reading_bytes / size_of(DType::bf16) / from.stride);
    for (Index row = 0; row < from.rows; row += most)
      pieces.push_back({&upload, {row, std::min(most, from.rows - row)}});
    capacity = std::max(capacity, std::min(most, from.rows) * from.cols);
  }
  if (pieces.empty()) return;

  // One buffer for each piece that is read ahead, and one for that which the device takes.
  constexpr int ahead = reading_threads + reading_threads / 2;
  const Index buffers = std::min<Index>(ahead + 1, std::ssize(pieces));
  const Device::Block staging =
      device.allocate_staging("Upload::staging", buffers * capacity * size_of(DType::f32));
  Index next = 0;
  const auto next_job = [&](int /*thread*/) -> Job {
    if (next == std::ssize(pieces)) return {};
    float* const values = static_cast<float*>(staging.get()) + next % buffers * capacity;
    return [&device, values, piece = pieces[next++]](int /*thread*/) -> Delivery {
      const auto& [read, from, to, then] = *piece.upload;
      if (then) return then;
      read({from.first + piece.rows.first * from.stride, piece.rows.count, from.cols, from.stride}, values);
      return [&device, values, block = to.block(piece.rows, {0, from.cols})] {
        set_weights(device, block, values, block.value.cols);
        device.fence();
      };
    };
  };
  run_in_order(reading_threads, next_job, ahead);
}

}  // namespace sheaf
