#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "cuda/context.hpp"
#include "cuda/experts/grouped.hpp"

// CUTLASS's grouped GEMM. Architectures differ only in a few tags, so an H100 tests Blackwell's host code.
//
// `Tags` names the Architecture, its Cores, the operands' Element and how many make a `vector` of 16 bytes,
// the Tile, and the schedules of the Mainloop and the Epilogue.

namespace sheaf::cuda::experts {

using Sizes = cute::Shape<int, int, int>;

struct Bf16Tags {
  using Cores = cutlass::arch::OpClassTensorOp;
  using Element = cutlass::bfloat16_t;
  static constexpr int vector = 8;
};

template <class Tags, bool SumsSlots, bool TransposeA, bool TransposeB>
struct GroupedKernel {
  static constexpr bool sums_slots = SumsSlots;

  using Rows = cutlass::layout::RowMajor;
  template <bool Transposed>
  using Layout = std::conditional_t<Transposed, cutlass::layout::ColumnMajor, Rows>;
  using Out = std::conditional_t<sums_slots, float, cutlass::bfloat16_t>;
  using Addend = std::conditional_t<sums_slots, float, void>;
  using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;
  using Cores = typename Tags::Cores;
  using Element = typename Tags::Element;
  static constexpr int out_vector = 16 / sizeof(Out);

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      typename Tags::Architecture, Cores, typename Tags::Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, Addend, Rows*, out_vector, Out, Rows*,
      out_vector, typename Tags::Epilogue,
      cutlass::epilogue::fusion::LinearCombination<Out, float, Addend, float>>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      typename Tags::Architecture, Cores, Element, Layout<TransposeA>*, Tags::vector, Element,
      Layout<TransposeB>*, Tags::vector, float, typename Tags::Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      typename Tags::Mainloop>::CollectiveOp;
  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Sizes>, Mainloop, Epilogue>;
};

/// One matrix of each expert's GEMM, as CUTLASS reads it.
template <class T, class Stride>
struct GroupedOperand {
  T** data;
  Stride* strides;

  GroupedOperand(Arena& arena, Index experts)
      : data(arena.take<T*>(experts)), strides(arena.take<Stride>(experts)) {}

  /// Of a stride's parts, only the one between rows is not a constant.
  __device__ void set(int expert, const Matrix& matrix, Index first_row) const {
    data[expert] = static_cast<T*>(matrix.data) + first_row * matrix.stride;
    Stride stride{};
    cute::get<cute::is_static_v<decltype(cute::get<0>(stride))> ? 1 : 0>(stride) = matrix.stride;
    strides[expert] = stride;
  }
};

inline void require(cutlass::Status status, const char* what) {
  if (status != cutlass::Status::kSuccess) {
    throw Error(std::string("CUTLASS could not ") + what + ": " + cutlassGetStatusString(status));
  }
}

/// Each expert's sizes and result. A kernel with a thread for each sets them and the operands, before `run`.
template <class Types>
struct GroupedResults {
  using Adapter = cutlass::gemm::device::GemmUniversalAdapter<typename Types::Kernel>;
  static constexpr int threads = 128;

  int experts;
  Sizes* sizes;
  GroupedOperand<typename Types::Out, typename Types::Kernel::InternalStrideD> out;

  GroupedResults(Arena& arena, Index count)
      : experts(static_cast<int>(count)), sizes(arena.take<Sizes>(count)), out(arena, count) {}

  int blocks() const { return (experts + threads - 1) / threads; }

  __device__ void set(int expert, const Matrix& matrix, Index first_row, Index rows, Index cols,
                      Index inner) const {
    // Before CUTLASS 4.3 a sum needs at least one term, so an idle expert has no rows instead.
    sizes[expert] = {inner == 0 ? 0 : static_cast<int>(rows), static_cast<int>(cols),
                     static_cast<int>(inner)};
    out.set(expert, matrix, first_row);
  }

  void run(const Context& context, Arena& arena, bool accumulate,
           const typename Types::Mainloop::Arguments& operands) const {
    check(cudaGetLastError(), "describing the experts' GEMMs");
    typename Adapter::Arguments args{};
    args.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
    args.problem_shape = {experts, sizes, nullptr};
    args.mainloop = operands;
    args.epilogue.thread.alpha = 1;
    args.epilogue.thread.beta = accumulate ? 1 : 0;
    args.epilogue.ptr_D = out.data;
    args.epilogue.dD = out.strides;
    if constexpr (Types::sums_slots) {
      args.epilogue.ptr_C = const_cast<const float**>(out.data);  // not read while beta is zero
      args.epilogue.dC = out.strides;
    }
    check(cudaGetDevice(&args.hw_info.device_id), "finding the GPU");
    args.hw_info.sm_count = context.multiprocessors;

    void* const maps = arena.take<std::byte>(static_cast<Index>(Adapter::get_workspace_size(args)));
    if (arena.used() > grouped_workspace_bytes(experts, context.multiprocessors)) {
      throw Error("this version of CUTLASS needs more workspace for grouped GEMMs than was planned");
    }
    require(Adapter::can_implement(args), "take the experts' GEMMs");
    require(Adapter().run(args, maps, context.stream), "run the experts' GEMMs");
  }
};

template <class A, class B, class Types>
__global__ void describe_groups(GroupedGemm grouped, A a, B b, GroupedResults<Types> results) {
  const int expert = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  if (expert >= grouped.experts) return;
  const Gemm& product = grouped.product;
  const int first = grouped.first_slot[expert];
  const int slots = grouped.first_slot[expert + 1] - first;
  a.set(expert, product.a, first);
  if constexpr (Types::sums_slots) {
    b.set(expert, product.b, first);
    results.set(expert, product.out, expert * product.a.cols, product.a.cols, product.out.cols, slots);
  } else {
    b.set(expert, product.b, expert * (product.b.rows / grouped.experts));
    results.set(expert, product.out, first, slots, product.out.cols, product.a.cols);
  }
}

template <class Types>
void launch_grouped(const Context& context, const GroupedGemm& grouped) {
  using Element = const typename Types::Element;
  Arena arena(grouped.workspace);
  const GroupedOperand<Element, typename Types::Kernel::InternalStrideA> a(arena, grouped.experts);
  const GroupedOperand<Element, typename Types::Kernel::InternalStrideB> b(arena, grouped.experts);
  const GroupedResults<Types> results(arena, grouped.experts);
  describe_groups<<<results.blocks(), results.threads, 0, context.stream>>>(grouped, a, b, results);
  results.run(context, arena, static_cast<bool>(grouped.product.addend),
              {a.data, a.strides, b.data, b.strides});
}

template <class Tags>
void multiply_grouped_with(const Context& context, const GroupedGemm& grouped) {
  if (grouped.product.transpose_a) {
    launch_grouped<GroupedKernel<Tags, true, true, false>>(context, grouped);
  } else if (grouped.product.transpose_b) {
    launch_grouped<GroupedKernel<Tags, false, false, true>>(context, grouped);
  } else {
    launch_grouped<GroupedKernel<Tags, false, false, false>>(context, grouped);
  }
}

}  // namespace sheaf::cuda::experts
