#include "model/parameters.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "core/error.hpp"

namespace sheaf {
namespace {

NamedTensor& find_or_add(std::deque<NamedTensor>& tensors, const std::string& name,
                         const std::vector<Index>& shape) {
  const auto found = std::ranges::find(tensors, name, &NamedTensor::name);
  return found != tensors.end() ? *found : tensors.emplace_back(NamedTensor{name, shape});
}

}  // namespace

Index NamedTensor::elements() const {
  return std::accumulate(shape.begin(), shape.end(), Index{1}, std::multiplies<>());
}

Parameter& Parameter::add_rows(const std::string& name, const std::vector<Index>& shape,
                               IndexRange stored_rows) {
  return add_rows(name, shape, stored_rows, {0, shape.back()});
}

Parameter& Parameter::add_rows(const std::string& name, const std::vector<Index>& shape,
                               IndexRange stored_rows, IndexRange stored_cols) {
  std::vector<NamedTensor::Part>& parts = find_or_add(tensors, name, shape).parts;
  const NamedTensor::Part part{{rows, stored_rows.count},
                               {0, stored_cols.count},
                               stored_rows.first * shape.back() + stored_cols.first,
                               shape.back()};
  auto* const last = parts.empty() ? nullptr : &parts.back();
  if (last != nullptr && last->rows.end() == rows &&
      last->first + last->rows.count * last->stride == part.first) {
    last->rows.count += part.rows.count;
  } else {
    parts.push_back(part);
  }
  rows += stored_rows.count;
  cols = stored_cols.count;
  return *this;
}

Parameter& Parameter::add_values(const std::string& name, const std::vector<Index>& shape,
                                 IndexRange values) {
  find_or_add(tensors, name, shape)
      .parts.push_back({{0, 1}, {cols, values.count}, values.first, values.count});
  cols += values.count;
  return *this;
}

std::vector<OutputRun> runs_of(const NamedTensor& tensor, const Parameter& own) {
  std::vector<OutputRun> runs;
  for (Index row = 0; const NamedTensor::Part& part : tensor.parts) {
    if (!runs.empty() && runs.back().outputs.end() == part.rows.first) {
      runs.back().outputs.count += part.rows.count;
    } else if (part.rows.count > 0) {
      runs.push_back({part.rows, &own, row});
    }
    row += part.rows.count;
  }
  return runs;
}

void Parameters::begin_encoder(float init_deviation) {
  deviation_ = init_deviation;
  group_ = ParameterGroup::encoder;
  layer_ = no_layer;
}

Parameter& Parameters::add(Parameter parameter) {
  parameter.group = group_;
  if (group_ == ParameterGroup::encoder) parameter.holders = Group::world;
  return all_.emplace_back(std::move(parameter));
}

Parameter& Parameters::matrix(Group holders) {
  return add({.holders = holders, .init = {Init::Kind::normal, 0, deviation_}, .layer = layer_});
}

Parameter& Parameters::vector(Group holders, Init init, ParameterKind kind) {
  // Vectors are small, so they are reduced together after the backward pass.
  return add({.kind = kind, .holders = holders, .init = init, .rows = 1, .layer = no_layer});
}

std::vector<Parameter*> Parameters::unfuse(Parameter& fused) {
  const Parameter whole = fused;
  const bool is_matrix = whole.kind == ParameterKind::matrix;
  std::vector<Parameter*> apart;
  for (const NamedTensor& tensor : whole.tensors) {
    Parameter& one = *apart.emplace_back(apart.empty() ? &fused : &all_.emplace_back(whole));
    one.tensors = {tensor};
    Index& size = is_matrix ? one.rows : one.cols;
    size = 0;
    for (NamedTensor::Part& part : one.tensors.front().parts) {
      IndexRange& range = is_matrix ? part.rows : part.cols;
      range.first = std::exchange(size, size + range.count);
    }
  }
  return apart;
}

void Parameters::freeze(const Tuning& tuning) {
  for (Parameter& parameter : all_) {
    parameter.is_frozen = !tuning.trains(parameter.tensors.front().name);
    parameter.trainable = !parameter.is_frozen && !parameter.is_state;
    for (const NamedTensor& tensor : parameter.tensors) {
      if (tuning.trains(tensor.name) == parameter.is_frozen) fail("{} cannot be frozen apart", tensor.name);
    }
  }
}

bool Parameters::is_elsewhere(const std::string& name) const {
  return std::ranges::any_of(elsewhere_, [&](const std::string& prefix) { return name.starts_with(prefix); });
}

Index Parameters::count(bool only_trainable) const {
  Index total = 0;
  for (const Parameter& parameter : all_) {
    if (only_trainable && !parameter.trainable) continue;
    for (const NamedTensor& tensor : parameter.tensors) total += tensor.elements();
  }
  return total;
}

}  // namespace sheaf
