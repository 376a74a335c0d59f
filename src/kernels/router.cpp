#include "kernels/router.hpp"

#include "kernels/launch.hpp"
#include "kernels/math.hpp"

namespace sheaf {
namespace {

/// Orders experts by logit, and then by falling index. The keys of a row all differ, NaNs included, so a
/// diverged router still chooses valid experts.
SHEAF_INLINE std::int64_t key_of(float logit, int expert) {
  const auto bits = bits_as<std::int32_t>(logit + 0.0F);  // the sum makes −0 equal to 0
  return std::int64_t{bits ^ (bits >> 31 & 0x7fffffff)} << 32 | (0x7ffffffe - expert);
}

SHEAF_INLINE int expert_of(std::int64_t key) { return 0x7ffffffe - static_cast<int>(key & 0x7fffffff); }

/// The greatest key of a row below `limit`.
template <class V>
SHEAF_INLINE std::int64_t next_best(const VectorLoops& loops, const View2<const float>& logits, Index row,
                                    int experts, std::int64_t limit) {
  return loops.reduce<Kokkos::Max<std::int64_t>>([&](int part) {
    std::int64_t best = INT64_MIN;
    SHEAF_UNROLL(2)
    for (int first = part * width_of<V>; first < experts; first += loops.parts() * width_of<V>) {
      const auto values = bits_as<Kokkos::Array<float, width_of<V>>>(load<V>(logits, row, first));
      for (int i = 0; i < width_of<V>; ++i) {
        const std::int64_t key = key_of(values[i], first + i);
        best = key < limit && key > best ? key : best;
      }
    }
    return best;
  });
}

template <class V>
SHEAF_INLINE V load_counts(const View2<const std::int32_t>& counts, Index row, int col) {
  Kokkos::Array<float, width_of<V>> values;
  for (int i = 0; i < width_of<V>; ++i) values[i] = static_cast<float>(counts(row, Index{col} + i));
  return bits_as<V>(values);
}

/// The logits stay as they are, so that each choice finds them in the cache.
template <class V>
void forward(V, const Device& device, const RouterArgs& args) {
  const Index rows = args.table.rows;
  const int experts = static_cast<int>(args.experts);
  const int top_k = static_cast<int>(args.top_k);
  const bool renormalize = args.renormalize;
  const auto piece_of_row = TableView(args.table).piece_of_row;
  const auto logits = view_of<const float>(args.scores);
  const auto chosen = view_of(args.choices.expert, rows, top_k);
  const auto weights = view_of(args.choices.prob, rows, top_k);
  const auto log_normalizer = view_of(args.log_normalizer, rows);
  const auto shared_scale = view_of(args.shared_scale, rows);
  for_items(
      device, "Sheaf::Router::forward", rows, lanes_for(experts, 16),
      KOKKOS_LAMBDA(const VectorLoops& loops, Index row) {
        if (shared_scale.data()) loops.once([&] { shared_scale(row) = sigmoid(logits(row, experts)); });
        if (piece_of_row(row) < 0) return;

        std::int64_t key = next_best<V>(loops, logits, row, experts, INT64_MAX);
        const float top = logits(row, expert_of(key));
        const float total =
            loops.sum<V>(experts, [&](int e) { return exp_of(load<V>(logits, row, e) - top); });
        loops.once([&] { log_normalizer(row) = top + Kokkos::log(total); });

        for (int j = 0; j < top_k; ++j) {
          if (j > 0) key = next_best<V>(loops, logits, row, experts, key);
          loops.once([&] { chosen(row, j) = expert_of(key); });
        }
        const auto probability = [&](int j) { return exp_of(logits(row, chosen(row, j)) - top) / total; };
        const float kept = renormalize ? loops.sum(top_k, probability) : 1.0F;
        loops.each(top_k, [&](int j) { weights(row, j) = probability(j) / kept; });
      });
}

template <class T, class V>
void backward(T, V, const Device& device, const RouterArgs& args, const RouterLoss& loss,
              const RouterGrads& grads) {
  const Index rows = args.table.rows;
  const int experts = static_cast<int>(args.experts);
  const int top_k = static_cast<int>(args.top_k);
  const int group_slots = static_cast<int>(loss.group_slots);
  const bool renormalize = args.renormalize;
  const float balance_coefficient = loss.balance;
  const float z_coefficient = loss.z;
  const auto piece_of_row = TableView(args.table).piece_of_row;
  const auto logits = view_of<const float>(args.scores);
  const auto chosen = view_of<const std::int32_t>(args.choices.expert, rows, top_k);
  const auto weights = view_of<const float>(args.choices.prob, rows, top_k);
  const auto log_normalizers = view_of<const float>(args.log_normalizer, rows);
  const auto shared_scale = view_of<const float>(args.shared_scale, rows);
  const auto loads = view_of(loss.loads, args.table.slots / group_slots, experts);
  const auto inverse_tokens = view_of(loss.inverse_tokens);
  const auto slot_of = DispatchView(grads.dispatch, rows).slot_of;
  const auto d_weights = view_of(grads.prob, slot_of.data() ? grads.dispatch.slots : rows * top_k);
  const auto d_shared_scale = view_of(grads.shared_scale, rows);
  const auto row_losses = view_of(loss.row_losses, rows);
  const auto out = view_of<T>(grads.scores);
  for_items(
      device, "Sheaf::Router::backward", rows, lanes_for(experts, 16),
      KOKKOS_LAMBDA(const VectorLoops& loops, Index row) {
        const int piece = piece_of_row(row);
        const int first_zero = piece < 0 ? 0 : experts + (shared_scale.data() ? 1 : 0);
        loops.each(cols_of(out) - first_zero, [&](int e) { store(out, row, first_zero + e, 0.0F); });
        if (piece < 0) return;

        const Index group = piece / group_slots;
        const float log_normalizer = log_normalizers(row);
        const auto probability = [&](auto logit) { return exp_of(logit - log_normalizer); };
        const float choices = loops.sum<V>(experts, [&](int e) { return load_counts<V>(loads, group, e); });
        const float expected_load = loops.sum<V>(experts, [&](int e) {
          return probability(load<V>(logits, row, e)) * load_counts<V>(loads, group, e);
        });
        const float balance = balance_coefficient * inverse_tokens();
        const float per_load = choices > 0 ? balance * static_cast<float>(experts) / choices : 0;
        const float z_weight = z_coefficient * inverse_tokens();

        const auto d_weight = [&](int j) {
          return d_weights(slot_of.data() ? Index{slot_of(row, j)} : row * top_k + j);
        };
        const float mean_d_weight = loops.sum(top_k, [&](int j) { return d_weight(j) * weights(row, j); });

        // Renormalised weights are a softmax over the chosen experts alone; plain ones compete with all.
        const float common =
            2 * z_weight * log_normalizer - per_load * expected_load - (renormalize ? 0 : mean_d_weight);
        const auto dense = [&](auto value, int e) {
          using Value = decltype(value);
          return probability(load<Value>(logits, row, e)) *
                 (per_load * load_counts<Value>(loads, group, e) + common);
        };
        loops.each<V>(experts, [&](int e) { store(out, row, e, dense(V{}, e)); });
        loops.each(top_k, [&](int j) {
          const int e = chosen(row, j);
          store(out, row, e,
                dense(0.0F, e) + weights(row, j) * (d_weight(j) - (renormalize ? mean_d_weight : 0)));
        });

        loops.once([&] {
          row_losses(row) +=
              (choices > 0 ? per_load * expected_load : balance) + z_weight * log_normalizer * log_normalizer;
          if (!shared_scale.data()) return;
          const float open = shared_scale(row);
          store(out, row, experts, d_shared_scale(row) * open * (1 - open));
        });
      });
}

}  // namespace

void route(const Device& device, const RouterArgs& args) {
  const bool packets = holds_packets({args.scores.col_range(0, args.experts)});
  packets ? forward(Packet{}, device, args) : forward(0.0F, device, args);
}

void count_loads(const Device& device, const PieceTable& table, const ExpertTally& tally, Index group_slots,
                 std::int32_t* loads, std::int32_t* step_loads, bool accumulate) {
  const auto first_chunk = TableView(table).first_chunk;
  const auto counts = view_of<const std::int32_t>(tally.before, tally.chunks, tally.experts);
  const auto of_groups = view_of(loads, table.slots / group_slots, tally.experts);
  const auto of_step = view_of(step_loads, tally.experts);
  const Index slots = table.slots;
  for_values<float>(
      device, "Sheaf::Router::loads", slots / group_slots, tally.experts,
      KOKKOS_LAMBDA(Index group, Index expert) {
        const auto before = [&](Index slot) { return counts(first_chunk(slot), expert); };
        of_groups(group, expert) = before((group + 1) * group_slots) - before(group * group_slots);
        if (group == 0) of_step(expert) = before(slots) + (accumulate ? of_step(expert) : 0);
      });
}

void route_backward(const Device& device, const RouterArgs& args, const RouterLoss& loss,
                    const RouterGrads& grads) {
  const bool packets =
      holds_packets({args.scores.col_range(0, args.experts), grads.scores.col_range(0, args.experts)});
  with_values(grads.scores.type, packets, [&](auto t, auto v) { backward(t, v, device, args, loss, grads); });
}

}  // namespace sheaf
