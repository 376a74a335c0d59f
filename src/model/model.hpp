#pragma once

#include "model/decoder.hpp"
#include "model/vision/encoder.hpp"

namespace sheaf {

/// This rank's part of a model: its layers, and what they declare. It has no memory until that is bound.
struct Model {
  /// The arguments must outlive the model.
  Model(const ModelSpec& spec, const RunShape& shape, Backend& backend, const Mesh& mesh)
      : operations(backend, shape.fp8),
        parameters(spec.init_std),
        loads(spec, mesh),
        context{spec,       shape.tuning, shape.type, shape.microbatch, backend, mesh,
                operations, parameters,   loads},
        decoder(context, shape) {
    if (shape.encoder) {
      parameters.begin_encoder(spec.vision->init_std);
      encoder.emplace(context, *shape.encoder);
    }
    parameters.freeze(shape.tuning);
  }

  Operations operations;
  Parameters parameters;
  ExpertLoads loads;
  ModelContext context;
  Decoder decoder;
  std::optional<Encoder> encoder;
};

}  // namespace sheaf
