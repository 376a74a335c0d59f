#pragma once

#include <array>
#include <string>

#include "model/decoder.hpp"

namespace sheaf {

enum class Owner : std::uint8_t { weights, gradients, moments, activations, scratch, inputs };
inline constexpr std::size_t owner_count = 6;

/// The device buffers of a run that are not the decoder's own.
struct StepBuffers {
  Pass pass;                          ///< at its largest
  std::int32_t* pass_rows = nullptr;  ///< as `PassData::rows`
  StepScalars* scalars = nullptr;
  StepTotals* totals = nullptr;
  float* inverse_frequencies = nullptr;
  // Parallel to the gradients, which are consecutive.
  float* gradients = nullptr;
  float* mean = nullptr;
  float* variance = nullptr;
  Index gradient_count = 0;
};

/// All device memory of a run: one block for each owner, sized before any is allocated.
class Memory {
 public:
  /// Only counts. `decoder` and `config` must outlive this.
  Memory(Decoder& decoder, const ModelConfig& config, const PassShape& shape, bool trained);

  Index bytes(Owner owner) const { return bytes_.at(static_cast<std::size_t>(owner)); }
  Index total() const;
  /// The total, and each owner's share.
  std::string describe() const;

  /// Allocates the blocks and points the decoder at them. All but activations and scratch start at zero.
  StepBuffers allocate(const Device& device);
  void* block(Owner owner) const { return blocks_.at(static_cast<std::size_t>(owner)).get(); }

 private:
  StepBuffers bind(std::array<Arena, owner_count>& arenas) const;

  Decoder& decoder_;
  const ModelConfig& config_;
  PassShape shape_;
  bool trained_;
  std::array<Index, owner_count> bytes_{};
  std::array<Device::Block, owner_count> blocks_;
};

/// Such as "1.25 GiB".
std::string format_bytes(Index bytes);

}  // namespace sheaf
