#include "model/tuning.hpp"

namespace sheaf {
namespace {

constexpr auto vision_part = static_cast<std::size_t>(Part::vision);

}  // namespace

Flops Tuning::flops(const ModelSpec& model, double tokens, double length_squares) const {
  Flops forward_only{tokens, length_squares};
  for (Index layer = 0; layer < std::min(lowest_layer, std::ssize(model.layers)); ++layer) {
    for (const BlockSpec& block : model.layers[layer]) model.count(block, forward_only);
  }
  Flops all = model.flops(tokens, length_squares);
  for (std::size_t part = 0; part < part_count; ++part) {
    if (part != vision_part)
      all.parts.at(part) += extra_flops.at(part) * tokens - forward_only.parts.at(part) * 2 / 3;
  }
  return all;
}

double Tuning::encoder_flops(const ModelSpec& model, double patches, double frame_squares) const {
  if (!model.vision) return 0;
  return model.vision->flops(model.hidden, !trains_encoder, patches, frame_squares) +
         (trains_encoder ? extra_flops.at(vision_part) * patches : 0);
}

}  // namespace sheaf
