#pragma once

#include "kernels/router.hpp"
#include "model/layers.hpp"

namespace sheaf {

/// Chooses each row's experts and the shared expert's scale, and adds the router's own losses.
class Router {
 public:
  struct Buffers {
    RouterArgs args;
    ExpertTally tally;
    Matrix d_scores;
    std::int32_t* loads = nullptr;
    float* d_shared_scale = nullptr;
  };

  Router(const ModelContext& context, Index layer);

  Buffers lay_out(Arenas& arenas, const Pass& pass) const;
  void forward(const Pass& pass, const Buffers& buffers, const Matrix& x) const;
  /// `d_share` is by slot of `dispatch`. Adds to `d_x`.
  void backward(const Pass& pass, const Buffers& buffers, const Matrix& x, const Dispatch& dispatch,
                const float* d_share, const Matrix& d_x) const;

 private:
  const ModelContext& context_;
  const MoeConfig& moe_;
  Index layer_;
  Index group_slots_;  ///< the slots of this rank's table that are balanced together
  Linear scores_;
};

}  // namespace sheaf
