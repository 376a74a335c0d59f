#pragma once

namespace sheaf {

/// GPT-OSS's activation (arXiv:2508.10925): g × sigmoid(alpha × g) × (u + 1), where g is the gate up to
/// `limit`, and u the up projection within ±`limit`.
struct ClampedSwiglu {
  float alpha = 0;
  float limit = 0;  ///< 0 for the plain SwiGLU instead

  bool operator==(const ClampedSwiglu&) const = default;
};

}  // namespace sheaf
