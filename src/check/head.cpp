#include "check/head.hpp"

#include "core/random.hpp"

namespace sheaf::check {

HeadProblem::HeadProblem(const HeadShape& sizes, std::uint64_t seed)
    : shape(sizes),
      x(normal_values(shape.rows * shape.hidden, 3 * seed)),
      weight(normal_values(shape.vocabulary * shape.hidden, 3 * seed + 1,
                           1 / std::sqrt(static_cast<float>(shape.hidden)))) {
  const Random random(3 * seed + 2);
  for (Index row = 0; row < shape.rows; ++row) {
    const Index drawn = row < 2 ? row * (shape.vocabulary - 1) : Index(random.bits(row) % shape.vocabulary);
    targets.push_back((row + seed) % 7 == 6 ? -100 : static_cast<std::int32_t>(drawn));
  }
}

HeadRun::HeadRun(const Device& device, Head& head, const HeadProblem& problem)
    : head_(head),
      rig_(device),
      targets_(rig_.array(problem.targets)),
      losses_(rig_.matrix(DType::f32, 1, problem.shape.rows)) {
  const HeadShape& shape = problem.shape;
  args = {.x = rig_.with_margin(shape.type, shape.rows, shape.hidden, 8),
          .weight = rig_.matrix(shape.type, shape.vocabulary, shape.hidden),
          .targets = targets_,
          .losses = static_cast<float*>(losses_.data),
          .workspace = rig_.workspace(head)};
  grads = {.scale = rig_.array(std::vector{HeadProblem::scale}),
           .x = rig_.with_margin(shape.type, shape.rows, shape.hidden, 16),
           .weight = rig_.matrix(DType::f32, shape.vocabulary, shape.hidden)};
  load(problem);
}

void HeadRun::load(const HeadProblem& problem) const {
  rig_.write(args.x, problem.x);
  rig_.write(args.weight, problem.weight);
  rig_.device().upload<std::int32_t>(targets_, problem.targets);
}

void HeadRun::clear() const { rig_.clear(head_, args.workspace, {losses_, grads.x, grads.weight}); }

std::vector<float> HeadRun::losses_alone() const {
  rig_.device().fill(losses_.data, 0xff, losses_.cols * size_of(DType::f32));
  head_.forward(args);
  return rig_.read(losses_);
}

HeadResults HeadRun::results() const {
  return {rig_.read(losses_), rig_.read(grads.x), rig_.read(grads.weight)};
}

std::vector<Tensor> HeadRun::tensors() const {
  const auto [losses, x, weight] = results();
  return {{"losses", losses}, {"d_x", x}, {"d_weight", weight, true}, {"losses alone", losses_alone()}};
}

}  // namespace sheaf::check
