#include "model/parameters.hpp"

#include <functional>
#include <numeric>

#include "kernels/adamw.hpp"

namespace sheaf {
namespace {

Index elements_of(const std::vector<Index>& shape) {
  return std::accumulate(shape.begin(), shape.end(), Index{1}, std::multiplies<>());
}

Index stride_of(const Parameter& parameter) { return round_up(parameter.cols, 8); }

Index padded_size(const Parameter& parameter) {
  return round_up(parameter.rows * stride_of(parameter), adamw_granule);
}

}  // namespace

Parameter& Parameters::declare(Parameter parameter) { return all_.emplace_back(std::move(parameter)); }

Parameter& Parameters::matrix(const std::vector<std::pair<std::string, Index>>& names_and_rows, Index cols,
                              Index row_multiple) {
  Parameter parameter{.cols = cols, .init = matrix_init()};
  for (const auto& [name, rows] : names_and_rows) {
    parameter.tensors.push_back({name, {rows, cols}, {{parameter.rows, rows}}});
    parameter.rows += rows;
  }
  parameter.rows = round_up(parameter.rows, row_multiple);
  return declare(std::move(parameter));
}

Parameter& Parameters::vector(const std::string& name, const std::vector<Index>& shape, Init init,
                              Role role) {
  return declare({.role = role,
                  .rows = 1,
                  .cols = elements_of(shape),
                  .init = init,
                  .tensors = {{name, shape, {{0, 1}}}}});
}

void Parameters::bind(Arena& weights, Arena& grads, bool trained) {
  for (const Role role : roles) {
    Index size = 0;
    for (const Parameter& parameter : all_) size += parameter.role == role ? padded_size(parameter) : 0;
    const DType type = role == Role::matrix ? type_ : DType::f32;
    FlatRange& flat = flat_.at(static_cast<std::size_t>(role));
    flat.weights.value = weights.matrix(type, 1, size);
    flat.weights.remainder = trained && type == DType::bf16 ? weights.take<std::int16_t>(size) : nullptr;
    flat.grad = trained ? grads.take<float>(size) : nullptr;

    Index first = 0;
    for (Parameter& parameter : all_) {
      if (parameter.role != role) continue;
      const auto at = [&](auto* flat_data) { return flat_data != nullptr ? flat_data + first : nullptr; };
      const Index stride = stride_of(parameter);
      parameter.weights = {
          {flat.weights.value.col_range(first, 0).data, type, parameter.rows, parameter.cols, stride},
          at(flat.weights.remainder)};
      parameter.grad = {at(flat.grad), DType::f32, parameter.rows, parameter.cols, stride};
      first += padded_size(parameter);
    }
  }
}

Index Parameters::count() const {
  Index total = 0;
  for (const Parameter& parameter : all_) {
    for (const NamedTensor& tensor : parameter.tensors) total += elements_of(tensor.shape);
  }
  return total;
}

}  // namespace sheaf
