#pragma once

#include "kernels/delta_chunk.hpp"

namespace sheaf::delta {

/// The whole mixer for one key head of one piece, a chunk at a time.
class ForwardPass : Stages {
 public:
  using Stages::Stages;

  KOKKOS_FUNCTION void run(const TileTeam& team, const Call& call, Index piece, Index key_head) {
    const TableView& table = call.table;
    const Index end = table.first_chunk(piece + 1);
    start_piece(team, call, key_head);
    for (Index index = table.first_chunk(piece); index < end; ++index) {
      start_chunk(team, call, table.chunks(index));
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
    team.each(n, cols_of(v), [&](Index r, Index c) {
      o(r, c) = gamma_(r) * reads_(r, c);
      u(r, c) = beta_(r) * (v(r, c) - gamma_(r) * reads_(n + r, c));
    });
    team.solve(narrow(lower(mix_)), u);
    team.multiply_add(o, narrow(upper(mix_)), u);
  }

  KOKKOS_FUNCTION void advance_state(const TileTeam& team, const Saved& saved, Index member) const {
    const Tile u = saved_rows(saved.updates, member);
    const Tile state = carried(member);
    const Tile lasting = upper(reads_);
    const View1<float> to_end = segment(decay_, rows() - 1, 0, chunk_rows);
    const float kept = gamma_(rows() - 1);
    team.each(rows_of(u), cols_of(u), [&](Index r, Index c) { lasting(r, c) = to_end(r) * u(r, c); });
    team.each(rows_of(state), cols_of(state), [&](Index r, Index c) { state(r, c) *= kept; });
    team.multiply_add(state, transposed(lower(qk_)), lasting);
  }

  KOKKOS_FUNCTION void write_output(const TileTeam& team, const Call& call, Index member) const {
    const Tile o = saved_rows(call.saved.outputs, member);
    const View1<const float> weight = call.norm;
    measure_outputs(team, o);
    const bool is_sigmoid = has_extras && shape_.sigmoid_gate;
    team.each(rows_of(o), cols_of(o), [&](Index r, Index c) {
      const float z = z_(r, c);
      z_(r, c) = o(r, c) * inverse_rms_(r) * weight(c) * ((is_sigmoid ? 1.0F : z) * sigmoid(z));
    });
    team.copy(head_columns(call.out, 0, member, cols_of(o)), upper(z_));
  }
};

}  // namespace sheaf::delta
