#pragma once

#include "kernels/delta_chunk.hpp"

namespace sheaf::delta {

/// The columns of one piece's partial sums of the parameters' gradients.
struct PartialsLayout {
  Index a_log;
  Index dt_bias;
  Index norm;  ///< one vector for each key head
  Index width;

  SHEAF_INLINE explicit PartialsLayout(const DeltaShape& shape)
      : a_log(shape.conv_channels() * shape.conv_width),
        dt_bias(a_log + shape.value_heads),
        norm(dt_bias + shape.value_heads),
        width(norm + shape.key_heads * shape.value_size) {}
};

struct GradCall : Call {
  DeltaGrads grads;
  Tile partials;  ///< a row for each piece; the convolution's taps come first
};

/// The gradients for one key head of one piece, from its last chunk to its first. "dX" is the gradient of X.
class BackwardPass : Stages {
 public:
  SHEAF_INLINE BackwardPass(TileArena& arena, const DeltaShape& shape)
      : Stages(arena, shape),
        d_active_(arena.tile(chunk_rows + shape.conv_width - 1, channels_of(shape))),
        d_qk_(arena.tile(2 * chunk_rows, shape.key_size)),
        d_dots_(arena.tile(2 * chunk_rows, chunk_rows)),
        d_mix_(arena.tile(2 * chunk_rows, chunk_rows)),
        flow_(arena.tile(2 * chunk_rows, shape.value_size)),
        lasting_(arena.tile(chunk_rows, shape.value_size)),
        d_taps_(arena.tile(shape.conv_width, channels_of(shape))),
        d_norm_(arena.tile(chunk_rows, shape.value_size)),
        d_rates_(arena.tile(2 * group_of(shape), chunk_rows)),
        from_start_(arena.vector(chunk_rows)),
        to_end_(arena.vector(chunk_rows)),
        d_beta_(arena.vector(chunk_rows)),
        d_log_keep_(arena.vector(chunk_rows)),
        through_state_(arena.vector(shape.value_size)) {}

  KOKKOS_FUNCTION void run(const TileTeam& team, const GradCall& call, Index piece, Index key_head) {
    const TableView& table = call.table;
    const Index last = table.first_chunk(piece + 1) - 1;
    start_piece(team, call, key_head);
    team.clear(d_taps_);
    team.clear(d_norm_);
    team.clear(d_rates_);
    team.clear(row_block(d_active_, 0, shape_.conv_width - 1));
    for (Index index = last; index >= table.first_chunk(piece); --index) {
      start_chunk(team, call, table.chunks(index));
      keep_later_rows(team);
      team.clear(stacked(d_qk_));
      team.clear(stacked(d_dots_));
      for (Index member = 0; member < group_of(shape_); ++member) {
        start_head(team, call, member);
        output_backward(team, call, member);
        updates_backward(team, call.saved, member, index < last);
        mix_backward(team);
        reads_backward(team, call.saved, member);
        gates_backward(team, call, member);
      }
      dots_and_norms_backward(team);
      convolution_backward(team, call);
    }
    write_partials(team, segment(call.partials, piece, 0, cols_of(call.partials)));
  }

 private:
  /// Moves the first rows of the chunk that came after this one to the end, for the convolution.
  KOKKOS_FUNCTION void keep_later_rows(const TileTeam& team) const {
    const Index last = shape_.conv_width - 2;
    const Index n = rows();
    team.sweep(last + 1, cols_of(d_active_),
               [&](Index r, Index c) { d_active_(n + last - r, c) = d_active_(last - r, c); });
  }

  /// The gated norm: dz, and dO at the top of `flow_`.
  KOKKOS_FUNCTION void output_backward(const TileTeam& team, const GradCall& call, Index member) const {
    const Tile o = saved_rows(call.saved.outputs, member);
    const View1<const float> weight = call.norm;
    const float per_column = 1.0F / static_cast<float>(cols_of(o));
    const bool is_sigmoid = has_extras && shape_.sigmoid_gate;
    measure_outputs(team, o);
    team.copy(upper(flow_), head_columns(call.grads.out, 0, member, cols_of(o)));
    team.each_row(rows_of(o), [&](Index r) {
      const float inverse = inverse_rms_(r);
      const float along = team.sum(cols_of(o), [&](Index c) {
        const float z = z_(r, c);
        const float gate = sigmoid(z);
        const float normed = o(r, c) * inverse;
        const float d_out = flow_(r, c);
        const float factor = is_sigmoid ? 1.0F : z;
        const float d_normed = d_out * weight(c) * factor * gate;
        d_norm_(r, c) += d_out * normed * factor * gate;
        z_(r, c) = d_out * normed * weight(c) * (is_sigmoid ? gate * (1.0F - gate) : silu_slope(z, gate));
        flow_(r, c) = d_normed;
        return d_normed * normed;
      });
      const float pull = along * per_column * inverse;
      team.across(cols_of(o), [&](Index c) { flow_(r, c) = inverse * (flow_(r, c) - o(r, c) * pull); });
    });
    team.copy(head_columns(call.grads.projected, shape_.z_column(), member, cols_of(o)), upper(z_));
  }

  /// With R = β (V − γ K S): dR = (1 + A)⁻ᵀ (Pᵀ dO + e K dS′) below dO, and [dP; −dA] = [dO; dR] Uᵀ.
  KOKKOS_FUNCTION void updates_backward(const TileTeam& team, const Saved& saved, Index member,
                                        bool continues) const {
    const Tile u = saved_rows(saved.updates, member);
    const Tile d_u = lower(flow_);
    if (continues) {
      team.multiply(d_u, lower(qk_), carried(member));
      team.each_row(rows_of(u), [&](Index r) {
        const float decay = decay_(rows_of(u) - 1, r);
        const float effect = team.sum(cols_of(u), [&](Index c) {
          lasting_(r, c) = decay * u(r, c);
          d_u(r, c) *= decay;
          return d_u(r, c) * u(r, c);
        });
        team.once([&] { to_end_(r) = effect; });
      });
      team.multiply_add(lower(d_qk_), upper(lasting_), transposed(carried(member)));
    } else {
      team.each(chunk_rows, [&](Index r) { to_end_(r) = 0.0F; });
    }
    team.multiply(d_u, transposed(narrow(upper(mix_))), upper(flow_), continues);
    team.solve(transposed(narrow(lower(mix_))), d_u);
    team.multiply(narrow(stacked(d_mix_)), stacked(flow_), transposed(u));
  }

  /// From P and A to the dot products and β. Leaves D ⊙ dD at the top of `d_mix_`.
  KOKKOS_FUNCTION void mix_backward(const TileTeam& team) const {
    const Index n = rows();
    team.each_row(n, [&](Index i) {
      const float beta = beta_(i);
      const float d_beta = team.sum(chunk_rows, [&](Index j) {
        const float d_qk = d_mix_(i, j) * decay_(i, j);
        const float d_kk = -d_mix_(n + i, j) * decay_(i, j);
        const float through_a = d_kk * dots_(n + i, j);
        const float effect = d_qk * dots_(i, j) + beta * through_a;
        d_dots_(i, j) += before(j, i + 1) ? d_qk : 0.0F;
        d_dots_(n + i, j) += before(j, i) ? beta * d_kk : 0.0F;
        d_mix_(i, j) = before(j, i) ? effect : 0.0F;
        return before(j, i) ? through_a : 0.0F;
      });
      team.once([&] { d_beta_(i) = d_beta; });
    });
  }

  /// From O and R to V, β, γ, and through [Q; K] S to both of its operands.
  KOKKOS_FUNCTION void reads_backward(const TileTeam& team, const Saved& saved, Index member) const {
    const Index n = rows();
    const Tile v = values(active_, member);
    const Tile d_v = values(d_active_, member);
    const Tile state = saved_state(saved, member);
    const bool first = chunk_.index == 0;
    if (first) {
      team.clear(stacked(reads_));
    } else {
      team.multiply(stacked(reads_), stacked(qk_), state);
    }
    team.each_row(n, [&](Index r) {
      const float beta = beta_(r);
      const float gamma = gamma_(r);
      const float d_beta = team.sum(
          cols_of(v), [&](Index c) { return flow_(n + r, c) * (v(r, c) - gamma * reads_(n + r, c)); });
      const float effect = team.sum(cols_of(v), [&](Index c) {
        d_v(r, c) = beta * flow_(n + r, c);
        flow_(r, c) *= gamma;
        flow_(n + r, c) = -gamma * d_v(r, c);
        return flow_(r, c) * reads_(r, c) + flow_(n + r, c) * reads_(n + r, c);
      });
      team.once([&] {
        d_beta_(r) += d_beta;
        from_start_(r) = effect;
      });
    });
    if (first) return;

    const Tile d_state = carried(member);
    const float kept = gamma_(n - 1);
    team.each(cols_of(v), [&](Index c) { through_state_(c) = 0.0F; });
    team.sweep(rows_of(state), cols_of(state), [&](Index r, Index c) {
      d_state(r, c) *= kept;
      through_state_(c) += d_state(r, c) * state(r, c);
    });
    team.each_row(1, [&](Index) {
      const float effect = team.sum(cols_of(v), [&](Index c) { return through_state_(c); });
      team.once([&] { from_start_(n - 1) += effect; });
    });
    team.multiply_add(stacked(d_qk_), stacked(flow_), transposed(state));
    team.multiply_add(d_state, transposed(stacked(qk_)), stacked(flow_));
  }

  /// Row t's decay is a factor of D[i][j] for j < t ≤ i, and of γ[i] for t ≤ i. Summing just those terms
  /// leaves nothing to cancel, so the gradient stays accurate however strong the decay is.
  KOKKOS_FUNCTION void gates_backward(const TileTeam& team, const GradCall& call, Index member) const {
    const Index n = rows();
    team.each(n - 1, [&](Index j) { d_mix_(n - 1, j) += to_end_(j); });
    team.sweep(n - 1, chunk_rows, [&](Index r, Index j) { d_mix_(n - 2 - r, j) += d_mix_(n - 1 - r, j); });
    team.each_row(n, [&](Index t) {
      const float d_log_keep = team.sum(chunk_rows, [&](Index j) {
        const float of_decay = d_mix_(t, j);
        const float of_gamma = from_start_(j);
        return before(j, t) ? of_decay : before(j, n) ? of_gamma : 0.0F;
      });
      team.once([&] { d_log_keep_(t) = d_log_keep; });
    });
    const float rate = decay_rate(call, member);
    team.each(n, [&](Index r) {
      b_(r) = d_beta_(r) * beta_(r) * sigmoid(-b_(r));
      a_(r) = -d_log_keep_(r) * rate * sigmoid(a_(r));
      d_rates_(2 * member, r) += d_log_keep_(r) * log_keep_(r);
      d_rates_(2 * member + 1, r) += a_(r);
    });
    team.copy(head_columns(call.grads.projected, shape_.b_column(), member, 1), as_column(b_));
    team.copy(head_columns(call.grads.projected, shape_.a_column(), member, 1), as_column(a_));
  }

  KOKKOS_FUNCTION void dots_and_norms_backward(const TileTeam& team) const {
    team.multiply_add(stacked(d_qk_), narrow(stacked(d_dots_)), lower(qk_));
    team.multiply_add(lower(d_qk_), transposed(narrow(stacked(d_dots_))), stacked(qk_));
    team.each_row(2 * rows(), [&](Index r) {
      const View1<float> from = unnormed(active_, r);
      const View1<float> to = unnormed(d_active_, r);
      const float along = team.sum(cols_of(qk_), [&](Index c) { return d_qk_(r, c) * from(c); });
      const float pull = along * inverse_norm_(r) * inverse_norm_(r);
      const float factor = norm_factor(r);
      team.across(cols_of(qk_), [&](Index c) { to(c) = factor * (d_qk_(r, c) - from(c) * pull); });
    });
  }

  KOKKOS_FUNCTION void convolution_backward(const TileTeam& team, const GradCall& call) const {
    const Index history = shape_.conv_width - 1;
    const Index channels = cols_of(taps_);
    team.each(rows(), channels, [&](Index r, Index c) {
      d_active_(r, c) *= silu_slope(convolved_(r, c), sigmoid(convolved_(r, c)));
    });
    const Tile d_inputs = upper(convolved_);
    team.clear(d_inputs);
    for (Index tap = 0; tap <= history; ++tap) {
      team.sweep(rows(), channels, [&](Index r, Index c) {
        d_taps_(tap, c) += d_active_(r, c) * inputs_(r + tap, c);
        d_inputs(r, c) += taps_(tap, c) * d_active_(r + history - tap, c);
      });
    }
    each_section(d_inputs, call.grads.projected, chunk_.first_row,
                 [&](const Tile& from, const Matrix& to) { team.copy(to, from); });
  }

  KOKKOS_FUNCTION void write_partials(const TileTeam& team, const View1<float>& partial) const {
    const PartialsLayout layout(shape_);
    team.each(rows_of(d_taps_), cols_of(d_taps_),
              [&](Index tap, Index c) { partial(column_of(c) * shape_.conv_width + tap) = d_taps_(tap, c); });
    team.each_row(rows_of(d_rates_), [&](Index r) {
      const float total = team.sum(chunk_rows, [&](Index c) { return d_rates_(r, c); });
      team.once([&] { partial((r % 2 == 0 ? layout.a_log : layout.dt_bias) + value_head(r / 2)) = total; });
    });
    team.sweep(chunk_rows - 1, cols_of(d_norm_),
               [&](Index r, Index c) { d_norm_(0, c) += d_norm_(r + 1, c); });
    team.each(cols_of(d_norm_),
              [&](Index c) { partial(layout.norm + key_head_ * cols_of(d_norm_) + c) = d_norm_(0, c); });
  }

  Tile d_active_;  ///< and then of `convolved_`; the next chunk's first rows follow this one's
  Tile d_qk_;
  Tile d_dots_;
  Tile d_mix_;
  Tile flow_;     ///< [dO; dR], and then the gradient of `reads_`
  Tile lasting_;  ///< e U
  // Sums over the piece. The last two keep an entry for each row of a chunk until the end.
  Tile d_taps_;
  Tile d_norm_;
  Tile d_rates_;             ///< A_log and dt_bias of each value head
  View1<float> from_start_;  ///< γ ⊙ dγ
  View1<float> to_end_;      ///< e ⊙ de
  View1<float> d_beta_;
  View1<float> d_log_keep_;
  View1<float> through_state_;
};

}  // namespace sheaf::delta
