#include "parallel/pipeline.hpp"

#include "kernels/rows.hpp"

namespace sheaf {
namespace {

constexpr int earlier = -1;
constexpr int later = 1;

/// Sends and receives at once, since the neighbour does too. Does nothing at an end of the pipeline.
void trade(const Mesh& mesh, int direction, const Matrix& send, const Matrix& receive) {
  Communicator& stages = mesh[Group::pipeline];
  const int peer = stages.rank() + direction;
  if (peer < 0 || peer >= stages.size()) return;
  const Transfer sent{peer, send.data, bytes_of(send)};
  const Transfer received{peer, receive.data, bytes_of(receive)};
  stages.exchange({&sent, send ? 1U : 0U}, {&received, receive ? 1U : 0U});
}

}  // namespace

void forward_passes(const Mesh& mesh, Stage& stage, Index passes) {
  for (Index pass = 0; pass < passes; ++pass) {
    trade(mesh, earlier, {}, stage.input(pass));
    stage.forward(pass);
    trade(mesh, later, stage.output(pass), {});
  }
}

void train_passes(const Mesh& mesh, Stage& stage, Index passes) {
  const Index ahead = std::min(passes, mesh.size(Group::pipeline) - mesh.rank(Group::pipeline) - 1);
  forward_passes(mesh, stage, ahead);
  if (ahead < passes) trade(mesh, earlier, {}, stage.input(ahead));
  for (Index pass = 0; pass < passes; ++pass) {
    const Index next = pass + ahead;
    if (next < passes) stage.forward(next);
    trade(mesh, later, next < passes ? stage.output(next) : Matrix{}, stage.gradient(pass));
    stage.backward(pass);
    trade(mesh, earlier, stage.gradient(pass), next + 1 < passes ? stage.input(next + 1) : Matrix{});
  }
}

}  // namespace sheaf
