#include "model/indexer.hpp"

#include "kernels/block_keys.hpp"

namespace sheaf {

Indexer::Indexer(const KeyIndex& index, const ModelContext& context, const std::string& prefix)
    : index_(index),
      context_(context),
      weight_(context.parameters.matrix(Group::stage)),
      queries_(context, prefix + "q_layernorm", index.head_size),
      keys_(context, prefix + "k_layernorm", index.head_size) {
  const Index outputs = (index.heads + 1) * index.head_size;
  weight_.add_rows(prefix + "index_qk_proj.weight", {outputs, context.spec.hidden}, {0, outputs});
  for (Parameter* parameter : {&weight_, &queries_.weight(), &keys_.weight()}) parameter->is_state = true;
}

Indexer::Buffers Indexer::lay_out(const Microbatch& mb, Arena& scratch) const {
  const Index size = index_.head_size;
  const Index blocks = ceil_div(mb.rows.whole.rows, index_.block);
  const auto take = [&](Index rows, Index cols) { return scratch.matrix(DType::f32, rows, cols); };
  Buffers b{take(mb.table().rows, weight_.rows), take(mb.table().rows, index_.heads * size),
            take(blocks, size), take(blocks, mb.angles.cols), take(blocks, size)};
  if (mb.rows.ranks == 1) return b;
  b.gather.emplace(context_.mesh, mb.rows, DType::f32, size, scratch);
  b.whole = take(mb.rows.whole.rows, 2 * size);
  return b;
}

void Indexer::forward(const Microbatch& mb, const Buffers& b, const Matrix& x) const {
  const Index size = index_.head_size;
  {
    const PartScope part(Part::attention, {x, weight_.value(), b.projected});
    context_.backend.multiply(linear(x, weight_.value(), b.projected));
  }
  const auto queries = [&] {
    queries_.forward({b.projected.col_range(0, b.queries.cols), mb.angles}, b.queries);
  };
  const Matrix own = b.projected.col_range(b.queries.cols, size);
  b.gather ? b.gather->gather(own, mb.angles, b.whole, queries) : queries();
  {
    const PartScope part(Part::attention, {own, b.pooled});
    pool_blocks(context_.device(), mb.rows.whole, index_, b.gather ? b.whole.col_range(0, size) : own,
                b.gather ? b.whole.col_range(size, mb.angles.cols) : mb.angles, b.pooled, b.pooled_angles);
  }
  keys_.forward({b.pooled, b.pooled_angles}, b.keys);
}

}  // namespace sheaf
