#include "kernels/team.hpp"

namespace sheaf {
namespace {

struct MultiplyBlock {
  Gemm whole;
  Index side;

  KOKKOS_FUNCTION void operator()(const TileTeam& team, Index task) const {
    const Index blocks_down = ceil_div(whole.out.rows, side);
    const Index row = task % blocks_down * side;
    const Index col = task / blocks_down * side;
    const Index rows = Kokkos::min(side, whole.out.rows - row);
    const Index cols = Kokkos::min(side, whole.out.cols - col);
    Gemm part = whole;
    part.a = whole.transpose_a ? col_block(whole.a, row, rows) : row_block(whole.a, row, rows);
    part.b = whole.transpose_b ? row_block(whole.b, col, cols) : col_block(whole.b, col, cols);
    part.out = block(whole.out, row, rows, col, cols);
    part.addend = block(whole.addend, row, rows, col, cols);
    team.multiply(part);
  }
};

}  // namespace

void multiply_tiled(const Device& device, const TileMath& math, const Gemm& gemm) {
  const TeamPool pool(device, math);
  const auto blocks = [&](Index side) {
    return ceil_div(gemm.out.rows, side) * ceil_div(gemm.out.cols, side);
  };
  // A backend's own GEMM packs its operands, which larger blocks repay.
  Index side = (math.multiply ? 4 : 1) * TileTeam::block_rows;
  while (side > TileTeam::block_rows && blocks(side) < pool.teams()) side /= 2;
  pool.run("Sheaf::Gemm::multiply", blocks(side), {}, MultiplyBlock{gemm, side});
}

}  // namespace sheaf
