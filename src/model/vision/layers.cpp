#include "model/vision/layers.hpp"

namespace sheaf {
namespace {

Norm declare_norm(const ModelContext& context, const std::string& name) {
  return {context, name, context.spec.vision->hidden, Norm::Kind::layer, 1e-6F};
}

}  // namespace

Parameter& declare_whole(const ModelContext& context, const std::string& name,
                         const std::vector<Index>& shape) {
  const Index rows = shape.front();
  const Index cols = NamedTensor{name, shape}.elements() / rows;
  Parameter& weight = context.parameters.matrix().add_rows(name, {rows, cols}, {0, rows});
  weight.tensors.front().shape = shape;
  return weight;
}

Linear declare_linear(const ModelContext& context, const std::string& name, const std::vector<Index>& shape,
                      Index stacked) {
  const Index outputs = shape.front();
  Parameter& weight = declare_whole(context, name + ".weight", shape);
  weight.tensors.front().stack = {outputs / stacked};
  return {context, weight,
          &context.parameters.vector(Group::world, {}).add_values(name + ".bias", {outputs}, {0, outputs})};
}

Normed::Normed(Arenas& arenas, DType type, const Matrix& x, float* work)
    : norm{.x = x, .partials = work, .statistics = arenas.saved.take<RowStatistics>(x.rows)} {
  const auto take = [&](Arena& arena) {
    return Matrix{arena.take<std::byte>(x.rows * x.cols * size_of(type)), type, x.rows, x.cols, x.cols};
  };
  out = take(arenas.saved);
  d_out = take(arenas.scratch);
}

GeluMlp::GeluMlp(const ModelContext& context, const std::string& norm_name, const std::string& prefix,
                 const Shape& shape)
    : context_(context),
      shape_(shape),
      norm_(declare_norm(context, norm_name)),
      first_(declare_linear(context, prefix + "linear_fc1",
                            {shape.width, shape.group * context.spec.vision->hidden})),
      second_(declare_linear(context, prefix + "linear_fc2", {shape.outputs, shape.width})) {}

Matrix GeluMlp::grouped(const Matrix& normed) const {
  const Index cols = normed.cols * shape_.group;
  return {normed.data, normed.type, normed.rows / shape_.group, cols, cols};
}

GeluMlp::Buffers GeluMlp::lay_out(Arenas& arenas, const Matrix& x, Index used) const {
  const Index rows = x.rows / shape_.group;
  const auto take = [&](Arena& arena) { return arena.matrix(context_.type, rows, shape_.width); };
  float* const work =
      arenas.scratch.take<float>(rows * std::max({first_.inputs(), shape_.width, shape_.outputs}));
  Buffers b{work, {arenas, context_.type, x, work}, take(arenas.saved), take(arenas.scratch)};
  // The buffers of the gradients are free in the forward pass, and hold the rounding errors then.
  const auto input = [&](const Linear& layer, const Matrix& value, const Matrix& error) {
    return layer.lay_out(arenas, {value, shape_.split_inputs ? error : Matrix{}}, work, used / shape_.group);
  };
  b.first = input(first_, grouped(b.normed.out), grouped(b.normed.d_out));
  b.second = input(second_, take(arenas.saved), b.d_activation);
  return b;
}

void GeluMlp::forward(const Buffers& b, const Matrix& out, const Matrix& addend) const {
  const Matrix& x = b.normed.norm.x;
  const Matrix exact{b.work, DType::f32, x.rows, x.cols, x.cols};
  norm_.forward(b.normed.norm, shape_.split_inputs ? exact : b.normed.out);
  if (shape_.split_inputs) round_in_two(context_.device(), exact, {b.normed.out, b.normed.d_out});
  first_.forward_gelu(b.first, shape_.kind, b.raised, b.second.x);
  second_.forward(b.second, out, addend);
}

void GeluMlp::backward(const Buffers& b, const Matrix& d_out, const Matrix& grad) const {
  const Activation gelu{Activation::Kind::tanh_gelu, b.d_activation, b.raised};
  if (!second_.backward(b.second, true, d_out, b.d_activation, {},
                        shape_.kind == Gelu::tanh ? gelu : Activation{}))
    gelu_backward(context_.device(), shape_.kind, b.raised, b.d_activation);
  first_.backward(b.first, true, b.d_activation, grouped(b.normed.d_out));
  norm_.backward(b.normed.norm, true, b.normed.d_out, grad, d_out.data == grad.data);
}

EncoderLayer::EncoderLayer(const ModelContext& context, Attention& attention, const std::string& prefix)
    : context_(context),
      attention_(attention),
      norm_(declare_norm(context, prefix + "norm1")),
      project_(declare_linear(context, prefix + "attn.qkv",
                              {3 * context.spec.vision->hidden, context.spec.vision->hidden}, 3)),
      rotary_(context, {}, context.spec.vision->head_size(), false),
      output_(declare_linear(context, prefix + "attn.proj", {project_.inputs(), project_.inputs()})),
      mlp_(context, prefix + "norm2", prefix + "mlp.",
           {.width = context.spec.vision->mlp_width, .outputs = project_.inputs()}) {}

EncoderLayer::Buffers EncoderLayer::lay_out(const PatchRows& rows, Arenas& arenas, const Matrix& x) const {
  const Index width = x.cols;
  const auto saved = [&](Index parts) { return arenas.saved.matrix(context_.type, x.rows, parts * width); };
  const auto scratch = [&](Index parts) {
    return arenas.scratch.matrix(context_.type, x.rows, parts * width);
  };
  const auto part = [&](const Matrix& all, Index index) { return all.col_range(index * width, width); };
  float* const work = arenas.scratch.take<float>(x.rows * 3 * width);
  const Normed normed(arenas, context_.type, x, work);
  const Matrix qkv = saved(3);
  const Matrix d_qkv = scratch(3);
  const Matrix mixed = saved(1);
  const Matrix middle = arenas.saved.matrix(DType::f32, x.rows, width);
  return {
      normed,
      project_.lay_out(arenas, {normed.out}, work, rows.used),
      qkv,
      d_qkv,
      {rows.table, rows.table, part(qkv, 0), part(qkv, 1), part(qkv, 2), mixed, arenas.workspace(attention_)},
      {scratch(1), part(d_qkv, 0), part(d_qkv, 1), part(d_qkv, 2)},
      output_.lay_out(arenas, {mixed}, work, rows.used),
      middle,
      mlp_.lay_out(arenas, middle, rows.used)};
}

void EncoderLayer::forward(const PatchRows& rows, Arenas arenas, const Matrix& x, const Matrix& out) const {
  const Buffers b = lay_out(rows, arenas, x);
  norm_.forward(b.normed.norm, b.normed.out);
  project_.forward(b.project, b.qkv);
  const Matrix qk = b.qkv.col_range(0, 2 * x.cols);
  rotary_.forward({qk, rows.angles}, qk);
  run(attention_, b.core);
  output_.forward(b.output, b.middle, x);
  mlp_.forward(b.mlp, out, b.middle);
}

void EncoderLayer::backward(const PatchRows& rows, Arenas arenas, const Matrix& x, const Matrix& grad) const {
  const Buffers b = lay_out(rows, arenas, x);
  mlp_.backward(b.mlp, grad, grad);
  output_.backward(b.output, true, grad, b.d_core.out);
  run(attention_, b.core, b.d_core);
  const Matrix d_qk = b.d_qkv.col_range(0, 2 * x.cols);
  rotary_.backward({.angles = rows.angles}, true, d_qk, d_qk);
  project_.backward(b.project, true, b.d_qkv, b.normed.d_out);
  norm_.backward(b.normed.norm, true, b.normed.d_out, grad, true);
}

}  // namespace sheaf
