#include "kernels/attention_backward.hpp"
#include "kernels/attention_forward.hpp"
#include "kernels/unused_rows.hpp"

namespace sheaf {
namespace {

using namespace attention;

/// Enough tasks for the teams even in one document, within a bound on the parts' memory. A GPU's tasks differ
/// much in length, so it wants several for each team.
int parts_for(const TeamPool& pool, const AttentionShape& shape) {
  if (!pool.is_on_gpu()) return static_cast<int>(ceil_div(std::min<Index>(pool.teams(), 32), shape.kv_heads));
  const Index tasks = shape.kv_heads * (shape.key_rows / (2 * chunk_rows) + 1);
  return static_cast<int>(std::min<Index>(ceil_div(8 * pool.teams(), tasks), 8));
}

class TiledAttention final : public Attention {
 public:
  TiledAttention(const Device& device, const TileMath& math, const AttentionShape& shape)
      : shape_(shape), pool_(device, math), parts_(parts_for(pool_, shape)) {
    pool_.reserve<Tiles>(shape, pool_.operand_type());
    if (shape.index.heads > 0) pool_.reserve<PickBlocks::Tiles>(shape);
  }

  std::string name() const override { return pool_.name(); }

  Index saved_bytes() const override {
    Arena saved;
    bind({}, saved);
    return saved.used();
  }

  Index scratch_bytes() const override {
    Arena saved;
    Arena scratch;
    pool_.take_tiles(scratch);
    bind({}, {}, saved, scratch);
    return scratch.used();
  }

  void forward(const AttentionArgs& args) override {
    Arena saved(args.workspace.saved);
    Arena scratch(args.workspace.scratch);
    const TeamPool::Memory tiles = pool_.take_tiles(scratch);
    const Call call = bind(args, saved);
    pool_.run("Sheaf::Attention::pick", shape_.index.heads > 0 ? args.queries.chunk_slots() : 0, tiles,
              PickBlocks{shape_, args.index_queries, args.index_keys, call.query_table, call.key_table,
                         call.picked});
    pool_.run("Sheaf::Attention::forward", query_tasks(args), tiles, Forward{call});
    clear_unused_rows(pool_.device(), args.queries, args.out);
  }

  void backward(const AttentionArgs& args, const AttentionGrads& grads) override {
    Arena saved(args.workspace.saved);
    Arena scratch(args.workspace.scratch);
    const TeamPool::Memory tiles = pool_.take_tiles(scratch);
    const GradCall call = bind(args, grads, saved, scratch);
    const Index key_tasks = args.keys.chunk_slots() * shape_.kv_heads;
    pool_.run("Sheaf::Attention::query_grads", query_tasks(args), tiles, QueryGrads{call});
    pool_.run("Sheaf::Attention::key_grads", key_tasks * parts_, tiles, KeyGrads{call});
    pool_.run("Sheaf::Attention::add_parts", key_tasks, {}, AddParts{call});
    clear_unused_rows(pool_.device(), args.queries, grads.q);
    if (shape_.sinks) clear_unused_rows(pool_.device(), args.queries, grads.sinks);
    clear_unused_rows(pool_.device(), args.keys, grads.k);
    clear_unused_rows(pool_.device(), args.keys, grads.v);
  }

 private:
  Index query_tasks(const AttentionArgs& args) const {
    return args.queries.chunk_slots() * shape_.query_heads;
  }

  Matrix take_per_row(Arena& arena) const {
    return arena.matrix(DType::f32, shape_.query_heads, shape_.query_rows);
  }

  Call bind(const AttentionArgs& args, Arena& saved) const {
    return {shape_,
            args,
            TableView(args.queries),
            TableView(args.keys),
            take_per_row(saved),
            take_per_row(saved),
            shape_.softmax_scale(),
            pool_.operand_type(),
            view_of(args.sinks, shape_.query_heads),
            {shape_.index, view_of(saved.take<std::int32_t>(shape_.query_rows * shape_.index.picks),
                                   shape_.query_rows, shape_.index.picks)}};
  }

  GradCall bind(const AttentionArgs& args, const AttentionGrads& grads, Arena& saved, Arena& scratch) const {
    const auto take_sums = [&] {
      return scratch.matrix(DType::f32, shape_.kv_heads * parts_ * shape_.key_rows, shape_.head_size);
    };
    return {bind(args, saved), grads, parts_, take_per_row(scratch), take_sums(), take_sums()};
  }

  AttentionShape shape_;
  TeamPool pool_;
  int parts_;
};

}  // namespace

std::unique_ptr<Attention> make_tiled_attention(const Device& device, const TileMath& math,
                                                const AttentionShape& shape) {
  return std::make_unique<TiledAttention>(device, math, shape);
}

}  // namespace sheaf
