#include "kernels/block_keys.hpp"

#include "kernels/launch.hpp"
#include "kernels/rows.hpp"

namespace sheaf {
namespace {

/// The mean of each block's first `terms` rows.
void pool(const Device& device, const TableView& table, KeyIndex index, Index terms, View2<const float> x,
          const Matrix& result) {
  const auto out = view_of<float>(result);
  device.fill(result.data, 0, bytes_of(result));
  for_values<float>(
      device, "Sheaf::Index::pool", rows_of(x), cols_of(x), KOKKOS_LAMBDA(Index row, Index col) {
        const Index position = table.position(row);
        if (position < 0 || position % index.block != 0) return;
        if (position + index.block > table.pieces(table.piece_of_row(row)).length) return;
        float sum = 0;
        for (Index i = 0; i < terms; ++i) sum += x(row + i, col);
        out(index.first_block(row - position) + position / index.block, col) =
            sum / static_cast<float>(terms);
      });
}

}  // namespace

void pool_blocks(const Device& device, const PieceTable& table, const KeyIndex& index,
                 const ConstMatrix& keys, const ConstMatrix& angles, const Matrix& block_keys,
                 const Matrix& block_angles) {
  pool(device, TableView(table), index, index.block, view_of<const float>(keys), block_keys);
  pool(device, TableView(table), index, 1, view_of<const float>(angles), block_angles);
}

}  // namespace sheaf
