#pragma once

#include "core/scalar.hpp"

namespace sheaf {

/// DeepSeek-V3's router (arXiv:2412.19437, section 2.1.2). An expert's score is the sigmoid of its logit.
/// Only the choice sees a bias added to that: it keeps the groups whose best two experts have the greatest
/// sums, and takes the best experts in them.
struct SigmoidRouting {
  static constexpr Index max_groups = 64;

  Index groups = 1;  ///< of consecutive experts
  Index kept_groups = 1;
  float scale = 1;  ///< of the chosen experts' weights
};

}  // namespace sheaf
