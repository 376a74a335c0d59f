#include "check/attention.hpp"

#include <algorithm>
#include <cmath>

namespace sheaf::check {

AttentionProblem with_tables(const AttentionShape& shape, const std::vector<Piece>& queries, Index query_rows,
                             const std::vector<Piece>& keys, Index key_rows, std::uint64_t seed) {
  const auto drawn = [&](const std::vector<Piece>& pieces, Index rows, Index heads, std::uint64_t stream) {
    const Index cols = heads * shape.head_size;
    return used_rows_of(normal_values(rows * cols, 4 * seed + stream), pieces, cols);
  };
  const auto integers = [&](Index count, std::uint64_t stream) {
    std::vector<float> values = normal_values(count * shape.index.head_size, 4 * seed + stream, 2);
    for (float& value : values) value = std::round(value);
    return values;
  };
  AttentionShape bounded = shape;
  bounded.query_rows = query_rows;
  bounded.query_slots = std::ssize(queries);
  bounded.key_rows = key_rows;
  bounded.key_slots = std::ssize(keys);
  bounded.longest = std::max(query_rows, key_rows);
  return {.shape = bounded,
          .queries = queries,
          .keys = keys,
          .q = drawn(queries, query_rows, shape.query_heads, 0),
          .k = drawn(keys, key_rows, shape.kv_heads, 1),
          .v = drawn(keys, key_rows, shape.kv_heads, 2),
          .out_grad = drawn(queries, query_rows, shape.query_heads, 3),
          .sinks = normal_values(shape.sinks ? shape.query_heads : 0, seed, 3),
          .index_queries = integers(query_rows * shape.index.heads, 4),
          .index_keys = integers(key_rows, 5)};
}

AttentionProblem whole_documents(const AttentionShape& shape, const std::vector<Index>& lengths, Index gap,
                                 Index rows, std::uint64_t seed) {
  const std::vector<Piece> pieces = pieces_of(lengths, gap);
  AttentionProblem problem = with_tables(shape, pieces, rows, pieces, rows, seed);
  problem.one_table = true;
  return problem;
}

AttentionProblem shard_of(const AttentionShape& shape, const std::vector<Index>& lengths, Index rows) {
  const std::vector<Piece> keys = pieces_of(lengths);
  std::vector<Piece> queries;
  std::int32_t row = 0;
  for (const Piece& document : keys) {
    const std::int32_t size = document.length;
    for (const auto& [begin, end] : {std::pair{size / 6, size / 3}, {2 * size / 3, 5 * size / 6}}) {
      queries.push_back({0, document.document, begin, row, end - begin});
      row += end - begin;
    }
  }
  return with_tables(shape, queries, row + 3, keys, rows);
}

AttentionRun::AttentionRun(const Device& device, Attention& attention, const AttentionProblem& problem)
    : attention_(attention), rig_(device) {
  const AttentionShape& shape = problem.shape;
  Index margin = 0;
  const auto matrix = [&](Index rows, Index heads) {
    margin += 8;
    return rig_.with_margin(shape.type, rows, heads * shape.head_size, margin);
  };
  const auto like_q = [&] { return matrix(shape.query_rows, shape.query_heads); };
  const auto like_k = [&] { return matrix(shape.key_rows, shape.kv_heads); };
  const PieceTable keys = rig_.table(problem.keys, shape.key_rows);
  args = {.queries = problem.one_table ? keys : rig_.table(problem.queries, shape.query_rows),
          .keys = keys,
          .q = like_q(),
          .k = like_k(),
          .v = like_k(),
          .out = like_q(),
          .workspace = rig_.workspace(attention)};
  grads = {.out = like_q(), .q = like_q(), .k = like_k(), .v = like_k()};
  if (shape.sinks) {
    args.sinks = rig_.array(problem.sinks);
    grads.sinks = rig_.matrix(DType::f32, shape.query_rows, shape.query_heads);
  }
  if (const KeyIndex& index = shape.index; index.heads > 0) {
    args.index_queries =
        rig_.matrix(DType::f32, shape.query_rows, index.heads * index.head_size, problem.index_queries);
    args.index_keys = rig_.matrix(DType::f32, shape.key_rows, index.head_size, problem.index_keys);
  }
  load(problem);
}

void AttentionRun::load(const AttentionProblem& problem) const {
  rig_.write(args.queries, problem.queries);
  rig_.write(args.keys, problem.keys);
  rig_.write(args.q, problem.q);
  rig_.write(args.k, problem.k);
  rig_.write(args.v, problem.v);
  rig_.write(grads.out, problem.out_grad);
}

void AttentionRun::clear() const {
  rig_.clear(attention_, args.workspace, {args.out, grads.q, grads.k, grads.v});
}

void AttentionRun::enqueue(std::uint8_t litter) const {
  attention_.forward(args);
  rig_.device().fill(args.workspace.scratch, litter, attention_.scratch_bytes());
  attention_.backward(args, grads);
}

AttentionResults AttentionRun::results() const {
  return {rig_.read(args.out), rig_.read(grads.q), rig_.read(grads.k), rig_.read(grads.v),
          rig_.read(grads.sinks)};
}

std::vector<Tensor> AttentionRun::tensors() const {
  const auto [out, q, k, v, sinks] = results();
  return {{"out", out}, {"d_q", q}, {"d_k", k}, {"d_v", v}, {"d_sinks", sinks}};
}

}  // namespace sheaf::check
