#include "model/encoder_layers.hpp"

#include "kernels/rotary.hpp"

namespace sheaf {
namespace {

constexpr float norm_eps = 1e-6F;

}  // namespace

const Parameter& EncoderContext::declare_matrix(const std::string& name,
                                                const std::vector<Index>& shape) const {
  const Index rows = shape.front();
  const Index cols = NamedTensor{name, shape}.elements() / rows;
  Parameter& weight =
      parameters.matrix(Group::world).add_rows(encoder_prefix + name, {rows, cols}, {0, rows});
  weight.tensors.front().shape = shape;
  weight.init.second = config.init_std;
  weight.layer = Parameters::no_layer;
  weight.tower = tower;
  return weight;
}

const Parameter& EncoderContext::declare_vector(const std::string& name, Index size, float value) const {
  Parameter& vector = parameters.vector(Group::world, {Init::Kind::constant, value});
  vector.tower = tower;
  return vector.add_values(encoder_prefix + name, {size}, {0, size});
}

Affine::Affine(const EncoderContext& context, const std::string& name, const std::vector<Index>& shape)
    : backend_(context.backend),
      weight_(context.declare_matrix(name + ".weight", shape)),
      bias_(context.declare_vector(name + ".bias", shape.front(), 0)) {}

Matrix Affine::multiply(const Rounded& x, float* work) const {
  const Matrix sums{work, DType::f32, x.value.rows, weight_.rows, weight_.rows};
  backend_.multiply(linear(x.value, weight_.value(), sums));
  if (x.rest) backend_.multiply(linear(x.rest, weight_.value(), sums, sums));
  return sums;
}

void Affine::forward(const Rounded& x, Index used, float* work, const Matrix& y, const Matrix& addend) const {
  add_bias(backend_.device(), multiply(x, work), bias_.floats(), addend, used, y);
}

void Affine::activate(Gelu kind, const Rounded& x, Index used, float* work, const Matrix& y,
                      const Rounded& activation) const {
  add_bias_gelu(backend_.device(), kind, multiply(x, work), bias_.floats(), used, y, activation);
}

void Affine::backward(const Matrix& x, const Matrix& dy, float* work, const Matrix& dx) const {
  bias_gradient(backend_.device(), dy, work, bias_.grad_floats());
  backend_.multiply(linear_weight_grad(dy, x, weight_.grad, true));
  if (dx) backend_.multiply(linear_input_grad(dy, weight_.value(), dx));
}

LayerNorm::LayerNorm(const EncoderContext& context, const std::string& name)
    : context_(context),
      weight_(context.declare_vector(name + ".weight", context.config.hidden, 1)),
      bias_(context.declare_vector(name + ".bias", context.config.hidden, 0)) {}

LayerNorm::Buffers LayerNorm::lay_out(Arenas& arenas, Index rows) const {
  const Index width = weight_.cols;
  const auto take = [&](Arena& arena) {
    return Matrix{arena.take<std::byte>(rows * width * size_of(context_.type)), context_.type, rows, width,
                  width};
  };
  return {take(arenas.saved), take(arenas.scratch), arenas.saved.take<RowStatistics>(rows)};
}

LayerNormArgs LayerNorm::args(const Buffers& buffers, const Matrix& x) const {
  return {x, weight_.floats(), bias_.floats(), norm_eps, buffers.statistics};
}

void LayerNorm::forward(const Buffers& buffers, const Matrix& x, float* work) const {
  const Matrix exact{work, DType::f32, x.rows, x.cols, x.cols};
  layer_norm(context_.device(), args(buffers, x), exact ? exact : buffers.out);
  if (exact) round_in_two(context_.device(), exact, {buffers.out, buffers.d_out});
}

void LayerNorm::backward(const Buffers& buffers, const Matrix& x, float* work, const Matrix& grad,
                         bool add) const {
  layer_norm_backward(context_.device(), args(buffers, x),
                      {buffers.d_out, grad, add, weight_.grad_floats(), bias_.grad_floats(), work});
}

GeluMlp::GeluMlp(const EncoderContext& context, const std::string& norm_name, const std::string& prefix,
                 const Shape& shape)
    : context_(context),
      shape_(shape),
      norm_(context, norm_name),
      first_(context, prefix + "linear_fc1", {shape.width, shape.group * context.config.hidden}),
      second_(context, prefix + "linear_fc2", {shape.outputs, shape.width}) {}

Matrix GeluMlp::grouped(const Matrix& normed) const {
  const Index cols = normed.cols * shape_.group;
  return {normed.data, normed.type, normed.rows / shape_.group, cols, cols};
}

GeluMlp::Buffers GeluMlp::lay_out(Arenas& arenas, Index rows) const {
  const auto take = [&](Arena& arena) {
    return arena.matrix(context_.type, rows / shape_.group, shape_.width);
  };
  const Index widest = std::max({shape_.group * context_.config.hidden, shape_.width, shape_.outputs});
  return {norm_.lay_out(arenas, rows), take(arenas.saved), take(arenas.saved), take(arenas.scratch),
          arenas.scratch.take<float>(rows / shape_.group * widest)};
}

void GeluMlp::forward(const Buffers& buffers, const Matrix& x, Index used, const Matrix& out,
                      const Matrix& addend) const {
  // The rests lie where the backward pass will put the gradients.
  const bool two = shape_.two_parts;
  const Rounded normed{grouped(buffers.norm.out), two ? grouped(buffers.norm.d_out) : Matrix{}};
  const Rounded activation{buffers.activation, two ? buffers.d_activation : Matrix{}};
  norm_.forward(buffers.norm, x, two ? buffers.work : nullptr);
  first_.activate(shape_.kind, normed, used / shape_.group, buffers.work, buffers.raised, activation);
  second_.forward(activation, used / shape_.group, buffers.work, out, addend);
}

void GeluMlp::backward(const Buffers& buffers, const Matrix& x, const Matrix& d_out,
                       const Matrix& grad) const {
  second_.backward(buffers.activation, d_out, buffers.work, buffers.d_activation);
  gelu_backward(context_.device(), shape_.kind, buffers.raised, buffers.d_activation);
  first_.backward(grouped(buffers.norm.out), buffers.d_activation, buffers.work, grouped(buffers.norm.d_out));
  norm_.backward(buffers.norm, x, buffers.work, grad, d_out.data == grad.data);
}

EncoderLayer::EncoderLayer(const EncoderContext& context, const std::string& prefix)
    : context_(context),
      norm_(context, prefix + "norm1"),
      project_(context, prefix + "attn.qkv", {3 * context.config.hidden, context.config.hidden}),
      output_(context, prefix + "attn.proj", {context.config.hidden, context.config.hidden}),
      mlp_(context, prefix + "norm2", prefix + "mlp.",
           {.width = context.config.mlp_width, .outputs = context.config.hidden}) {}

EncoderLayer::Buffers EncoderLayer::lay_out(Arenas& arenas, const PatchRows& rows) const {
  const PieceTable& table = rows.table;
  const Index width = context_.config.hidden;
  const auto saved = [&](Index parts) {
    return arenas.saved.matrix(context_.type, table.rows, parts * width);
  };
  const auto scratch = [&](Index parts) {
    return arenas.scratch.matrix(context_.type, table.rows, parts * width);
  };
  const auto part = [&](const Matrix& all, Index index) { return all.col_range(index * width, width); };
  Buffers b{norm_.lay_out(arenas, table.rows), saved(3), scratch(3), saved(2), scratch(2)};
  b.core = {table,
            table,
            part(b.turned, 0),
            part(b.turned, 1),
            part(b.qkv, 2),
            saved(1),
            arenas.workspace(context_.attention)};
  b.d_core = {scratch(1), part(b.d_turned, 0), part(b.d_turned, 1), part(b.d_qkv, 2)};
  b.middle = arenas.saved.matrix(DType::f32, table.rows, width);
  b.work = arenas.scratch.take<float>(table.rows * 3 * width);
  b.mlp = mlp_.lay_out(arenas, table.rows);
  return b;
}

void EncoderLayer::forward(const PatchRows& rows, Arenas arenas, const Matrix& x, const Matrix& out) const {
  const Buffers b = lay_out(arenas, rows);
  norm_.forward(b.norm, x);
  project_.forward({b.norm.out}, rows.used, b.work, b.qkv);
  rotate_heads(context_.device(), b.qkv.col_range(0, b.turned.cols), context_.config.head_size(), rows.angles,
               false, b.turned);
  context_.attention.forward(b.core);
  output_.forward({b.core.out}, rows.used, b.work, b.middle, x);
  mlp_.forward(b.mlp, b.middle, rows.used, out, b.middle);
}

void EncoderLayer::backward(const PatchRows& rows, Arenas arenas, const Matrix& x, const Matrix& grad) const {
  const Buffers b = lay_out(arenas, rows);
  mlp_.backward(b.mlp, b.middle, grad, grad);
  output_.backward(b.core.out, grad, b.work, b.d_core.out);
  context_.attention.backward(b.core, b.d_core);
  rotate_heads(context_.device(), b.d_turned, context_.config.head_size(), rows.angles, true,
               b.d_qkv.col_range(0, b.turned.cols));
  project_.backward(b.norm.out, b.d_qkv, b.work, b.norm.d_out);
  norm_.backward(b.norm, x, b.work, grad, true);
}

}  // namespace sheaf
