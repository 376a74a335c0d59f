#pragma once

#include <string>
#include <vector>

#include "data/batch.hpp"
#include "data/block_reader.hpp"
#include "deck/model_config.hpp"

namespace sheaf {

/// A record's images, each as the paths of its pictures.
using ImagePaths = std::vector<std::vector<std::string>>;

/// The tokens that `images` will take. Reads their headers.
Index expanded_tokens(const ImagePaths& images, const VisionConfig& vision, const Place& place);

/// Pairs `images` with the image tokens of the record at `place`, reads their headers, and notes them in
/// `batch`. The record's values, if it gave any, are the last in the batch and start at `first_value`.
void attach_images(const ImagePaths& images, const ModelConfig& model, const Place& place, Index first_value,
                   RecordBatch& batch);

}  // namespace sheaf
