#include "cuda/attention/attention.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "cuda/attention/cudnn.hpp"
#include "cuda/attention/layout.hpp"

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

class FlashAttention final : public Attention {
 public:
  FlashAttention(const Context& context, const AttentionShape& shape, Instruction instruction, bool cudnn,
                 Index score_bytes)
      : context_(context), shape_(shape), instruction_(instruction), layout_(context, shape, score_bytes) {
    if (cudnn) cudnn_ = std::make_unique<Cudnn>(context, shape);
  }

  std::string name() const override {
    const char* own = name_of(instruction_);
    return cudnn_ ? fmt::format("cuda (cuDNN forward, {} backward)", own) : fmt::format("cuda ({})", own);
  }

  Index saved_bytes() const override { return layout_.saved_bytes(); }

  Index scratch_bytes() const override {
    return std::max(layout_.scratch_bytes(), cudnn_ ? CudnnScratch::forward_bytes(shape_) : 0);
  }

  void forward(const AttentionArgs& args) override {
    const AttentionShape bounds = bounds_of(args);
    if (bounds.query_rows == 0) return;
    Arena arena(args.workspace.scratch);
    if (cudnn_ && Cudnn::takes(args)) {
      cudnn_->forward(args, {arena, shape_});
    } else {
      const Schedule schedule = layout_.lay_out_queries(arena, bounds, 1);
      const Call call{context_, shape_, instruction_, args, schedule, log_sums(args)};
      build_schedule(context_.stream, call.schedule, args.queries, args.keys, shape_.causal);
      attend(call);
    }
    zero_unused_rows(context_.stream, {{args.queries, args.out}});
  }

  void backward(const AttentionArgs& args, const AttentionGrads& grads) override {
    const AttentionShape bounds = bounds_of(args);
    check_matrix("the output's gradient", grads.out, args.queries, args.q.cols);
    check_matrix("the gradient of q", grads.q, args.queries, args.q.cols);
    check_matrix("the gradient of k", grads.k, args.keys, args.k.cols);
    check_matrix("the gradient of v", grads.v, args.keys, args.k.cols);
    if (bounds.query_rows == 0) {
      clear(grads.k.row_range(0, bounds.key_rows));
      clear(grads.v.row_range(0, bounds.key_rows));
      return;
    }

    Arena arena(args.workspace.scratch);
    const auto [schedule, buffers] = layout_.lay_out_backward(
        arena, bounds, layout_.rounds_for(bounds, args.queries.pieces == args.keys.pieces));
    const Call call{context_, shape_, instruction_, args, schedule, log_sums(args)};
    build_schedule(context_.stream, schedule, args.queries, args.keys, shape_.causal);
    gather_statistics(call, grads.out, buffers);
    check(cudaMemsetAsync(buffers.tickets, 0, layout_.counters(schedule) * sizeof(std::int32_t),
                          context_.stream),
          "starting attention's backward pass");
    for (int round = 0; round < schedule.rounds; ++round) {
      key_gradients(call, grads, buffers, round);
      query_gradients(call, grads, buffers, round);
    }
    zero_unused_rows(context_.stream, {{args.queries, grads.q}, {args.keys, grads.k}, {args.keys, grads.v}});
  }

 private:
  static float* log_sums(const AttentionArgs& args) { return static_cast<float*>(args.workspace.saved); }

  void clear(const Matrix& matrix) const {
    if (matrix.rows == 0) return;
    const Index size = size_of(matrix.type);
    check(cudaMemset2DAsync(matrix.data, matrix.stride * size, 0, matrix.cols * size, matrix.rows,
                            context_.stream),
          "clearing attention's gradients");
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

  Context context_;
  AttentionShape shape_;
  Instruction instruction_;
  Layout layout_;
  std::unique_ptr<Cudnn> cudnn_;
};

}  // namespace
}  // namespace attention

Offer<Attention> make_attention(const Context& context, const AttentionShape& shape,
                                const AttentionChoices& choices) {
  const Instruction instruction = choices.instruction.value_or(best_instruction(context));
  if (std::string reason = attention::objection(context, shape, instruction); !reason.empty()) {
    return {nullptr, std::move(reason)};
  }
  const bool cudnn = choices.cudnn_forward.value_or(false);
  const Index score_bytes = choices.score_bytes.value_or(attention::default_score_bytes(shape));
  return {std::make_unique<attention::FlashAttention>(context, shape, instruction, cudnn, score_bytes), {}};
}

}  // namespace sheaf::cuda
