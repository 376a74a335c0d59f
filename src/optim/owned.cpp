#include "optim/owned.hpp"

#include <algorithm>

namespace sheaf {

/// A rank owns a flat range, which may begin and end within a row: so up to three blocks of each part.
std::vector<Owned> owned_of(const MasterWeights& weights, const NamedTensor& tensor) {
  std::vector<Owned> owned;
  const Index pitch = weights.value.stride;
  for (const NamedTensor::Part& part : tensor.parts) {
    if (part.cols.count == 0) continue;
    const MasterWeights whole = weights.block(part.rows, part.cols);
    const IndexRange own = whole.own;
    for (Index row = std::max<Index>(own.first, 0) / pitch;
         row < part.rows.count && row * pitch < own.end();) {
      const Index left = std::max<Index>(own.first - row * pitch, 0);
      const Index cols = std::min(part.cols.count, own.end() - row * pitch) - left;
      const Index rows =
          cols == part.cols.count ? std::min(part.rows.count, (own.end() - cols) / pitch + 1) - row : 1;
      if (cols > 0) {
        owned.push_back({&tensor,
                         {part.first + row * part.stride + left, rows, cols, part.stride},
                         whole.block({row, rows}, {left, cols})});
      }
      row += rows;
    }
  }
  return owned;
}

std::vector<Owned> owned_by(std::span<const Parameter* const> parameters) {
  std::vector<Owned> owned;
  for (const Parameter* parameter : parameters) {
    for (const NamedTensor& tensor : parameter->tensors) {
      if (!tensor.stays_in_source)
        std::ranges::copy(owned_of(parameter->weights, tensor), std::back_inserter(owned));
    }
  }
  return owned;
}

}  // namespace sheaf
