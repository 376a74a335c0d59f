#pragma once

#include "kernels/delta_chunk.hpp"

namespace sheaf::delta {

/// The whole mixer for one key head of one piece, a chunk at a time.
class ForwardPass : Stages {
 public:
  using Stages::Stages;

  KOKKOS_FUNCTION void run(const TileTeam& team, const Call& call, Index piece, Index key_head) {
    const PieceTable& table = call.args.table;
    const Index end = table.first_chunk[piece + 1];
    start_piece(team, call, key_head);
    for (Index index = table.first_chunk[piece]; index < end; ++index) {
      start_chunk(team, call, table.chunks[index]);
      for (Index member = 0; member < group_of(shape_); ++member) {
        start_head(team, call, member);
        apply_rule(team, call.saved, member);
        if (index + 1 < end) advance_state(team, call.saved, member);
        write_output(team, call, member);
      }
    }
  }

 private:
  KOKKOS_FUNCTION void apply_rule(const TileTeam& team, const Saved& saved, Index member) const {
    const Tile v = values(active_, member);
    const Tile u = saved_rows(saved.updates, member);
    const Tile o = saved_rows(saved.outputs, member);
    if (chunk_.index > 0) {
      team.copy(saved_state(saved, member), carried(member));
      team.multiply(stacked(reads_), stacked(qk_), carried(member));
    } else {
      team.clear(stacked(reads_));
    }
    const Index n = rows();
    team.each(n, v.cols, [&](Index r, Index c) {
      o(r, c) = gamma_[r] * reads_(r, c);
      u(r, c) = beta_[r] * (v(r, c) - gamma_[r] * reads_(n + r, c));
    });
    team.solve(narrow(lower(mix_)), u);
    team.multiply_add(o, narrow(upper(mix_)), u);
  }

  KOKKOS_FUNCTION void advance_state(const TileTeam& team, const Saved& saved, Index member) const {
    const Tile u = saved_rows(saved.updates, member);
    const Tile state = carried(member);
    const Tile lasting = upper(reads_);
    const float* const to_end = decay_.row(rows() - 1);
    const float kept = gamma_[rows() - 1];
    team.each(u.rows, u.cols, [&](Index r, Index c) { lasting(r, c) = to_end[r] * u(r, c); });
    team.each(state.rows, state.cols, [&](Index r, Index c) { state(r, c) *= kept; });
    team.multiply_add(state, transposed(lower(qk_)), lasting);
  }

  KOKKOS_FUNCTION void write_output(const TileTeam& team, const Call& call, Index member) const {
    const Tile o = saved_rows(call.saved.outputs, member);
    const float* const weight = call.args.parameters.norm;
    measure_outputs(team, o);
    team.each(o.rows, o.cols,
              [&](Index r, Index c) { z_(r, c) = o(r, c) * inverse_rms_[r] * weight[c] * silu(z_(r, c)); });
    team.copy(head_columns(call.args.out, 0, member, o.cols), upper(z_));
  }
};

}  // namespace sheaf::delta
