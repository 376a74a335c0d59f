#include "cuda/attention/plan.hpp"
#include "cuda/operation.hpp"
#include "kernels/affine.hpp"

namespace sheaf::cuda {
namespace attention {
namespace {

void check_matrix(const char* name, const Matrix& matrix, const PieceTable& table, Index cols) {
  const bool aligned = reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0 && matrix.stride % 8 == 0;
  if (matrix.type != DType::bf16 || matrix.rows < table.rows || matrix.cols != cols || !aligned) {
    fail(
        "attention needs {} in bf16, {} x {}, with rows on 16-byte boundaries; it is {}, {} x {}, at {} with "
        "stride {}",
        name, table.rows, cols, name_of(matrix.type), matrix.rows, matrix.cols, matrix.data, matrix.stride);
  }
}

class FlashAttention final : public CudaOperation<Attention, AttentionShape> {
 public:
  using CudaOperation::CudaOperation;

  void forward(const AttentionArgs& args) override {
    const AttentionShape bounds = bounds_of(args);
    if (bounds.query_rows == 0) return;
    if (plan_.path == Path::library) {
      // A tile of cuDNN's backward pass may reach the lse of unused rows.
      check(cudaMemsetAsync(args.workspace.saved, 0, saved_bytes(), context_.stream), "clearing the lse");
    }
    Arena arena(args.workspace.scratch);
    if (plan_.path != Path::own && cudnn_.takes(args)) {
      cudnn_.forward(args, CudnnScratch::for_forward(arena, shape_));
    } else if (shape_.index.heads > 0) {
      sparse_forward(args, bounds);
    } else {
      attend(start(args, layout_.lay_out_queries(arena, bounds, 1)));
    }
    zero_unused_rows(context_, {{args.queries, args.out}});
  }

  void backward(const AttentionArgs& args, const AttentionGrads& grads) override {
    const AttentionShape bounds = bounds_of(args);
    check_matrix("the output's gradient", grads.out, args.queries, args.q.cols);
    check_matrix("the gradient of q", grads.q, args.queries, args.q.cols);
    check_matrix("the gradient of k", grads.k, args.keys, args.k.cols);
    check_matrix("the gradient of v", grads.v, args.keys, args.k.cols);
    if (bounds.query_rows == 0) {
      clear(context_, grads.k.row_range(0, bounds.key_rows));
      clear(context_, grads.v.row_range(0, bounds.key_rows));
      return;
    }
    if (plan_.path == Path::library && cudnn_.takes(args)) {
      cudnn_backward(args, grads);
    } else {
      own_backward(args, grads, bounds);
    }
    zero_unused_rows(context_, {{args.queries, grads.q}, {args.keys, grads.k}, {args.keys, grads.v}});
  }

 private:
  Call start(const AttentionArgs& args, const Schedule& schedule) const {
    build_schedule(context_, schedule, args.queries, args.keys, shape_);
    Arena saved(args.workspace.saved);
    return {context_, shape_, args, schedule, layout_.lay_out_saved(saved)};
  }

  std::pair<Schedule, BackwardBuffers> in_rounds(const AttentionArgs& args,
                                                 const AttentionShape& bounds) const {
    Arena arena(args.workspace.scratch);
    return layout_.lay_out_backward(arena, bounds,
                                    layout_.rounds_for(bounds, args.queries.pieces == args.keys.pieces));
  }

  /// Takes the backward pass's rounds, since the picks pass through memory.
  void sparse_forward(const AttentionArgs& args, const AttentionShape& bounds) const {
    const auto [schedule, buffers] = in_rounds(args, bounds);
    const Call call = start(args, schedule);
    for (const auto& [from, to] : {std::pair{args.index_queries, call.saved.index_queries},
                                   {args.index_keys, call.saved.index_keys}}) {
      const Index rows = std::min(from.rows, to.rows);
      add_scaled(device_, 1, from.row_range(0, rows), {}, to.row_range(0, rows));
    }
    for (int round = 0; round < schedule.rounds; ++round) {
      pick_keys(call, buffers, round);
      attend(call, buffers.picked, round);
    }
  }

  void own_backward(const AttentionArgs& args, const AttentionGrads& grads,
                    const AttentionShape& bounds) const {
    const auto [schedule, buffers] = in_rounds(args, bounds);
    const Call call = start(args, schedule);
    clear(context_, grads.sinks);
    gather_statistics(call, grads, buffers);
    check(cudaMemsetAsync(buffers.tickets, 0, layout_.counters(schedule) * sizeof(std::int32_t),
                          context_.stream),
          "starting attention's backward pass");
    for (int round = 0; round < schedule.rounds; ++round) {
      list_tasks(context_, schedule, round);
      if (buffers.picked != nullptr) pick_keys(call, buffers, round);
      key_gradients(call, grads, buffers, round);
      query_gradients(call, grads, buffers, round);
    }
  }

  void cudnn_backward(const AttentionArgs& args, const AttentionGrads& grads) {
    Arena arena(args.workspace.scratch);
    CudnnScratch scratch = CudnnScratch::for_backward(arena, shape_, context_.tuning.cudnn_spare_bytes);
    scratch.workspace_bytes += scratch_bytes() - arena.used();
    cudnn_.backward(args, grads, scratch);
  }

  /// Checks a call, and narrows the shape's bounds to its tables.
  AttentionShape bounds_of(const AttentionArgs& args) const {
    AttentionShape bounds = shape_;
    bounds.query_rows = args.queries.rows;
    bounds.query_slots = args.queries.slots;
    bounds.key_rows = args.keys.rows;
    bounds.key_slots = args.keys.slots;
    bounds.longest = args.keys.longest;
    if (bounds.query_rows > shape_.query_rows || bounds.query_slots > shape_.query_slots ||
        bounds.key_rows > shape_.key_rows || bounds.key_slots > shape_.key_slots ||
        bounds.longest > shape_.longest) {
      fail(
          "attention was made for {} query rows in {} slots, {} key rows in {} slots and documents of {} "
          "rows, but got {} in {}, {} in {} and {}",
          shape_.query_rows, shape_.query_slots, shape_.key_rows, shape_.key_slots, shape_.longest,
          bounds.query_rows, bounds.query_slots, bounds.key_rows, bounds.key_slots, bounds.longest);
    }
    check_matrix("q", args.q, args.queries, shape_.query_heads * shape_.head_size);
    check_matrix("k", args.k, args.keys, shape_.kv_heads * shape_.head_size);
    check_matrix("v", args.v, args.keys, args.k.cols);
    check_matrix("the output", args.out, args.queries, args.q.cols);
    return bounds;
  }

  Layout layout_{context_, shape_};
  Cudnn cudnn_{context_, shape_};
};

}  // namespace
}  // namespace attention

std::unique_ptr<Attention> make_operation(Runtime& runtime, const AttentionShape& shape, const Plan& plan) {
  return std::make_unique<attention::FlashAttention>(runtime, shape, plan);
}

}  // namespace sheaf::cuda
