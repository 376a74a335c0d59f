#include "kernels/router.hpp"

#include <cfloat>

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

/// The greatest key below `limit`. `scores(i)` is a V with the scores from candidate `i` on.
template <class V, class Scores>
SHEAF_INLINE std::int64_t next_best(const VectorLoops& loops, int candidates, const Scores& scores,
                                    std::int64_t limit) {
  return loops.reduce<Kokkos::Max<std::int64_t>>([&](int part) {
    std::int64_t best = INT64_MIN;
    SHEAF_UNROLL(2)
    for (int first = part * width_of<V>; first < candidates; first += loops.parts() * width_of<V>) {
      const auto values = bits_as<Kokkos::Array<float, width_of<V>>>(scores(first));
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

        const auto scores = [&](int e) { return load<V>(logits, row, e); };
        std::int64_t key = next_best<V>(loops, experts, scores, INT64_MAX);
        const float top = logits(row, expert_of(key));
        const float total =
            loops.sum<V>(experts, [&](int e) { return exp_of(load<V>(logits, row, e) - top); });
        loops.once([&] { log_normalizer(row) = top + Kokkos::log(total); });

        for (int j = 0; j < top_k; ++j) {
          if (j > 0) key = next_best<V>(loops, experts, scores, key);
          loops.once([&] { chosen(row, j) = expert_of(key); });
        }
        const auto probability = [&](int j) { return exp_of(logits(row, chosen(row, j)) - top) / total; };
        const float kept = renormalize ? loops.sum(top_k, probability) : 1.0F;
        loops.each(top_k, [&](int j) { weights(row, j) = probability(j) / kept; });
      });
}

void forward_sigmoid(const Device& device, const RouterArgs& args) {
  const Index rows = args.table.rows;
  const int experts = static_cast<int>(args.experts);
  const int top_k = static_cast<int>(args.top_k);
  const int groups = static_cast<int>(args.sigmoid->groups);
  const int kept_groups = static_cast<int>(args.sigmoid->kept_groups);
  const int group_size = experts / groups;
  const float scale = args.sigmoid->scale;
  const bool renormalize = args.renormalize;
  const auto piece_of_row = TableView(args.table).piece_of_row;
  const auto logits = view_of<const float>(args.scores);
  const auto bias = view_of(args.bias, experts);
  const auto chosen = view_of(args.choices.expert, rows, top_k);
  const auto weights = view_of(args.choices.prob, rows, top_k);
  const auto log_normalizer = view_of(args.log_normalizer, rows);
  const auto shared_scale = view_of(args.shared_scale, rows);
  for_items(
      device, "Sheaf::Router::sigmoid", rows, lanes_for(experts, 8),
      KOKKOS_LAMBDA(const VectorLoops& loops, Index row) {
        if (shared_scale.data()) loops.once([&] { shared_scale(row) = sigmoid(logits(row, experts)); });
        if (piece_of_row(row) < 0) return;

        constexpr float tiny = 1e-20F;  // for sums of sigmoids that all underflow
        const auto score = [&](int e) { return sigmoid(logits(row, e)); };
        const float total = loops.sum(experts, score);
        loops.once([&] { log_normalizer(row) = Kokkos::log(total + tiny); });

        const auto best_two = [&](int group) {
          float best = -FLT_MAX;
          float second = -FLT_MAX;
          for (int e = group * group_size; e < (group + 1) * group_size; ++e) {
            const float biased = score(e) + bias(e);
            second = Kokkos::max(second, Kokkos::min(best, biased));
            best = Kokkos::max(best, biased);
          }
          return best + second;
        };
        std::uint64_t kept = 0;  // a bit for each group
        std::int64_t key = INT64_MAX;
        for (int j = 0; j < kept_groups; ++j) {
          if (kept_groups < groups) key = next_best<float>(loops, groups, best_two, key);
          kept |= std::uint64_t{1} << (kept_groups < groups ? expert_of(key) : j);
        }

        const auto standing = [&](int e) {
          return (kept >> (e / group_size) & 1) != 0 ? score(e) + bias(e) : -FLT_MAX;
        };
        key = INT64_MAX;
        float sum = tiny;
        for (int j = 0; j < top_k; ++j) {
          key = next_best<float>(loops, experts, standing, key);
          sum += score(expert_of(key));
          loops.once([&] { chosen(row, j) = expert_of(key); });
        }
        const float factor = renormalize ? scale / sum : scale;
        loops.each(top_k, [&](int j) { weights(row, j) = score(chosen(row, j)) * factor; });
      });
}

/// Shares of a sum of sigmoids are a softmax of their logarithms, whose slope is 1 - sigmoid.
template <class T, class V>
void backward(T, V, const Device& device, const RouterArgs& args, const RouterLoss& loss,
              const RouterGrads& grads) {
  const Index rows = args.table.rows;
  const int experts = static_cast<int>(args.experts);
  const int top_k = static_cast<int>(args.top_k);
  const int group_slots = static_cast<int>(loss.group_slots);
  const bool renormalize = args.renormalize;
  const bool is_sigmoid = args.sigmoid.has_value();
  const float scale = is_sigmoid ? args.sigmoid->scale : 1.0F;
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
        const float inverse_total = exp_of(-log_normalizer);
        const auto probability = [&](auto logit) {
          return is_sigmoid ? sigmoid(logit) * inverse_total : exp_of(logit - log_normalizer);
        };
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
        const float mean_d_weight =
            loops.sum(top_k, [&](int j) { return d_weight(j) * weights(row, j); }) / scale;

        // Renormalised weights are a softmax over the chosen experts alone; plain ones compete with all,
        // unless they are sigmoids.
        const float common = 2 * z_weight * log_normalizer - per_load * expected_load -
                             (renormalize || is_sigmoid ? 0 : mean_d_weight);
        const auto dense = [&](auto value, int e) {
          using Value = decltype(value);
          return probability(load<Value>(logits, row, e)) *
                 (per_load * load_counts<Value>(loads, group, e) + common);
        };
        const auto write = [&](int e, auto grad) {
          store(out, row, e, is_sigmoid ? grad * sigmoid(0.0F - load<decltype(grad)>(logits, row, e)) : grad);
        };
        loops.each<V>(experts, [&](int e) { write(e, dense(V{}, e)); });
        loops.each(top_k, [&](int j) {
          const int e = chosen(row, j);
          write(e, dense(0.0F, e) + weights(row, j) * (d_weight(j) - (renormalize ? mean_d_weight : 0)));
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
  if (args.sigmoid) return forward_sigmoid(device, args);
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

void move_bias(const Device& device, const std::int32_t* applied, const std::int32_t* loads, Index experts,
               float rate, float* bias) {
  const auto is_applied = view_of(applied);
  const auto counts = view_of(loads, experts);
  const auto values = view_of(bias, experts);
  for_each(
      device, "Sheaf::Router::move_bias", experts, KOKKOS_LAMBDA(Index expert) {
        Index lack = 0;  // times the experts, so that it is whole and exact
        for (Index other = 0; other < experts; ++other) lack += counts(other) - counts(expert);
        if (is_applied() != 0 && lack != 0) values(expert) += lack > 0 ? rate : -rate;
      });
}

void route_backward(const Device& device, const RouterArgs& args, const RouterLoss& loss,
                    const RouterGrads& grads) {
  const bool packets =
      holds_packets({args.scores.col_range(0, args.experts), grads.scores.col_range(0, args.experts)});
  with_values(grads.scores.type, packets, [&](auto t, auto v) { backward(t, v, device, args, loss, grads); });
}

}  // namespace sheaf
