#pragma once

#include "kernels/delta_chunk.hpp"

namespace sheaf::delta {

class ForwardPass : Stages {
 public:
  using Arguments = Call;
  static constexpr bool is_reversed = false;

  using Stages::Stages;

  /// Leaves β V in the place of U.
  SHEAF_INLINE void begin(const TileTeam& team) const {
    prepare_keys(team);
    for (Index member = 0; member < group_of(shape_); ++member) {
      prepare_head(team, member);
      const Tile u = saved_rows(call_.saved.updates, member);
      const Row strength = gate(Gate::beta, member);
      const Tile v = values(member);
      team.update(n_, shape_.value_size,
                  [&](Offset r, Offset c, auto put) { put(u(r, c), strength(r) * silu(v(r, c))); });
    }
  }

  /// Completes U, and leaves γ Q S in the place of O.
  SHEAF_INLINE void carry(const TileTeam& team, Index member) const {
    const Tile u = saved_rows(call_.saved.updates, member);
    if (!is_first()) {
      const Tile o = saved_rows(call_.saved.outputs, member);
      const Row strength = gate(Gate::beta, member);
      const Row from_start = gate(Gate::gamma, member);
      set_aside(team, member, saved_state(member));
      team.multiply(stacked(t_.reads), stacked(t_.qk), saved_state(member));
      team.update(n_, shape_.value_size, [&](Offset r, Offset c, auto put) {
        const float update = u(r, c) - strength(r) * from_start(r) * t_.reads(n_ + r, c);
        put(o(r, c), from_start(r) * t_.reads(r, c));
        put(u(r, c), update);
      });
    }
    team.solve(narrow(lower(t_.mixes(member))), u);
    if (!is_last())
      team.multiply(t_.states(member), transposed(lower(t_.qk)), lasting_updates(team, member), !is_first());
  }

  SHEAF_INLINE void finish(const TileTeam& team) const {
    const RowView<const float> weight = call_.norm;
    const OutputGate output_gate(shape_);
    for (Index member = 0; member < group_of(shape_); ++member) {
      const Tile o = saved_rows(call_.saved.outputs, member);
      team.multiply(o, narrow(upper(t_.mixes(member))), saved_rows(call_.saved.updates, member), !is_first());
      measure_outputs(team, o);
      with_view(head_columns(call_.out, 0, member, shape_.value_size), [&](const auto out) {
        const auto gates =
            view_like(out, head_columns(call_.projected, shape_.z_column(), member, shape_.value_size));
        team.update(n_, shape_.value_size, [&](Offset r, Offset c, auto put) {
          const float z = widened(gates(r, c));
          put(out(r, c), o(r, c) * t_.inverse_rms(r) * weight(c) * (output_gate.factor(z) * sigmoid(z)));
        });
      });
    }
  }
};

}  // namespace sheaf::delta
