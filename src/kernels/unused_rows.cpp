#include "kernels/unused_rows.hpp"

#include "kernels/launch.hpp"

namespace sheaf {
namespace {

template <class T>
void clear_rows(const Device& device, const std::int32_t* piece_of_row, MatrixOf<T> matrix) {
  for_items(
      device, "Sheaf::Pieces::clear_unused_rows", matrix.rows, lanes_for(matrix.cols),
      KOKKOS_LAMBDA(const Lanes& lanes, Index row) {
        if (piece_of_row[row] >= 0) return;
        for (Index col = lanes.index(); col < matrix.cols; col += lanes.count())
          store(&matrix(row, col), 0.0F);
      });
}

}  // namespace

void clear_unused_rows(const Device& device, const PieceTable& table, const Matrix& matrix) {
  with_scalar(matrix.type, [&]<class T>(T) { clear_rows(device, table.piece_of_row, matrix.as<T>()); });
}

}  // namespace sheaf
