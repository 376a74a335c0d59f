#include "kernels/router.hpp"

#include "kernels/launch.hpp"
#include "kernels/math.hpp"

namespace sheaf {
namespace {

/// Orders experts by probability, and then by falling index. The keys of a row all differ, NaNs included,
/// so a diverged router still chooses valid experts.
SHEAF_INLINE std::int64_t key_of(float probability, int expert) {
  return std::int64_t{bits_as<std::int32_t>(probability) & 0x7fffffff} << 32 | (0x7ffffffe - expert);
}

SHEAF_INLINE int expert_of(std::int64_t key) { return 0x7ffffffe - static_cast<int>(key & 0x7fffffff); }

SHEAF_INLINE float probability_of(std::int64_t key) {
  return bits_as<float>(static_cast<std::int32_t>(key >> 32));
}

/// In place. Returns the logarithm of the normaliser.
SHEAF_INLINE float softmax(const Lanes& lanes, float* scores, int count) {
  float top = scores[lanes.index()];
  SHEAF_UNROLL(4)
  for (int e = lanes.index(); e < count; e += lanes.count()) top = scores[e] > top ? scores[e] : top;
  top = lanes.max(top);
  float total = 0;
  for (int e = lanes.index(); e < count; e += lanes.count()) total += scores[e] = exp_of(scores[e] - top);
  total = lanes.sum(total);
  const float inverse = 1.0F / total;
  for (int e = lanes.index(); e < count; e += lanes.count()) scores[e] *= inverse;
  return top + Kokkos::log(total);
}

template <class T>
void backward(T, const Device& device, const RouterArgs& args, const RouterLoss& loss,
              const RouterGrads& grads) {
  const auto scores = args.scores.as<const float>();
  const auto d_scores = grads.scores.as<T>();
  const int experts = static_cast<int>(args.experts);
  const int top_k = static_cast<int>(args.top_k);
  for_items(
      device, "Sheaf::Router::backward", args.table.rows, lanes_for(experts, 4),
      KOKKOS_LAMBDA(const Lanes& lanes, Index row) {
        T* const out = d_scores.row(row);
        const int piece = args.table.piece_of_row[row];
        const int first_zero = piece < 0 ? 0 : experts + (args.shared_scale != nullptr ? 1 : 0);
        for (int e = first_zero + lanes.index(); e < d_scores.cols; e += lanes.count()) store(out + e, 0.0F);
        if (piece < 0) return;

        const float* const p = scores.row(row);
        const std::int32_t* const loads =
            loss.loads + Index{piece / static_cast<int>(loss.group_slots)} * experts;
        const auto load_of = [&](int e) { return static_cast<float>(loads[e]); };
        float choices = 0;
        float expected_load = 0;
        SHEAF_UNROLL(4)
        for (int e = lanes.index(); e < experts; e += lanes.count()) {
          choices += load_of(e);
          expected_load += p[e] * load_of(e);
        }
        expected_load = lanes.sum(expected_load);
        choices = lanes.sum(choices);
        const float balance = loss.balance * *loss.inverse_tokens;
        const float per_load = choices > 0 ? balance * static_cast<float>(experts) / choices : 0;
        const float z_weight = loss.z * *loss.inverse_tokens;
        const float log_normalizer = args.log_normalizer[row];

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
        const auto dense = [&](int e) { return p[e] * (per_load * load_of(e) + common); };
        SHEAF_UNROLL(4)
        for (int e = lanes.index(); e < experts; e += lanes.count()) store(out + e, dense(e));
        for (int j = 0; j < top_k; ++j) {
          const int e = args.choices.expert[first_choice + j];
          if ((e & (lanes.count() - 1)) != lanes.index()) continue;  // the lane that wrote it above
          store(out + e, dense(e) + args.choices.share[first_choice + j] *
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
  const auto scores = args.scores.as<float>();
  const int experts = static_cast<int>(args.experts);
  const int top_k = static_cast<int>(args.top_k);
  for_items(
      device, "Sheaf::Router::forward", args.table.rows, lanes_for(experts, 8),
      KOKKOS_LAMBDA(const Lanes& lanes, Index row) {
        float* const p = scores.row(row);
        const bool writes = lanes.index() == 0;
        if (writes && args.shared_scale != nullptr) args.shared_scale[row] = sigmoid(p[experts]);
        if (args.table.piece_of_row[row] < 0) return;
        const float log_normalizer = softmax(lanes, p, experts);
        float* const shares = args.choices.share + row * top_k;
        std::int64_t previous = INT64_MAX;
        float total = 0;
        for (int j = 0; j < top_k; ++j) {
          std::int64_t best = -1;
          SHEAF_UNROLL(8)
          for (int e = lanes.index(); e < experts; e += lanes.count()) {
            const std::int64_t key = key_of(p[e], e);
            best = key < previous && key > best ? key : best;
          }
          previous = lanes.max(best);
          total += probability_of(previous);
          if (!writes) continue;
          args.choices.expert[row * top_k + j] = expert_of(previous);
          shares[j] = probability_of(previous);
        }
        if (!writes) return;
        args.log_normalizer[row] = log_normalizer;
        for (int j = 0; args.renormalize && j < top_k; ++j) shares[j] /= total;
      });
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
  with_scalar(grads.scores.type, [&](auto t) { backward(t, device, args, loss, grads); });
}

}  // namespace sheaf
