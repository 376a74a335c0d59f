#pragma once

#include "checkpoint/slices.hpp"
#include "families/family.hpp"

namespace sheaf {

/// The order of one tensor's elements in a family's folders, which `TensorNames::interleaves_experts` makes
/// differ from Sheaf's.
class ExpertOrder {
 public:
  /// `name` and `shape` are Sheaf's. The tensor may be an adapter's, whose order is then peft's.
  ExpertOrder(const TensorNames& names, const std::string& name, const std::vector<Index>& shape);

  std::vector<Index> stored_shape() const;
  // Each takes a reader of the whole tensor in the other order.
  TensorReader to_own(TensorReader stored) const { return reordered(std::move(stored), true); }
  TensorReader to_stored(TensorReader own) const { return reordered(std::move(own), false); }

 private:
  TensorReader reordered(TensorReader source, bool to_own) const;
  /// One expert's values.
  void move(const float* from, float* to, bool to_own) const;

  std::vector<Index> shape_;
  bool interleaves_;
  bool transposes_;
};

}  // namespace sheaf
