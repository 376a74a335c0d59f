#include "model/adapter.hpp"

#include <cmath>

#include "kernels/affine.hpp"
#include "kernels/rows.hpp"

namespace sheaf {
namespace {

Matrix columns(const Matrix& matrix, IndexRange range) { return matrix.col_range(range.first, range.count); }

}  // namespace

std::optional<Adapter> Adapter::of(const ModelContext& context, const Parameter& weight) {
  std::vector<const NamedTensor*> tensors;
  for (const NamedTensor& tensor : weight.tensors) {
    if (context.tuning.adapted.contains(module_of(tensor.name))) tensors.push_back(&tensor);
  }
  return tensors.empty() ? std::nullopt : std::optional(Adapter(context, weight, tensors));
}

Init Adapter::first_values(Index inputs) {
  const float bound = 1 / std::sqrt(static_cast<float>(inputs));
  return {Init::Kind::uniform, -bound, 2 * bound};
}

Adapter::Adapter(const ModelContext& context, const Parameter& weight,
                 const std::vector<const NamedTensor*>& tensors)
    : backend_(context.backend), scale_(context.tuning.scale) {
  const Index rank = context.tuning.rank;
  const Index inputs = tensors.front()->shape.back();
  // Tensor ranks split A with the weight's inputs, or B with its outputs. All hold the other matrix whole.
  const bool splits_inputs = weight.cols < inputs;
  a_ = &context.parameters.matrix(splits_inputs ? weight.holders : Group::stage);
  a_->init = first_values(inputs);
  b_ = &context.parameters.matrix(splits_inputs ? Group::stage : weight.holders);
  b_->init = {};
  b_->rows = weight.rows;
  b_->cols = rank * std::ssize(tensors);
  for (const NamedTensor* tensor : tensors) {
    const std::string module = module_of(tensor->name);
    const IndexRange ranks{a_->rows, rank};
    a_->add_rows(module + std::string(lora_a_suffix), {rank, inputs}, {0, rank},
                 {tensor->parts.front().first % inputs, weight.cols});
    NamedTensor& b = b_->tensors.emplace_back(
        NamedTensor{module + std::string(lora_b_suffix), {tensor->shape.front(), rank}});
    for (const NamedTensor::Part& part : tensor->parts)
      b.parts.push_back({part.rows, ranks, part.first / inputs * rank, rank});
    for (const OutputRun& run : runs_of(*tensor, weight)) blocks_.push_back({run.outputs, ranks});
  }
}

Adapter::Buffers Adapter::lay_out(Arenas& arenas, DType type, Index rows) const {
  return {arenas.scratch.matrix(DType::f32, rows, a_->rows), arenas.saved.matrix(type, rows, a_->rows),
          arenas.scratch.matrix(type, rows, a_->rows)};
}

Gemm Adapter::forward(const Buffers& b, const Matrix& x) const {
  backend_.multiply(linear(x, a_->value(), b.sums));
  add_scaled(backend_.device(), scale_, b.sums, {}, b.reduced);
  return linear(b.reduced, b_->value(), {});
}

Gemm Adapter::backward(const Buffers& b, bool accumulate, const Matrix& x, const Matrix& dy, const Matrix& dx,
                       const Matrix& addend) const {
  const Device& device = backend_.device();
  const Matrix& d_b = b_->grad;
  if (!accumulate) device.fill(d_b.data, 0, d_b.rows * d_b.stride * size_of(d_b.type));
  for (const auto& [outputs, ranks] : blocks_) {
    backend_.multiply(linear_wgrad(columns(dy, outputs), columns(b.reduced, ranks),
                                   columns(d_b.row_range(outputs.first, outputs.count), ranks), accumulate));
  }
  backend_.multiply(linear_dgrad(dy, b_->value(), b.sums));
  add_scaled(device, scale_, b.sums, {}, b.d_reduced);
  backend_.multiply(linear_wgrad(b.d_reduced, x, a_->grad, accumulate));
  return linear_dgrad(b.d_reduced, a_->value(), dx, addend);
}

}  // namespace sheaf
