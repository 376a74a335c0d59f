#pragma once

#include "kernels/delta_chunk.hpp"

namespace sheaf::delta {

/// Each chunk's terms of the parameters' gradients.
struct Partials {
  Matrix a_log;    ///< [chunks, value_heads]
  Matrix dt_bias;  ///< likewise
  Matrix norm;     ///< [chunks × key_heads, value_size]
};

struct GradCall : Call {
  DeltaGrads grads;
  Partials partials;
};

/// It turns `convolved` into its gradient. R is β (V − γ K S).
class BackwardPass : Stages {
 public:
  using Arguments = GradCall;
  static constexpr bool is_reversed = true;

  SHEAF_INLINE BackwardPass(const GradCall& call, const Tiles& tiles, const Place& place)
      : Stages(call, tiles, place), grads_(call.grads), partials_(call.partials) {}

  /// Leaves Pᵀ dO below dO.
  SHEAF_INLINE void begin(const TileTeam& team) const {
    prepare_keys(team);
    team.clear(upper(t_.reads));
    for (Index member = 0; member < group_of(shape_); ++member) {
      const Tile flow = t_.flows(member);
      prepare_head(team, member);
      output_backward(team, member);
      team.multiply(lower(flow), transposed(narrow(upper(t_.mixes(member)))), upper(flow));
    }
    team.sweep(upper(t_.reads), true, [&](Offset r, int c, float below) { return below + t_.reads(r, c); });
    team.copy(row_block(partials_.norm, place_.slot * shape_.key_heads + place_.key_head, 1),
              row_block(t_.reads, 0, 1));
  }

  /// dR = (1 + A)⁻ᵀ (Pᵀ dO + e K dS′) below dO, and dS.
  SHEAF_INLINE void carry(const TileTeam& team, Index member) const {
    const Tile d_u = lower(t_.flows(member));
    if (!is_last()) {
      const Tile u = saved_rows(call_.saved.updates, member);
      const Tile through_end = t_.through_ends(member);
      const Row e = to_end(member);
      set_aside(team, member, t_.d_states.matrix(member));
      team.multiply(upper(t_.reads), lower(t_.qk), t_.d_states.matrix(member));
      const auto term = [&](Offset r, Offset c, auto put) {
        const float later = e(r) * t_.reads(r, c);
        put(d_u(r, c), d_u(r, c) + later);
        return later * u(r, c);
      };
      team.sum_rows(n_, shape_.value_size, term, [&](Offset r, float sum) { through_end(0, r) = sum; });
    }
    team.solve(transposed(narrow(lower(t_.mixes(member)))), d_u);
    if (!is_first())
      team.multiply(t_.states(member), transposed(stacked(t_.qk)), reads_gradient(team, member), !is_last());
  }

  SHEAF_INLINE void finish(const TileTeam& team) const {
    const Tile d_qk = stacked(t_.active);
    team.clear(d_qk);
    for (Index member = 0; member < group_of(shape_); ++member) {
      if (!is_last())
        team.multiply_add(lower(d_qk), lasting_updates(team, member), transposed(t_.d_states.matrix(member)));
      mix_backward(team, member);
      values_backward(team, member);
      if (!is_first()) {
        team.multiply_add(d_qk, reads_gradient(team, member), transposed(saved_state(member)));
        measure_reads(team, member);
      }
      gates_backward(team, member);
    }
    team.multiply_add(d_qk, narrow(stacked(t_.d_dots)), lower(t_.qk));
    team.multiply_add(lower(d_qk), transposed(narrow(stacked(t_.d_dots))), stacked(t_.qk));
    norms_backward(team, d_qk);
  }

 private:
  /// The gated norm: dz and dO. Adds each element's term of the weight's gradient to `reads`.
  SHEAF_INLINE void output_backward(const TileTeam& team, Index member) const {
    const Index size = shape_.value_size;
    const Tile o = saved_rows(call_.saved.outputs, member);
    const Tile flow = t_.flows(member);
    const RowView<const float> weight = call_.norm;
    const OutputGate output_gate(shape_);
    measure_outputs(team, o);
    with_view(head_columns(grads_.out, 0, member, size), [&](const auto d_outs) {
      const auto gates = view_like(d_outs, head_columns(call_.projected, shape_.z_column(), member, size));
      const auto d_gates = view_like(d_outs, head_columns(grads_.projected, shape_.z_column(), member, size));
      const auto term = [&](Offset r, Offset c, auto put) {
        const float z = widened(gates(r, c));
        const float open = sigmoid(z);
        const float normed = o(r, c) * t_.inverse_rms(r);
        const float d_out = widened(d_outs(r, c));
        const float d_weighted = d_out * output_gate.factor(z) * open;
        const float d_normed = d_weighted * weight(c);
        const float d_z =
            d_out * normed * weight(c) * open * (output_gate.slope + output_gate.factor(z) * (1.0F - open));
        put(t_.reads(r, c), t_.reads(r, c) + d_weighted * normed);
        put(d_gates(r, c), d_z);
        put(flow(r, c), d_normed);
        return d_normed * normed;
      };
      team.sum_rows(n_, size, term, [&](Offset r, float along) {
        t_.per_row(r) = along * t_.inverse_rms(r) / static_cast<float>(size);
      });
    });
    team.update(n_, size, [&](Offset r, Offset c, auto put) {
      put(flow(r, c), t_.inverse_rms(r) * (flow(r, c) - o(r, c) * t_.per_row(r)));
    });
  }

  /// Returns the gradient of [Q S; K S], which is [γ dO; −γ β dR].
  SHEAF_INLINE Matrix reads_gradient(const TileTeam& team, Index member) const {
    const Tile flow = t_.flows(member);
    const Row strength = gate(Gate::beta, member);
    const Row from_start = gate(Gate::gamma, member);
    with_view(t_.scaled, [&](const auto out) {
      team.update(n_, shape_.value_size, [&](Offset r, Offset c, auto put) {
        const float of_key = -from_start(r) * strength(r) * flow(n_ + r, c);
        put(out(r, c), from_start(r) * flow(r, c));
        put(out(n_ + r, c), of_key);
      });
    });
    return stacked(t_.scaled);
  }

  /// From [dP; −dA] = [dO; dR] Uᵀ to the dot products and β. Leaves D ⊙ dD at the top of `d_mix`.
  SHEAF_INLINE void mix_backward(const TileTeam& team, Index member) const {
    const Tile decay = t_.decays(member);
    const Row strength = gate(Gate::beta, member);
    team.multiply(narrow(stacked(t_.d_mix)), stacked(t_.flows(member)),
                  transposed(saved_rows(call_.saved.updates, member)));
    const auto term = [&](Offset i, Offset j, auto put) {
      const float d_qk = t_.d_mix(i, j) * decay(i, j);
      const float d_kk = -t_.d_mix(n_ + i, j) * decay(i, j);
      const float through_a = d_kk * t_.dots(n_ + i, j);
      const float effect = d_qk * t_.dots(i, j) + strength(i) * through_a;
      const float of_query = t_.d_dots(i, j);
      const float of_key = t_.d_dots(n_ + i, j);
      const float key_term = strength(i) * d_kk;
      put(t_.d_dots(i, j), (member > 0 ? of_query : 0.0F) + (before(j, i + 1) ? d_qk : 0.0F));
      put(t_.d_dots(n_ + i, j), (member > 0 ? of_key : 0.0F) + (before(j, i) ? key_term : 0.0F));
      put(t_.d_mix(i, j), before(j, i) ? effect : 0.0F);
      return before(j, i) ? through_a : 0.0F;
    };
    team.sum_rows(n_, chunk_rows, term, [&](Offset i, float sum) { t_.d_beta(i) = sum; });
  }

  /// From R to V and β.
  SHEAF_INLINE void values_backward(const TileTeam& team, Index member) const {
    const Tile d_r = lower(t_.flows(member));
    const Row strength = gate(Gate::beta, member);
    const Tile v = values(member);
    const auto term = [&](Offset r, Offset c, auto put) {
      const float x = v(r, c);
      const float open = sigmoid(x);
      const float d_update = d_r(r, c);
      put(v(r, c), strength(r) * d_update * silu_slope(x, open));
      return d_update * x * open;
    };
    team.sum_rows(n_, shape_.value_size, term, [&](Offset r, float sum) { t_.d_beta(r) += sum; });
  }

  /// From O, R and S′ to β, and to γ ⊙ dγ in `per_row`.
  SHEAF_INLINE void measure_reads(const TileTeam& team, Index member) const {
    const Tile flow = t_.flows(member);
    team.multiply(stacked(t_.reads), stacked(t_.qk), saved_state(member));
    team.sum_rows(
        2 * n_, shape_.value_size, [&](Offset r, Offset c, auto) { return flow(r, c) * t_.reads(r, c); },
        [&](Offset r, float sum) { t_.per_row(r) = sum; });
    team.each(n_, [&](Offset r) {
      const float decayed = gate(Gate::gamma, member)(r) * t_.per_row(n_ + r);
      t_.d_beta(r) -= decayed;
      t_.per_row(r) = gate(Gate::gamma, member)(r) * t_.per_row(r) - gate(Gate::beta, member)(r) * decayed;
    });
    if (is_last()) return;
    with_view(saved_state(member), [&](const auto state) {
      const auto d_next = view_like(state, t_.d_states.matrix(member));
      team.sum_rows(
          shape_.key_size, shape_.value_size,
          [&](Offset r, Offset c, auto) { return widened(state(r, c)) * widened(d_next(r, c)); },
          [&](Offset r, float sum) { t_.through_state(r) = sum; });
    });
    team.sum_rows(
        1, shape_.key_size, [&](Offset, Offset c, auto) { return t_.through_state(c); },
        [&](Offset, float sum) { t_.per_row(n_ - 1) += gate(Gate::gamma, member)(n_ - 1) * sum; });
  }

  /// Row t's decay is a factor of D[i][j] for j < t ≤ i, and of γ[i] for t ≤ i. Summing just those terms
  /// leaves nothing to cancel, so the gradient stays accurate however strong the decay is.
  SHEAF_INLINE void gates_backward(const TileTeam& team, Index member) const {
    const Tile through_end = t_.through_ends(member);
    const bool continues = !is_last();
    const Offset with_gamma = is_first() ? 0 : n_;
    team.sweep(upper(t_.d_mix), true, [&](Offset i, int j, float below) { return below + t_.d_mix(i, j); });
    const auto term = [&](Offset t, Offset j, auto) {
      const float of_end = through_end(0, j);
      const float of_decay = t_.d_mix(t, j) + (continues ? of_end : 0.0F);
      const float of_gamma = t_.per_row(j);
      return before(j, t) ? of_decay : before(j, with_gamma) ? of_gamma : 0.0F;
    };
    team.sum_rows(n_, chunk_rows, term, [&](Offset t, float sum) { t_.d_log_keep(t) = sum; });

    const float rate = decay_rate(member);
    team.update(1, n_, [&](Offset, Offset r, auto put) {
      const float of_b = t_.d_beta(r) * gate(Gate::beta, member)(r) * sigmoid(-gate(Gate::b, member)(r));
      put(t_.per_row(r), t_.d_log_keep(r) * gate(Gate::log_keep, member)(r));
      put(t_.per_row(chunk_rows + r), -t_.d_log_keep(r) * rate * sigmoid(gate(Gate::a, member)(r)));
      put(t_.d_beta(r), of_b);
    });
    with_view(head_columns(grads_.projected, shape_.b_column(), member, 1), [&](const auto d_b) {
      const auto d_a = view_like(d_b, head_columns(grads_.projected, shape_.a_column(), member, 1));
      team.each(n_, [&](Offset r) {
        const float of_a = t_.per_row(chunk_rows + r);
        convert(d_b(r, 0), t_.d_beta(r));
        convert(d_a(r, 0), of_a);
      });
    });
    team.sum_rows(
        2, n_, [&](Offset which, Offset r, auto) { return t_.per_row(which * Offset{chunk_rows} + r); },
        [&](Offset which, float sum) {
          segment(which == 0 ? partials_.a_log : partials_.dt_bias, place_.slot, value_head(member), 1)(0) =
              sum;
        });
  }

  SHEAF_INLINE void norms_backward(const TileTeam& team, const Tile& d_qk) const {
    with_view(t_.qk, [&](const auto qk) {
      team.sum_rows(
          2 * n_, shape_.key_size, [&](Offset r, Offset c, auto) { return d_qk(r, c) * widened(qk(r, c)); },
          [&](Offset r, float along) {
            t_.per_row(r) = along * t_.factors(r) * static_cast<float>(r < n_ ? shape_.key_size : 1);
          });
    });
    const Tile rows = queries_and_keys();
    team.update(2 * n_, shape_.key_size, [&](Offset r, Offset c, auto put) {
      const auto x = unstacked(rows, r, c);
      const float open = sigmoid(x);
      put(unstacked(rows, r, c),
          t_.factors(r) * (d_qk(r, c) - x * open * t_.per_row(r)) * silu_slope(x, open));
    });
  }

  const DeltaGrads& grads_;
  const Partials& partials_;
};

}  // namespace sheaf::delta
