#include "cuda/attention/cudnn.hpp"
#include "cuda/device/warp_mma.cuh"

namespace sheaf::cuda::attention {
namespace {

/// The first row of slots `first`, `first + step` and so on. So an empty slot starts where the next piece
/// does, and no piece reaches past the following offset.
__device__ int first_row_from(const PieceTable& table, int first, int step) {
  auto row = static_cast<int>(table.rows);
  for (int i = first + lane_index() * step; i < table.slots; i += warp_size * step) {
    if (table.pieces[i].length > 0) row = min(row, table.pieces[i].first_row);
  }
  return __reduce_min_sync(all_lanes, row);
}

/// One warp for each document.
__global__ void ragged_kernel(PieceTable queries, PieceTable keys, RaggedTable ragged, int turn) {
  const int slot = static_cast<int>(blockIdx.x);
  const int query_slot = slot * ragged.turns + turn;
  const int query_row = first_row_from(queries, query_slot, ragged.turns);
  const int key_row = first_row_from(keys, slot, 1);
  if (lane_index() != 0) return;
  for (const auto& [list, stride, of_keys] : ragged.offsets)
    list[slot] = (of_keys ? key_row : query_row) * stride;
  if (slot == ragged.slots) return;
  const Piece piece = slot < keys.slots ? queries.pieces[query_slot] : Piece{};
  const int document = piece.length > 0 ? keys.pieces[slot].length : 0;
  ragged.query_lengths[slot] = piece.length;
  ragged.key_lengths[slot] = ragged.causal ? min(document, piece.offset + piece.length) : document;
}

constexpr int rows_per_block = 8;

/// One warp for each row.
__global__ void add_kernel(PieceTable keys, const std::int32_t* lengths, bool first, MatrixOf<Bf16> from,
                           MatrixOf<Bf16> to) {
  const Index row = Index{blockIdx.x} * rows_per_block + warp_index();
  if (row >= keys.rows) return;
  const int slot = keys.piece_of_row[row];
  const bool seen = slot >= 0 && row - keys.pieces[slot].first_row < lengths[slot];
  if (!seen && !first) return;
  const auto add = [](std::uint32_t a, std::uint32_t b) {
    return pack_bf16(unpack_bf16(a).x + unpack_bf16(b).x, unpack_bf16(a).y + unpack_bf16(b).y);
  };
  for (Index col = lane_index() * 8; col < to.cols; col += warp_size * 8) {
    auto& sum = *reinterpret_cast<uint4*>(to.row(row) + col);
    const uint4 a = first ? uint4{} : sum;
    const uint4 b = seen ? *reinterpret_cast<const uint4*>(from.row(row) + col) : uint4{};
    sum = {add(a.x, b.x), add(a.y, b.y), add(a.z, b.z), add(a.w, b.w)};
  }
}

}  // namespace

void fill_ragged_table(const Context& context, const AttentionArgs& args, const RaggedTable& ragged,
                       int turn) {
  ragged_kernel<<<ragged.slots + 1, warp_size, 0, context.stream>>>(args.queries, args.keys, ragged, turn);
  check(cudaGetLastError(), "making cuDNN's offsets");
}

void add_key_gradient(const Context& context, const PieceTable& keys, const RaggedTable& ragged, int turn,
                      const Matrix& from, const Matrix& to) {
  add_kernel<<<ceil_div(keys.rows, rows_per_block), rows_per_block * warp_size, 0, context.stream>>>(
      keys, ragged.key_lengths, turn == 0, typed<Bf16>(from), typed<Bf16>(to));
  check(cudaGetLastError(), "adding up the keys' gradients");
}

}  // namespace sheaf::cuda::attention
