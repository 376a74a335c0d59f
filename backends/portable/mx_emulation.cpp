#include "portable/mx_emulation.hpp"

#include "kernels/team.hpp"

namespace sheaf {
namespace {

/// A task takes every `shares`-th tile of one expert's result.
struct MultiplyGroups {
  mx::Gemm whole;
  Matrix a;
  Matrix b;
  Index shares;

  KOKKOS_FUNCTION void operator()(const TileTeam& team, Index task) const {
    constexpr Index side = mx::tile;
    const mx::Gemm::Group group = whole.group(task / shares);
    const Index across = ceil_div(group.cols, side);
    for (Index i = task % shares; i < group.rows / side * across; i += shares) {
      const Index row = i / across * side;
      const Index col = i % across * side;
      const Index cols = Kokkos::min(group.cols - col, Index{side});
      team.multiply(block(whole.out, group.out_row + row, side, col, cols),
                    block(a, group.a_row + row, side, group.a_col, group.inner),
                    transposed(block(b, group.b_row + col, cols, group.b_col, group.inner)),
                    static_cast<bool>(whole.addend));
    }
  }
};

}  // namespace

mx::Multiplier emulate_mx(Backend& backend, const TileMath& math) {
  const auto multiply = [&backend, math](const mx::Gemm& product, void* scratch) {
    const auto widened = [&](const mx::Codes& codes, Index place) {
      const Matrix values{static_cast<Bf16*>(scratch) + place, DType::bf16, codes.rows, codes.cols,
                          codes.cols};
      mx::widen(backend.device(), codes, values);
      return values;
    };
    const Matrix a = widened(product.a, 0);
    const Matrix b = widened(product.b, product.a.size());
    if (product.kind == mx::Gemm::Kind::dense)
      return backend.multiply(linear(a, b, product.out, product.addend));
    const TeamPool pool(backend.device(), math);
    const Index shares = ceil_div(4 * pool.teams(), product.experts);
    pool.run("Sheaf::Mx::multiply", product.experts * shares, {}, MultiplyGroups{product, a, b, shares});
  };
  return {backend.name() + " (MXFP8, emulated)", multiply, 0, size_of(DType::bf16)};
}

}  // namespace sheaf
