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

/// Calls `visit(expert)` for the first expert of each of this lane's values.
template <class V, class Visit>
SHEAF_INLINE void for_own(const Lanes& lanes, int experts, Visit visit) {
  SHEAF_UNROLL(2)
  for (int e = lanes.index() * width_of<V>; e < experts; e += lanes.count() * width_of<V>) visit(e);
}

/// The greatest key below `limit`.
template <class V>
SHEAF_INLINE std::int64_t next_best(const Lanes& lanes, const float* logits, int experts,
                                    std::int64_t limit) {
  std::int64_t best = INT64_MIN;
  for_own<V>(lanes, experts, [&](int first) {
    const auto values = bits_as<Kokkos::Array<float, width_of<V>>>(load<V>(logits + first));
    for (int i = 0; i < width_of<V>; ++i) {
      const std::int64_t key = key_of(values[i], first + i);
      best = key < limit && key > best ? key : best;
    }
  });
  return lanes.max(best);
}

template <class V>
SHEAF_INLINE V load_counts(const std::int32_t* counts) {
  Kokkos::Array<float, width_of<V>> values;
  for (int i = 0; i < width_of<V>; ++i) values[i] = static_cast<float>(counts[i]);
  return bits_as<V>(values);
}

/// The logits stay as they are, so that each choice finds them in the cache.
template <class V>
void forward(V, const Device& device, const RouterArgs& args) {
  const auto scores = args.scores.as<const float>();
  const int experts = static_cast<int>(args.experts);
  const int top_k = static_cast<int>(args.top_k);
  for_items(
      device, "Sheaf::Router::forward", args.table.rows, lanes_for(experts, 16),
      KOKKOS_LAMBDA(const Lanes& lanes, Index row) {
        const float* const logits = scores.row(row);
        const bool writes = lanes.index() == 0;
        if (writes && args.shared_scale != nullptr) args.shared_scale[row] = sigmoid(logits[experts]);
        if (args.table.piece_of_row[row] < 0) return;

        std::int64_t key = next_best<V>(lanes, logits, experts, INT64_MAX);
        const float top = logits[expert_of(key)];
        V powers{};
        for_own<V>(lanes, experts, [&](int e) { powers += exp_of(load<V>(logits + e) - top); });
        const float total = lanes.sum(sum_of(powers));
        if (writes) args.log_normalizer[row] = top + Kokkos::log(total);

        // The lanes take the choices in turn.
        std::int32_t* const chosen = args.choices.expert + row * top_k;
        const auto probability = [&](int expert) { return exp_of(logits[expert] - top) / total; };
        for (int j = 0; j < top_k; ++j) {
          if (j > 0) key = next_best<V>(lanes, logits, experts, key);
          if ((j & (lanes.count() - 1)) == lanes.index()) chosen[j] = expert_of(key);
        }
        float kept = 0;
        for (int j = lanes.index(); j < top_k; j += lanes.count()) kept += probability(chosen[j]);
        kept = args.renormalize ? lanes.sum(kept) : 1.0F;
        for (int j = lanes.index(); j < top_k; j += lanes.count()) {
          args.choices.share[row * top_k + j] = probability(chosen[j]) / kept;
        }
      });
}

template <class T, class V>
void backward(T, V, const Device& device, const RouterArgs& args, const RouterLoss& loss,
              const RouterGrads& grads) {
  const auto scores = args.scores.as<const float>();
  const auto d_scores = grads.scores.as<T>();
  const int experts = static_cast<int>(args.experts);
  const int top_k = static_cast<int>(args.top_k);
  for_items(
      device, "Sheaf::Router::backward", args.table.rows, lanes_for(experts, 16),
      KOKKOS_LAMBDA(const Lanes& lanes, Index row) {
        T* const out = d_scores.row(row);
        const int piece = args.table.piece_of_row[row];
        const int first_zero = piece < 0 ? 0 : experts + (args.shared_scale != nullptr ? 1 : 0);
        for (int e = first_zero + lanes.index(); e < d_scores.cols; e += lanes.count()) store(out + e, 0.0F);
        if (piece < 0) return;

        const float* const logits = scores.row(row);
        const float log_normalizer = args.log_normalizer[row];
        const auto probability = [&](auto logit) { return exp_of(logit - log_normalizer); };
        const std::int32_t* const loads =
            loss.loads + Index{piece / static_cast<int>(loss.group_slots)} * experts;
        V own_choices{};
        V own_expected{};
        for_own<V>(lanes, experts, [&](int e) {
          const V counts = load_counts<V>(loads + e);
          own_choices += counts;
          own_expected += probability(load<V>(logits + e)) * counts;
        });
        const float choices = lanes.sum(sum_of(own_choices));
        const float expected_load = lanes.sum(sum_of(own_expected));
        const float balance = loss.balance * *loss.inverse_tokens;
        const float per_load = choices > 0 ? balance * static_cast<float>(experts) / choices : 0;
        const float z_weight = loss.z * *loss.inverse_tokens;

        const Index first_choice = row * top_k;
        const auto d_share = [&](int j) { return grads.share[grads.slot_of[first_choice + j]]; };
        float mean_d_share = 0;
        for (int j = lanes.index(); j < top_k; j += lanes.count()) {
          mean_d_share += d_share(j) * args.choices.share[first_choice + j];
        }
        mean_d_share = lanes.sum(mean_d_share);

        // Renormalised shares are a softmax over the chosen experts alone; plain ones compete with all.
        const float common =
            2 * z_weight * log_normalizer - per_load * expected_load - (args.renormalize ? 0 : mean_d_share);
        const auto dense = [&](auto value, int e) {
          using Value = decltype(value);
          return probability(load<Value>(logits + e)) * (per_load * load_counts<Value>(loads + e) + common);
        };
        for_own<V>(lanes, experts, [&](int e) { store(out + e, dense(V{}, e)); });
        for (int j = 0; j < top_k; ++j) {
          const int e = args.choices.expert[first_choice + j];
          if ((e / width_of<V> & (lanes.count() - 1)) != lanes.index())
            continue;  // the lane that wrote it above
          store(out + e, dense(0.0F, e) + args.choices.share[first_choice + j] *
                                              (d_share(j) - (args.renormalize ? mean_d_share : 0)));
        }

        if (lanes.index() != 0) return;
        loss.row_losses[row] +=
            (choices > 0 ? per_load * expected_load : balance) + z_weight * log_normalizer * log_normalizer;
        if (args.shared_scale == nullptr) return;
        const float open = args.shared_scale[row];
        store(out + experts, grads.shared_scale[row] * open * (1 - open));
      });
}

}  // namespace

void route(const Device& device, const RouterArgs& args) {
  const bool packets = holds_packets({args.scores.col_range(0, args.experts)});
  packets ? forward(Packet{}, device, args) : forward(0.0F, device, args);
}

void count_loads(const Device& device, const PieceTable& table, const ExpertTally& tally, Index group_slots,
                 std::int32_t* loads, std::int32_t* step_loads, bool accumulate) {
  for_values<float>(
      device, "Sheaf::Router::loads", table.slots / group_slots, tally.experts,
      KOKKOS_LAMBDA(Index group, Index expert) {
        const auto before = [&](Index slot) {
          return tally.before[tally.at(expert, table.first_chunk[slot])];
        };
        loads[group * tally.experts + expert] =
            before((group + 1) * group_slots) - before(group * group_slots);
        if (group == 0) step_loads[expert] = before(table.slots) + (accumulate ? step_loads[expert] : 0);
      });
}

void route_backward(const Device& device, const RouterArgs& args, const RouterLoss& loss,
                    const RouterGrads& grads) {
  const bool packets =
      holds_packets({args.scores.col_range(0, args.experts), grads.scores.col_range(0, args.experts)});
  with_values(grads.scores.type, packets, [&](auto t, auto v) { backward(t, v, device, args, loss, grads); });
}

}  // namespace sheaf
