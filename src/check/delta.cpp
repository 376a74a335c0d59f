#include "check/delta.hpp"

#include <algorithm>

namespace sheaf::check {
namespace {

std::vector<float> around(float mean, Index count, std::uint64_t seed) {
  std::vector<float> values = normal_values(count, seed, 0.25F);
  for (float& value : values) value += mean;
  return values;
}

}  // namespace

DeltaProblem::DeltaProblem(const DeltaShape& heads, std::vector<Piece> documents, float a_log)
    : shape(heads), pieces(std::move(documents)) {
  shape.slots = std::ssize(pieces);
  shape.rows = std::max<Index>(shape.rows, pieces.back().first_row + pieces.back().length + 5);
  const auto rows_of = [&](Index cols, std::uint64_t seed) {
    return used_rows_of(normal_values(shape.rows * cols, seed), pieces, cols);
  };
  inputs = {
      rows_of(shape.projected_width(), 1), normal_values(shape.conv_channels() * shape.conv_width, 2, 0.5F),
      around(a_log, shape.value_heads, 3), around(1, shape.value_heads, 4), around(1, shape.value_size, 5)};
  d_out = rows_of(shape.value_width(), 6);
}

std::vector<Tensor> tensors_of(const DeltaShape& shape, const DeltaResult& result) {
  const DeltaValues& grads = result.grads;
  std::vector<Tensor> tensors = {{"out", result.out},
                                 {"d_conv", grads.conv, true},
                                 {"d_a_log", grads.a_log, true},
                                 {"d_dt_bias", grads.dt_bias, true},
                                 {"d_norm", grads.norm, true}};
  const Index width = shape.projected_width();
  Index first = 0;
  for (const auto& [name, end] : {std::pair{"d_q", shape.key_width()},
                                  {"d_k", 2 * shape.key_width()},
                                  {"d_v", shape.z_column()},
                                  {"d_z", shape.b_column()},
                                  {"d_b", shape.a_column()},
                                  {"d_a", width}}) {
    std::vector<float>& part = tensors.emplace_back(Tensor{name, {}}).values;
    for (auto row = grads.projected.begin(); row != grads.projected.end(); row += width) {
      part.insert(part.end(), row + first, row + end);
    }
    first = end;
  }
  return tensors;
}

DeltaRun::DeltaRun(const Device& device, DeltaMixer& mixer, const DeltaProblem& problem)
    : mixer_(mixer), shape_(problem.shape), rig_(device) {
  const auto matrix = [&](Index cols) { return rig_.matrix(shape_.type, shape_.rows, cols); };
  const auto like = [&](const std::vector<float>& values) {
    return static_cast<float*>(rig_.poisoned(std::ssize(values) * Index{sizeof(float)}));
  };
  const DeltaValues& in = problem.inputs;
  args = {rig_.table(problem.pieces, shape_.rows),
          matrix(shape_.projected_width()),
          {rig_.array(in.conv), rig_.array(in.a_log), rig_.array(in.dt_bias), rig_.array(in.norm)},
          matrix(shape_.value_width()),
          rig_.workspace(mixer)};
  grads = {matrix(shape_.value_width()),
           matrix(shape_.projected_width()),
           {like(in.conv), like(in.a_log), like(in.dt_bias), like(in.norm)}};
  load(problem);
}

void DeltaRun::load(const DeltaProblem& problem) const {
  rig_.write(args.table, problem.pieces);
  rig_.write(args.projected, problem.inputs.projected);
  rig_.write(grads.out, problem.d_out);
}

void DeltaRun::clear() const { rig_.clear(mixer_, args.workspace, {args.out, grads.projected}); }

void DeltaRun::enqueue() const {
  mixer_.forward(args);
  rig_.device().fill(args.workspace.scratch, 0xff, mixer_.scratch_bytes());
  mixer_.backward(args, grads);
}

DeltaResult DeltaRun::result() const {
  const Device& device = rig_.device();
  const DeltaParameters& p = grads.parameters;
  return {rig_.read(args.out),
          {rig_.read(grads.projected), device.download(p.conv, shape_.conv_channels() * shape_.conv_width),
           device.download(p.a_log, shape_.value_heads), device.download(p.dt_bias, shape_.value_heads),
           device.download(p.norm, shape_.value_size)}};
}

}  // namespace sheaf::check
