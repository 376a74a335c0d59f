#pragma once

#include "cuda/gemm/consumers.cuh"
#include "cuda/gemm/producers.cuh"

// A persistent, warp-specialised GEMM whose sizes may be known on the device alone, with a fused epilogue.
//
// `Operands` says what to multiply:
//   cluster                     blocks, 1 or 2: their tiles lie one above the other, on one right operand
//   left_order, right_order     how the operands lie
//   types                       their `OperandTypes`
//   promotes                    whether each step's fp8 sum is added in fp32; no epilogue overlaps that
//   row_scale                   optional: (row, step): a factor for that sum
//   gathers, left, right        tensor maps of panels; with `gathers`, `left` is `GatheredRows`
//   left_map, right_map         optional: (step): the maps, where they change along the sum
//   tile(index, rank)           the work of one block; an empty `Tile` from some index on
//   left_corner, right_corner   (tile, step, index): where each panel starts
//
// `Epilogue` says what becomes of the sums, in three stages. Tensor cores idle during `hold` alone:
//   prepare(held, place, staging)         starts the loads that it needs, before the tile's last steps
//   hold(held, sums, place, staging)      moves them into a `Held` of about 64 registers
//   finish(piece, held, place, staging)   does the rest in `pieces` calls, spread over the next tile

namespace sheaf::cuda::gemm {

inline constexpr int block_threads = warpgroup_size + consumer_warps * warp_size;

template <Instruction instruction, class Operands, class Epilogue>
__global__ __launch_bounds__(block_threads, 1) void gemm_kernel(const __grid_constant__ Operands operands,
                                                                const __grid_constant__ Epilogue epilogue,
                                                                int* counter, bool independent) {
  if constexpr (instruction == Instruction::wgmma && !has_wgmma) {
    __trap();
  } else {
    constexpr int cluster = Operands::cluster;
    const Pipeline pipeline{dynamic_shared()};
    if (threadIdx.x == 0) {
      pipeline.ring().init(1 + (Operands::gathers ? gather_warps * warp_size : 0),
                           Mainloop<instruction, Operands>::releases);
      pipeline.queue().init();
      pipeline.lists().ring().init(warp_size, gather_warps * warp_size);
      publish_barriers();
    }
    cluster == 1 ? __syncthreads() : sync_cluster();
    if (!independent) cudaGridDependencySynchronize();
    cudaTriggerProgrammaticLaunchCompletion();

    const int warp = warp_index();
    if (warp < 4) {
      shrink_registers<40>();
      const int rank = cluster == 1 ? 0 : static_cast<int>(cute::block_rank_in_cluster());
      if (warp == 0) {
        if (cute::elect_one_sync()) load_panels(operands, pipeline, rank);
      } else if (warp == 1) {
        schedule_tiles(operands, pipeline, counter, rank);
        // Later kernels wait for this one alone, so it must not end before the one that it overlaps.
        if (independent && blockIdx.x == 0) cudaGridDependencySynchronize();
      } else if constexpr (Operands::gathers) {
        gather_panel(operands, pipeline, warp - 2);
      }
      __syncwarp();
      if constexpr (cluster > 1) sync_cluster();
    } else {
      grow_registers<232>();
      consume_tiles<instruction>(operands, epilogue, pipeline, warp - 4);
      if constexpr (cluster > 1) sync_cluster();  // the other block may still arrive at this one's barriers
    }
  }
}

template <class Operands, class Epilogue>
void launch_gemm(const Launch& launch, const Operands& operands, const Epilogue& epilogue) {
  constexpr unsigned cluster = Operands::cluster;
  const auto kernel = launch.context.has_wgmma() ? gemm_kernel<Instruction::wgmma, Operands, Epilogue>
                                                 : gemm_kernel<Instruction::mma_sync, Operands, Epilogue>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Pipeline::bytes),
        "reserving shared memory for a GEMM");
  cudaLaunchAttribute attributes[2]{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {cluster, 1, 1};
  const cudaLaunchConfig_t config{.gridDim = launch.context.multiprocessors / cluster * cluster,
                                  .blockDim = block_threads,
                                  .dynamicSmemBytes = Pipeline::bytes,
                                  .stream = launch.context.stream,
                                  .attrs = attributes,
                                  .numAttrs = cluster == 1 ? 1U : 2U};
  check(cudaLaunchKernelEx(&config, kernel, operands, epilogue, launch.counter, launch.independent),
        "launching a GEMM");
}

}  // namespace sheaf::cuda::gemm
