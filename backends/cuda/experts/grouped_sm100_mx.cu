#include "cuda/experts/grouped.cuh"
#include "kernels/mx/codes.hpp"

namespace sheaf::cuda::experts {
namespace {

template <bool SumsSlots>
struct Tags {
  using Architecture = cutlass::arch::Sm100;
  using Cores = cutlass::arch::OpClassBlockScaledTensorOp;
  using Element = cutlass::mx_float8_t<cutlass::float_e4m3_t>;
  static constexpr int vector = 16;
  /// The epilogue of a wider tile in fp32 would leave no shared memory for the operands.
  using Tile = cute::Shape<cute::_256, cute::Int<SumsSlots ? 128 : 256>, cute::_128>;
  using Mainloop = cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmMxf8f6f4Sm100;
  using Epilogue = cutlass::epilogue::PtrArrayTmaWarpSpecialized2Sm;
};

using Scaling = cutlass::detail::Sm1xxBlockScaledConfig<mx::block>;

/// The scales of a window on `codes`: CUTLASS's own layout for its size, with the whole matrix's stride from
/// one row of tiles to the next.
SHEAF_INLINE constexpr Scaling::LayoutSF layout_of(const mx::Codes& codes, Index rows, Index cols) {
  Scaling::LayoutSF layout =
      Scaling::tile_atom_to_shape_SFA(cute::make_shape(static_cast<int>(rows), 1, static_cast<int>(cols), 1));
  cute::get<0, 1>(layout.stride()) = static_cast<int>(codes.scale_index(mx::tile, 0));
  return layout;
}

/// Whether CUTLASS looks for each scale where the cast writes it, in a whole matrix and in a window.
constexpr bool layouts_agree() {
  const mx::Codes codes(384, 512);
  const auto whole = Scaling::tile_atom_to_shape_SFA(cute::make_shape(384, 1, 512, 1));
  const auto window = layout_of(codes, 256, 256);
  for (int row = 0; row < 256; row += 5) {
    const int col = row * 37 % 256;
    const Index index = codes.scale_index(128 + row, 256 + col);
    if (whole(128 + row, 256 + col, 0) != index) return false;
    if (codes.scale_index(128, 256) + window(row, col, 0) != index) return false;
  }
  return true;
}
static_assert(layouts_agree());

template <class Stride>
struct ScaledOperand {
  GroupedOperand<const cutlass::float_e4m3_t, Stride> codes;
  const cutlass::float_ue8m0_t** scales;
  Scaling::LayoutSF* layouts;

  ScaledOperand(Arena& arena, Index experts)
      : codes(arena, experts),
        scales(arena.take<const cutlass::float_ue8m0_t*>(experts)),
        layouts(arena.take<Scaling::LayoutSF>(experts)) {}

  __device__ void set(int expert, const mx::Codes& all, Index row, Index col, Index rows, Index cols) const {
    codes.set(expert, {.data = all.data + col, .stride = all.cols}, row);
    scales[expert] = reinterpret_cast<const cutlass::float_ue8m0_t*>(all.scales + all.scale_index(row, col));
    layouts[expert] = layout_of(all, rows, cols);
  }
};

template <class A, class B, class Results>
__global__ void describe_groups(mx::Gemm product, A a, B b, Results results) {
  const int expert = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  if (expert >= product.experts) return;
  const mx::Gemm::Group group = product.group(expert);
  a.set(expert, product.a, group.a_row, group.a_col, group.rows, group.inner);
  b.set(expert, product.b, group.b_row, group.b_col, group.cols, group.inner);
  results.set(expert, product.out, group.out_row, group.rows, group.cols, group.inner);
}

template <bool SumsSlots>
void launch(const Context& context, const mx::Gemm& product, void* workspace) {
  using Types = GroupedKernel<Tags<SumsSlots>, SumsSlots, false, true>;
  Arena arena(workspace);
  const ScaledOperand<typename Types::Kernel::InternalStrideA> a(arena, product.experts);
  const ScaledOperand<typename Types::Kernel::InternalStrideB> b(arena, product.experts);
  const GroupedResults<Types> results(arena, product.experts);
  describe_groups<<<results.blocks(), results.threads, 0, context.stream>>>(product, a, b, results);
  results.run(context, arena, static_cast<bool>(product.addend),
              {a.codes.data, a.codes.strides, b.codes.data, b.codes.strides, a.scales, a.layouts, b.scales,
               b.layouts});
}

}  // namespace

void multiply_grouped_sm100(const Context& context, const mx::Gemm& product, void* workspace) {
  product.kind == mx::Gemm::Kind::weight_grad ? launch<true>(context, product, workspace)
                                              : launch<false>(context, product, workspace);
}

}  // namespace sheaf::cuda::experts
