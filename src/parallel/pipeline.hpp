#pragma once

#include "core/matrix.hpp"
#include "parallel/mesh.hpp"

namespace sheaf {

/// What a pipeline stage does with each pass of a step. Matrices come from an `Arena`.
class Stage {
 public:
  virtual ~Stage() = default;

  virtual Matrix input(Index pass) const = 0;
  virtual Matrix output(Index pass) const = 0;
  /// That of the output before `backward`, and of the input after.
  virtual Matrix gradient(Index pass) const = 0;

  virtual void forward(Index pass) = 0;
  virtual void backward(Index pass) = 0;
};

/// The passes that this stage has begun and not finished, at most.
inline Index passes_in_flight(const Mesh& mesh, Index passes) {
  return std::min(passes, mesh.size(Group::pipeline) - mesh.rank(Group::pipeline));
}

/// One forward, one backward, after enough forward passes to fill the later stages.
void train_passes(const Mesh& mesh, Stage& stage, Index passes);

void forward_passes(const Mesh& mesh, Stage& stage, Index passes);

}  // namespace sheaf
