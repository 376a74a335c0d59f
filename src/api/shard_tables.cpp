#include "api/shard_tables.hpp"

#include <numeric>
#include <span>
#include <string_view>

#include "api/layout.hpp"
#include "core/error.hpp"
#include "kernels/pieces.hpp"

namespace sheaf {
namespace {

Piece narrowed(const ShardPiece& piece) {
  return {.document = static_cast<std::int32_t>(piece.document),
          .offset = static_cast<std::int32_t>(piece.offset),
          .first_row = static_cast<std::int32_t>(piece.first_row),
          .length = static_cast<std::int32_t>(piece.length)};
}

/// Fills the slots from `used` on with empty pieces, and lists the rows that no piece holds.
void finish_table(std::span<Piece> slots, Index used, Index rows, std::int32_t* padding) {
  std::ranges::fill(slots.subspan(used), narrowed({.first_row = rows}));
  std::int32_t count = 0;
  std::int32_t row = 0;
  for (const Piece& piece : slots.first(used)) {
    while (row < piece.first_row) padding[++count] = row++;
    row += piece.length;
  }
  while (row < rows) padding[++count] = row++;
  padding[0] = count;
}

}  // namespace

ShardTables::ShardTables(std::shared_ptr<const Device> device, const Limits& limits, int rank)
    : device_(std::move(device)), limits_(limits), rank_(rank) {
  Arena counted;
  lay_out(counted);
  block_ = device_->allocate("Shard::tables", counted.used());
  Arena bound(block_.get());
  lay_out(bound);
  staging_ = device_->allocate_staging("Shard::lists", list_bytes_);
  Arena staged(staging_.get());
  on_host_ = lay_out_lists(staged);
}

ShardTables::Lists ShardTables::lay_out_lists(Arena& arena) const {
  return {arena.take<Piece>(limits_.documents), arena.take<Piece>(limits_.own_slots()),
          arena.take<std::int32_t>(limits_.ranks * limits_.own_rows()),
          arena.take<std::int32_t>(1 + limits_.rows), arena.take<std::int32_t>(1 + limits_.own_rows())};
}

void ShardTables::lay_out(Arena& arena) {
  on_device_ = lay_out_lists(arena);
  list_bytes_ = arena.used();
  whole_ = {lay_out_table(arena, limits_.documents, limits_.rows, limits_.rows), on_device_.whole_padding};
  whole_.table.pieces = on_device_.whole_pieces;
  if (limits_.ranks == 1) return;
  own_ = {lay_out_table(arena, limits_.own_slots(), limits_.own_rows(), limits_.rows),
          on_device_.own_padding};
  own_.table.pieces = on_device_.own_pieces;
}

void ShardTables::assign(const PackLayout& pack) {
  check_layout(pack);
  if (pack.rows > limits_.rows)
    reject_input("the pack has {} rows, but the shard's max_rows is {}", pack.rows, limits_.rows);
  if (std::ssize(pack.documents) > limits_.documents) {
    reject_input("the pack has {} documents, but the shard's max_documents is {}", pack.documents.size(),
                 limits_.documents);
  }
  device_->fence();  // the last pack's lists may still be on their way
  list_pieces(pack);
  device_->copy_staged(block_.get(), staging_.get(), list_bytes_);
  index_pieces(*device_, whole_.table);
  if (limits_.ranks > 1) index_pieces(*device_, own_.table);
}

void ShardTables::list_pieces(const PackLayout& pack) {
  const Index own_rows = ceil_div(pack.rows, limits_.ranks);
  whole_.table.rows = pack.rows;
  own_.table.rows = own_rows;

  Index used = 0;
  for_each_piece(pack, 1, [&](int /*rank*/, const ShardPiece& piece) {
    on_host_.whole_pieces[used++] = narrowed(piece);
  });
  const std::span whole_pieces(on_host_.whole_pieces, limits_.documents);
  finish_table(whole_pieces, used, pack.rows, on_host_.whole_padding);

  used = 0;
  std::fill_n(on_host_.origin, limits_.ranks * own_rows, -1);
  for_each_piece(pack, limits_.ranks, [&](int rank, const ShardPiece& piece) {
    std::int32_t* const first = on_host_.origin + rank * own_rows + piece.first_row;
    std::iota(first, first + piece.length,
              static_cast<std::int32_t>(pack.documents[piece.document].first_row + piece.offset));
    if (rank == rank_) on_host_.own_pieces[used++] = narrowed(piece);
  });
  const std::span own_pieces(on_host_.own_pieces, limits_.own_slots());
  finish_table(own_pieces, used, own_rows, on_host_.own_padding);

  const auto hash = [](std::span<const Piece> pieces) {
    return std::hash<std::string_view>()({reinterpret_cast<const char*>(pieces.data()), pieces.size_bytes()});
  };
  digest_ = (3 * hash(whole_pieces) + hash(own_pieces)) | 1U;
}

const RowSet& ShardTables::whole() const {
  if (digest_ == 0) reject_input("the shard has no pack yet; call its assign first");
  return whole_;
}

// A backend takes a faster path when both tables are the same.
const RowSet& ShardTables::own() const {
  const RowSet& all = whole();
  return limits_.ranks == 1 ? all : own_;
}

}  // namespace sheaf
