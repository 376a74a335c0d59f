#pragma once

#include "kernels/router.hpp"
#include "model/linear.hpp"

namespace sheaf {

/// Chooses each row's experts and the shared expert's scale, and adds the balance loss and the z-loss.
class Router {
 public:
  struct Buffers {
    RouterArgs args;
    ExpertTally tally;
    Matrix d_scores;
    std::int32_t* loads = nullptr;
    float* d_shared_scale = nullptr;
    Linear::Buffers scores;
  };

  Router(const MoeSpec& spec, const ModelContext& context, Index layer);

  Buffers lay_out(const Microbatch& mb, Arenas& arenas, const Matrix& x) const;
  void forward(const Buffers& b) const;
  /// After `forward`: sorts the rows by expert.
  void permute(const Buffers& b, const Dispatch& dispatch) const;
  /// `d_weights` has the routing weights' gradients, by slot of `dispatch`. Adds to `dx`.
  void backward(const Microbatch& mb, const Buffers& b, const Dispatch& dispatch, const float* d_weights,
                const Matrix& dx) const;

 private:
  const MoeSpec& spec_;
  const ModelContext& context_;
  Index layer_;
  Index group_slots_;  ///< the slots of this rank's table that are balanced together
  float balance_;
  Linear scores_;
  const Parameter* bias_ = nullptr;  ///< of a sigmoid router
};

}  // namespace sheaf
