#pragma once

#include "train/image_batch.hpp"
#include "train/plan.hpp"

namespace sheaf {

/// The encoder's part of a step, with its input in host memory that the device can reach.
class StagedImages {
 public:
  /// `plan` has an encoder.
  explicit StagedImages(const Plan& plan);

  void fill(const ImageBatch& batch);

  /// Before the passes: encodes this rank's images, and sends the embeddings to the ranks with their rows.
  void enqueue_forward(const ImageBuffers& buffers, PartListener* listener) const;
  /// After them: brings the embeddings' gradients back, and overwrites the encoder's with this rank's part.
  void enqueue_backward(const ImageBuffers& buffers, PartListener* listener) const;

 private:
  struct Chunk {
    ImageChunk input;
    Share tokens;  ///< in `ImageBuffers::encoded`
  };

  void exchange(const ImageBuffers& buffers, bool backward, PartListener* listener) const;

  const Plan& plan_;
  const VisionConfig& config_;
  Index token_bytes_;  ///< of staging memory for a token's pixels
  Device::Block block_;
  Piece* pieces_ = nullptr;
  std::int32_t* columns_ = nullptr;
  std::uint8_t* pixels_ = nullptr;

  std::vector<Chunk> chunks_;
  std::vector<ImageRoute> sends_;
  std::vector<ImageRoute> receives_;
};

}  // namespace sheaf
