#pragma once

#include <array>
#include <string>

#include "model/decoder.hpp"

namespace sheaf {

enum class Owner : std::uint8_t { weights, gradients, moments, activations, scratch, inputs };
inline constexpr std::array owner_names{"weights",     "gradients", "moments",
                                        "activations", "scratch",   "inputs"};
inline constexpr std::size_t owner_count = owner_names.size();

/// A row for each image token of a step. The backward pass replaces them with their gradients.
struct ImageBuffers {
  Matrix encoded;     ///< those that this rank encodes
  Matrix embeddings;  ///< those that its passes read
};

/// The device buffers of a run that are not the decoder's own.
struct StepBuffers {
  std::vector<Pass> frames;               ///< each at its largest
  std::vector<std::int32_t*> frame_rows;  ///< as `PassData::rows`
  StepScalars* scalars = nullptr;
  StepTotals* totals = nullptr;
  float* inverse_frequencies = nullptr;
  ImageBuffers images;
};

struct Plan;

/// All device memory of a rank: one block for each owner, sized before any is allocated.
class Memory {
 public:
  /// Only counts.
  explicit Memory(Plan& plan);

  Index bytes(Owner owner) const { return bytes_.at(static_cast<std::size_t>(owner)); }
  Index total() const;
  /// The total, and each owner's share.
  std::string describe() const;

  /// Allocates the blocks and points the decoder at them. All but activations and scratch start at zero.
  StepBuffers allocate();
  void* block(Owner owner) const { return blocks_.at(static_cast<std::size_t>(owner)).get(); }

 private:
  StepBuffers bind(std::array<Arena, owner_count>& arenas) const;

  Plan& plan_;
  std::array<Index, owner_count> bytes_{};
  std::array<Device::Block, owner_count> blocks_;
};

/// Such as "1.25 GiB".
std::string format_bytes(Index bytes);

}  // namespace sheaf
