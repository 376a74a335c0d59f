#include "cuda/attention/attention.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "cuda/attention/cudnn_forward.hpp"
#include "cuda/attention/kernels.hpp"

namespace sheaf::cuda {
namespace attention {
namespace {

/// No tables within the shape's bounds have more pairs of blocks that meet.
Index most_pairs(const AttentionShape& shape, bool whole_documents) {
  const Index widest = ceil_div(std::min(shape.longest, shape.key_rows), block_rows);
  if (!whole_documents) return block_slots(shape.query_rows, shape.query_slots) * widest;
  // A document of n blocks has n (n + 1) / 2 pairs if causal, and n² otherwise: one for its last block, and
  // at most this many for each full one.
  const Index for_each_full = shape.causal ? ceil_div(widest + 2, 2) : widest + 1;
  return shape.query_slots + shape.query_rows / block_rows * for_each_full;
}

/// Documents up to this length give many short tasks; longer ones give a round only a few long ones.
constexpr Index short_document = 8192;

/// Each round ends with idle multiprocessors, so a round should be long. Its memory grows with the rows, but
/// not with their square: it holds a number of scores for each row and head, or a fixed amount if that is
/// more.
Index default_score_bytes(const AttentionShape& shape) {
  constexpr Index least = Index{5} << 28;
  const Index scores = shape.longest > short_document ? 2048 : 1024;
  return std::max(least, shape.query_rows * shape.query_heads * scores * size_of(DType::bf16));
}

/// Enough that the longest task of a typical pack is shorter than a multiprocessor's share of all.
int splits_for(const Context& context, const AttentionShape& shape) {
  const Index group = shape.query_heads / shape.kv_heads;
  const Index key_tiles = ceil_div(shape.key_rows, tile_rows) * shape.kv_heads;
  Index splits = std::min<Index>(group, shape.longest > short_document ? 2 : 1);

  while (splits < group && (group % splits != 0 || key_tiles * splits < 3 * Index{context.multiprocessors}))
    ++splits;
  return static_cast<int>(splits);
}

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
  FlashAttention(const Context& context, const AttentionShape& shape, TensorCores cores, bool cudnn,
                 Index score_bytes)
      : context_(context), shape_(shape), cores_(cores), splits_(splits_for(context, shape)) {
    const bool one_table = shape.query_rows == shape.key_rows && shape.query_slots == shape.key_slots;
    const Index affordable = std::max<Index>(1, score_bytes / (shape.query_heads * pair_bytes));
    round_pairs_ = std::min(affordable, most_pairs(shape, one_table) + 1);
    if (cudnn) cudnn_ = std::make_unique<CudnnForward>();
  }

  std::string name() const override {
    const char* own = cores_ == TensorCores::warpgroup ? "wgmma" : "mma.sync";
    return cudnn_ ? fmt::format("cuda (cuDNN forward, {} backward)", own) : fmt::format("cuda ({})", own);
  }

  Index saved_bytes() const override {
    return round_up(shape_.query_rows * shape_.query_heads * Index{sizeof(float)}, Arena::alignment);
  }

  Index scratch_bytes() const override {
    Arena arena;
    lay_out_backward(arena, shape_, rounds_for(shape_, false));
    return std::max(arena.peak(), cudnn_ ? CudnnForward::scratch_bytes(shape_) : 0);
  }

  void forward(const AttentionArgs& args) override {
    const AttentionShape bounds = bounds_of(args);
    if (bounds.query_rows == 0) return;
    Arena arena(args.workspace.scratch);
    const Call call{context_, shape_, cores_, args, lay_out_queries(arena, bounds, 1), log_sums(args)};
    if (cudnn_ && CudnnForward::takes(args)) {
      cudnn_->run(call);
    } else {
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
    const auto [schedule, buffers] =
        lay_out_backward(arena, bounds, rounds_for(bounds, args.queries.pieces == args.keys.pieces));
    const Call call{context_, shape_, cores_, args, schedule, log_sums(args)};
    build_schedule(context_.stream, schedule, args.queries, args.keys, shape_.causal);
    gather_statistics(call, grads.out, buffers);
    check(cudaMemsetAsync(buffers.tickets, 0, counters(schedule) * sizeof(std::int32_t), context_.stream),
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

  Index counters(const Schedule& schedule) const {
    return schedule.rounds + schedule.key_slots * shape_.kv_heads * worker_warps;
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
          "rows, "
          "but got {} in {}, {} in {} and {}",
          shape_.query_rows, shape_.query_slots, shape_.key_rows, shape_.key_slots, shape_.longest,
          bounds.query_rows, bounds.query_slots, bounds.key_rows, bounds.key_slots, bounds.longest);
    }
    check_matrix("q", args.q, args.queries, shape_.query_heads * shape_.head_size);
    check_matrix("k", args.k, args.keys, shape_.kv_heads * shape_.head_size);
    check_matrix("v", args.v, args.keys, args.k.cols);
    check_matrix("the output", args.out, args.queries, args.q.cols);
    return bounds;
  }

  int rounds_for(const AttentionShape& bounds, bool whole_documents) const {
    return static_cast<int>(most_pairs(bounds, whole_documents) / round_pairs_ + 1);
  }

  Schedule lay_out_queries(Arena& arena, const AttentionShape& bounds, int rounds) const {
    Schedule schedule;
    schedule.query_slots = static_cast<int>(block_slots(bounds.query_rows, bounds.query_slots));
    schedule.rounds = rounds;

    schedule.round_pairs = round_pairs_;
    schedule.queries = arena.take<QueryBlock>(schedule.query_slots);
    schedule.sorted_queries = arena.take<QueryBlock>(schedule.query_slots);
    schedule.round_begin = arena.take<std::int32_t>(rounds + 1);
    return schedule;
  }

  std::pair<Schedule, BackwardBuffers> lay_out_backward(Arena& arena, const AttentionShape& bounds,
                                                        int rounds) const {
    Schedule schedule = lay_out_queries(arena, bounds, rounds);
    schedule.key_slots = static_cast<int>(tile_slots(bounds.key_rows, bounds.key_slots));
    schedule.keys = arena.take<KeyTask>(schedule.key_slots);
    schedule.task_counts = arena.take<std::int32_t>(rounds);
    schedule.key_count = arena.take<std::int32_t>(1);
    schedule.tasks = arena.take<KeyTask>(Index{rounds} * schedule.key_slots);

    BackwardBuffers buffers;
    buffers.statistics = arena.take<TileStatistics>(schedule.query_slots * bounds.query_heads * 2);
    // A round's last query block may start at its last pair.
    const Index pairs = round_pairs_ + ceil_div(std::min(bounds.longest, bounds.key_rows), block_rows);
    buffers.scores = arena.take<std::byte>(pairs * bounds.query_heads * pair_bytes);
    buffers.splits = splits_;
    buffers.tickets = arena.take<std::int32_t>(counters(schedule));
    buffers.turns = buffers.tickets + rounds;
    buffers.partial =
        arena.take<float>(bounds.key_rows * bounds.kv_heads * 2 * padded_head_size(bounds.head_size));
    return {schedule, buffers};
  }

  Context context_;
  AttentionShape shape_;
  TensorCores cores_;
  int splits_;
  Index round_pairs_ = 0;
  std::unique_ptr<CudnnForward> cudnn_;
};

std::string objection(const Context& context, const AttentionShape& shape, TensorCores cores) {
  if (shape.type != DType::bf16) return fmt::format("its attention needs bf16, not {}", name_of(shape.type));
  if (shape.head_size < 8 || shape.head_size > 256 || shape.head_size % 8 != 0) {
    return fmt::format("its attention needs a head size that is a multiple of 8 up to 256, not {}",
                       shape.head_size);
  }
  if (shape.kv_heads < 1 || shape.query_heads < 1 || shape.query_heads % shape.kv_heads != 0) {
    return fmt::format("{} query heads cannot share {} KV heads evenly", shape.query_heads, shape.kv_heads);
  }
  if (context.compute_capability < 90) {
    return fmt::format("its attention needs compute capability 9.0 or later, not {}.{}",
                       context.compute_capability / 10, context.compute_capability % 10);
  }
  if (cores == TensorCores::warpgroup && context.compute_capability != 90) return "only Hopper has wgmma";
  return {};
}

}  // namespace
}  // namespace attention

Offer<Attention> make_attention(const Context& context, const AttentionShape& shape,
                                const AttentionChoices& choices) {
  const bool hopper = context.compute_capability == 90;
  const TensorCores cores = choices.cores.value_or(hopper ? TensorCores::warpgroup : TensorCores::warp);
  if (std::string reason = attention::objection(context, shape, cores); !reason.empty()) {
    return {nullptr, std::move(reason)};
  }
  // Our forward pass beats cuDNN's with wgmma, but not with mma.sync.
  const bool cudnn =
      choices.cudnn_forward.value_or(cores == TensorCores::warp) && attention::CudnnForward::takes(shape);
  const Index score_bytes = choices.score_bytes.value_or(attention::default_score_bytes(shape));
  return {std::make_unique<attention::FlashAttention>(context, shape, cores, cudnn, score_bytes), {}};
}

}  // namespace sheaf::cuda
