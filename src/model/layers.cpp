#include "model/layers.hpp"

#include "kernels/swiglu.hpp"

namespace sheaf {

void Linear::multiply(const Pass& pass, const Product& product) const {
  backend_.multiply(product);
  pass.enqueued(Part::products, {product.a, product.b, product.out, product.addend});
}

void Linear::forward(const Pass& pass, const Matrix& x, const Matrix& y, const Matrix& addend,
                     Index first_output) const {
  multiply(pass, linear(x, weight_.value().row_range(first_output, y.cols), y, addend));
}

void Linear::backward(const Pass& pass, const Matrix& x, const Matrix& dy, const Matrix& dx,
                      const Matrix& addend) const {
  multiply(pass, linear_weight_grad(dy, x, weight_.grad.row_range(0, dy.cols), pass.accumulate));
  multiply(pass, linear_input_grad(dy, weight_.value().row_range(0, dy.cols), dx, addend));
}

Norm::Norm(const ModelContext& context, const std::string& name, Index size)
    : device_(context.device()),
      offset_(context.config.zero_centered_norms ? 1 : 0),
      eps_(context.config.norm_eps),
      weight_(context.parameters.vector(name + ".weight", {size}, {Init::Kind::constant, 1 - offset_})) {}

void Norm::forward(const Pass& pass, const Matrix& x, const Matrix& out, const Matrix& angles) const {
  rms_norm(device_, args(x, angles), out);
  pass.enqueued(Part::norms, {x, out});
}

void Norm::backward(const Pass& pass, const Matrix& x, NormGrads grads, const Matrix& angles) const {
  grads.weight = weight_.grad_floats();
  grads.accumulate = pass.accumulate;
  rms_norm_backward(device_, args(x, angles), grads);
  pass.enqueued(Part::norms, {x, grads.out, grads.x, grads.add_to_x ? grads.x : Matrix{}});
}

GatedDown::GatedDown(const ModelContext& context, const std::string& name, Index width)
    : context_(context),
      width_(width),
      down_(context, context.parameters.matrix({{name + ".weight", context.config.hidden}}, width)) {}

GatedDown::Buffers GatedDown::lay_out(Arenas& arenas, Index rows) const {
  return {arenas.saved.matrix(context_.type, rows, 2 * width_),
          arenas.saved.matrix(context_.type, rows, width_),
          arenas.scratch.matrix(context_.type, rows, width_)};
}

void GatedDown::forward(const Pass& pass, const Buffers& buffers, const float* scale, const Matrix& addend,
                        const Matrix& out) const {
  swiglu(context_.device(), {buffers.gate_up, scale}, buffers.activation);
  pass.enqueued(Part::gates, {buffers.gate_up, buffers.activation});
  down_.forward(pass, buffers.activation, out, addend);
}

void GatedDown::backward(const Pass& pass, const Buffers& buffers, const float* scale, const Matrix& d_out,
                         const Matrix& d_gate_up, float* d_scale) const {
  down_.backward(pass, buffers.activation, d_out, buffers.d_activation);
  swiglu_backward(context_.device(), {buffers.gate_up, scale}, {buffers.d_activation, d_gate_up, d_scale});
  pass.enqueued(Part::gates, {buffers.gate_up, buffers.d_activation, d_gate_up});
}

}  // namespace sheaf
