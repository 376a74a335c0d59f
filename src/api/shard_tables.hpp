#pragma once

#include <memory>
#include <sheaf/packing.hpp>

#include "api/window.hpp"
#include "core/arena.hpp"
#include "core/device.hpp"
#include "core/pieces.hpp"

namespace sheaf {

/// The rows of a pack, or of a shard.
struct RowSet {
  PieceTable table;
  const std::int32_t* padding = nullptr;  ///< on the device: a count, and so many rows without a token
};

/// What a `ContextShard` keeps on the device.
///
/// Unlike a run's `Zigzag`, it is cut on the host, since each document may have padding of its own length.
class ShardTables {
 public:
  struct Limits {
    Index rows;
    Index documents;
    int ranks;

    Index own_rows() const { return ceil_div(rows, ranks); }
    Index own_slots() const { return ranks == 1 ? documents : 2 * documents; }
    bool operator==(const Limits&) const = default;
  };

  ShardTables(std::shared_ptr<const Device> device, const Limits& limits, int rank);

  void assign(const PackLayout& pack);

  const std::shared_ptr<const Device>& device() const { return device_; }
  const Limits& limits() const { return limits_; }

  // These throw until a pack is assigned.
  const RowSet& whole() const;
  const RowSet& own() const;
  WantedRows whole_rows() const { return {whole().table.rows, "the whole pack's"}; }
  WantedRows own_rows() const { return {own().table.rows, "the shard's"}; }
  WantedRows all_rows() const { return {limits_.ranks * own().table.rows, "all shards'"}; }

  /// The pack's row for each row of all shards, one rank after the other; -1 for padding.
  const std::int32_t* origin() const { return on_device_.origin; }
  const std::int32_t* own_origin() const { return origin() + rank_ * own().table.rows; }

  /// Tells packs and ranks apart. Never 0 once a pack is assigned.
  std::uint64_t digest() const { return digest_; }

 private:
  /// What the host writes for a pack, and sends in one copy.
  struct Lists {
    Piece* whole_pieces;
    Piece* own_pieces;
    std::int32_t* origin;
    std::int32_t* whole_padding;
    std::int32_t* own_padding;
  };

  Lists lay_out_lists(Arena& arena) const;
  void lay_out(Arena& arena);
  void list_pieces(const PackLayout& pack);

  std::shared_ptr<const Device> device_;
  Limits limits_;
  int rank_;
  Device::Block block_;
  Device::Block staging_;
  Index list_bytes_ = 0;
  Lists on_host_{};
  Lists on_device_{};
  RowSet whole_;
  RowSet own_;
  std::uint64_t digest_ = 0;
};

}  // namespace sheaf
