#include "check/experts.hpp"

#include <algorithm>

#include "core/random.hpp"

namespace sheaf::check {

ExpertsProblem::ExpertsProblem(const ExpertsShape& sizes, std::vector<Piece> documents,
                               const std::vector<float>& appeal, std::uint64_t seed)
    : shape(sizes), pieces(std::move(documents)) {
  const auto rows = [&](std::uint64_t stream, float deviation) {
    return used_rows_of(normal_values(shape.rows * shape.hidden, 8 * seed + stream, deviation), pieces,
                        shape.hidden);
  };
  x = rows(0, 1);
  out = rows(1, 0.5F);
  out_grad = rows(2, 1);
  const Index weights = shape.experts * shape.width * shape.hidden;
  gate_up = normal_values(2 * weights, 8 * seed + 3, 1.5F / std::sqrt(static_cast<float>(shape.hidden)));
  down = normal_values(weights, 8 * seed + 4, 1 / std::sqrt(static_cast<float>(shape.width)));
  if (shape.biases) {
    biased = {1, shape.hidden - 4};
    gate_up_bias = normal_values(shape.experts * 2 * shape.width, 8 * seed + 6);
    down_bias = normal_values(shape.experts * biased.count, 8 * seed + 7);
  }

  const Random random(8 * seed + 5);
  std::uint64_t draw = 0;
  std::vector<double> arrival(shape.experts);
  for (Index row = 0; row < shape.rows; ++row) {
    // Weighted sampling without replacement (Efraimidis and Spirakis, 2006): the smallest exponential draws.
    for (Index e = 0; e < shape.experts; ++e)
      arrival[e] = (1e-9 - std::log1p(-random.uniform(draw++))) / appeal[e];
    for (Index k = 0; k < shape.top_k; ++k) {
      const auto first = std::ranges::min_element(arrival);
      choices.push_back(static_cast<std::int32_t>(first - arrival.begin()));
      probs.push_back(0.1F + static_cast<float>(random.uniform(draw++)));
      *first = INFINITY;
    }
  }
}

ExpertsRun::ExpertsRun(const Device& device, Experts& experts, const ExpertsProblem& problem)
    : experts_(experts), rig_(device), table_(rig_.table(problem.pieces, problem.shape.rows)) {
  const ExpertsShape& shape = problem.shape;
  const auto rows = [&](Index margin) {
    return rig_.with_margin(shape.type, shape.rows, shape.hidden, margin);
  };
  const auto gate_up = [&](DType type) {
    return rig_.matrix(type, shape.experts * 2 * shape.width, shape.hidden);
  };
  const auto down = [&](DType type) { return rig_.matrix(type, shape.experts * shape.hidden, shape.width); };
  args = {.dispatch =
              rig_.dispatch(table_, problem.choices, problem.probs, shape.experts, experts.slot_alignment()),
          .x = rows(8),
          .gate_up = gate_up(shape.type),
          .down = down(shape.type),
          .out = rows(16),
          .workspace = rig_.workspace(experts)};
  grads = {.out = rows(24),
           .x = rows(32),
           .prob = static_cast<float*>(rig_.poisoned(args.dispatch.slots * size_of(DType::f32))),
           .gate_up = gate_up(DType::f32),
           .down = down(DType::f32)};
  if (shape.biases) {
    for (ExpertBiases* biases : {&args.biases, &grads.biases}) {
      *biases = {rig_.matrix(DType::f32, shape.experts, 2 * shape.width),
                 rig_.matrix(DType::f32, shape.experts, problem.biased.count)};
    }
    args.first_biased = problem.biased.first;
  }
  load(problem);
}

void ExpertsRun::load(const ExpertsProblem& problem) const {
  rig_.write(table_, problem.pieces);
  rig_.write(args.dispatch, table_, problem.choices, problem.probs);
  rig_.write(args.x, problem.x);
  rig_.write(args.gate_up, problem.gate_up);
  rig_.write(args.down, problem.down);
  rig_.write(args.biases.gate_up, problem.gate_up_bias);
  rig_.write(args.biases.down, problem.down_bias);
  rig_.write(args.out, problem.out);
  rig_.write(grads.out, problem.out_grad);
}

void ExpertsRun::clear() const {
  rig_.clear(experts_, args.workspace, {grads.x, grads.gate_up, grads.down});
  rig_.device().fill(grads.prob, 0, args.dispatch.slots * size_of(DType::f32));
}

void ExpertsRun::enqueue(std::uint8_t litter) const {
  experts_.forward(args);
  rig_.device().fill(args.workspace.scratch, litter, experts_.scratch_bytes());
  experts_.backward(args, grads);
}

ExpertsResults ExpertsRun::results() const {
  const Device& device = rig_.device();
  const std::vector<float> of_slots = device.download(grads.prob, args.dispatch.slots);
  std::vector<float> of_choices;
  for (const Index slot : device.download(args.dispatch.slot_of, args.x.rows * args.dispatch.top_k)) {
    of_choices.push_back(slot < 0 ? 0 : of_slots[slot]);
  }
  return {rig_.read(args.out),         rig_.read(grads.x),    of_choices,
          rig_.read(grads.gate_up),    rig_.read(grads.down), rig_.read(grads.biases.gate_up),
          rig_.read(grads.biases.down)};
}

std::vector<Tensor> ExpertsRun::tensors() const {
  const auto [out, x, prob, gate_up, down, gate_up_bias, down_bias] = results();
  return {{"out", out},
          {"d_x", x},
          {"d_prob", prob},
          {"d_gate_up", gate_up, true},
          {"d_down", down, true},
          {"d_gate_up_bias", gate_up_bias, true},
          {"d_down_bias", down_bias, true}};
}

}  // namespace sheaf::check
