#include "model/residual.hpp"

#include "kernels/rows.hpp"
#include "parallel/row_exchange.hpp"

namespace sheaf {

InputNorm::Buffers InputNorm::lay_out(Arenas& arenas, const Matrix& x, Readers readers) const {
  const auto take = [&](Arena& arena) { return arena.matrix(x.type, x.rows * ranks_.size(), x.cols); };
  const bool is_prologue = readers == Readers::one_linear && ranks_.size() == 1;
  return {norm_.lay_out(arenas.scratch, x),
          is_prologue ? norm_.as_prologue(x) : LinearInput{take(arenas.saved)}, take(arenas.scratch)};
}

void InputNorm::forward(const Buffers& b) const {
  if (b.normed.step != LinearInput::Step::none) return;
  norm_.forward(b.norm, own_rows(ranks_, b.normed.x));
  all_gather_rows(ranks_, b.normed.x);
}

void InputNorm::backward(const Buffers& b, bool accumulate, const Matrix& dx, bool add_to_dx) const {
  reduce_scatter_rows(ranks_, b.d_normed);
  norm_.backward(b.norm, accumulate, own_rows(ranks_, b.d_normed), dx, add_to_dx);
}

Residual::Buffers Residual::lay_out(Arenas& arenas, const Matrix& x, InputNorm::Readers readers) const {
  const bool adds_directly = ranks_.size() == 1 && context_.spec.residual_scale == 1;
  return {norm_.lay_out(arenas, x, readers),
          adds_directly ? Matrix{} : arenas.scratch.matrix(x.type, x.rows * ranks_.size(), x.cols)};
}

void Residual::leave(const Buffers& b, const Matrix& out) const {
  if (!b.partial || !out) return;
  reduce_scatter_rows(ranks_, b.partial);
  const PartScope part(Part::norms, {b.norm.x, out, out});
  add_scaled(context_.device(), context_.spec.residual_scale, own_rows(ranks_, b.partial), b.norm.x, out);
}

void Residual::enter_backward(const Buffers& b, const Matrix& grad) const {
  if (!b.partial) return;
  const bool is_scaled = context_.spec.residual_scale != 1;
  const Matrix own = is_scaled ? own_rows(ranks_, b.partial) : grad;
  const PartScope part(ranks_.size() > 1 ? Part::exchange : Part::norms, {grad, b.partial});
  if (is_scaled) add_scaled(context_.device(), context_.spec.residual_scale, grad, {}, own);
  ranks_.all_gather(own.data, b.partial.data, bytes_of(own));
}

}  // namespace sheaf
