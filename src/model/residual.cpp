#include "model/residual.hpp"

#include "kernels/rows.hpp"
#include "parallel/row_exchange.hpp"

namespace sheaf {

InputNorm::InputNorm(const ModelContext& context, const std::string& name, bool joins)
    : ranks_(context.mesh[Group::tensor]), hidden_(context.spec.hidden) {
  if (context.spec.streams > 1) {
    mixer_.emplace(context, name + '.', joins);
  } else {
    norm_.emplace(context, name, hidden_);
  }
}

InputNorm::Buffers InputNorm::lay_out(Arenas& arenas, const Matrix& x, Readers readers) const {
  const auto take = [&](Arena& arena) { return arena.matrix(x.type, x.rows * ranks_.size(), hidden_); };
  if (mixer_) return {{x}, {take(arenas.saved)}, take(arenas.scratch), mixer_->lay_out(arenas, x)};
  const bool is_prologue = readers == Readers::one_linear && ranks_.size() == 1;
  return {norm_->lay_out(arenas.scratch, x),
          is_prologue ? norm_->as_prologue(x) : LinearInput{take(arenas.saved)}, take(arenas.scratch)};
}

void InputNorm::forward(const Buffers& b) const {
  if (b.normed.step != LinearInput::Step::none) return;
  const Matrix own = own_rows(ranks_, b.normed.x);
  mixer_ ? mixer_->forward(b.mixer, own) : norm_->forward(b.norm, own);
  all_gather_rows(ranks_, b.normed.x);
}

void InputNorm::backward(const Buffers& b, bool accumulate, const Matrix& dx, bool add_to_dx) const {
  reduce_scatter_rows(ranks_, b.d_normed);
  const Matrix own = own_rows(ranks_, b.d_normed);
  mixer_ ? mixer_->backward(b.mixer, accumulate, own, dx, add_to_dx)
         : norm_->backward(b.norm, accumulate, own, dx, add_to_dx);
}

Residual::Buffers Residual::lay_out(Arenas& arenas, const Matrix& x, InputNorm::Readers readers) const {
  const ModelSpec& spec = context_.spec;
  const bool adds_directly = ranks_.size() == 1 && spec.residual_scale == 1 && spec.streams == 1;
  return {norm_.lay_out(arenas, x, readers),
          adds_directly ? Matrix{} : arenas.scratch.matrix(x.type, x.rows * ranks_.size(), spec.hidden),
          spec.streams > 1 ? arenas.saved.matrix(x.type, x.rows, spec.hidden) : Matrix{}};
}

void Residual::leave(const Buffers& b, const Matrix& out) const {
  if (!b.partial || !b.target(out)) return;
  reduce_scatter_rows(ranks_, b.partial);
  const PartScope part(Part::norms, {b.norm.x, out, out});
  const Device& device = context_.device();
  const Matrix own = own_rows(ranks_, b.partial);
  if (!b.branch) return add_scaled(device, context_.spec.residual_scale, own, b.norm.x, out);
  copy_rows(device, own, b.branch);
  if (out) spread_to_streams(device, b.mixer.values.weights, own, b.norm.x, out);
}

void Residual::enter_backward(const Buffers& b, const Matrix& grad) const {
  if (!b.partial) return;
  const bool is_scaled = context_.spec.residual_scale != 1;
  const Matrix own = is_scaled || b.branch ? own_rows(ranks_, b.partial) : grad;
  const PartScope part(ranks_.size() > 1 ? Part::exchange : Part::norms, {grad, b.partial});
  if (is_scaled) add_scaled(context_.device(), context_.spec.residual_scale, grad, {}, own);
  if (b.branch) {
    sum_streams(context_.device(), b.mixer.values.weights, grad, own);
    dot_streams(context_.device(), grad, b.branch, b.mixer.grads.weights);
  }
  ranks_.all_gather(own.data, b.partial.data, bytes_of(own));
}

}  // namespace sheaf
