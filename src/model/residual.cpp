#include "model/residual.hpp"

#include "kernels/rows.hpp"
#include "parallel/row_exchange.hpp"

namespace sheaf {

Residual::Residual(const ModelContext& context, const std::string& norm_name)
    : context_(context),
      ranks_(context.mesh[Group::tensor]),
      norm_(context, norm_name, context.config.hidden) {}

Residual::Buffers Residual::lay_out(Arenas& arenas, const Pass& pass, const Linear* only_reader) const {
  const auto take = [&](Arena& arena) {
    return arena.matrix(context_.type, pass.table().rows, context_.config.hidden);
  };
  const bool deferred = only_reader != nullptr && only_reader->makes_input() && ranks_.size() == 1;
  return {deferred ? Matrix{} : take(arenas.saved), take(arenas.scratch),
          ranks_.size() > 1 ? take(arenas.scratch) : Matrix{}, norm_.take_partials(arenas.scratch)};
}

LinearInput Residual::enter(const Pass& pass, const Buffers& buffers, const Matrix& x) const {
  if (!buffers.normed) return norm_.as_input(x);
  norm_.forward(pass, x, own_rows(ranks_, buffers.normed));
  if (buffers.partial) {
    pass.run_part(Part::exchange, {buffers.normed}, [&] { all_gather_rows(ranks_, buffers.normed); });
  }
  return {buffers.normed};
}

Residual::Sum Residual::sum(const Buffers& buffers, const Matrix& x, const Matrix& out) {
  return buffers.partial ? Sum{buffers.partial, {}} : Sum{out, x};
}

void Residual::leave(const Pass& pass, const Buffers& buffers, const Matrix& x, const Matrix& out) const {
  if (!buffers.partial) return;
  pass.run_part(Part::exchange, {buffers.partial, x, out}, [&] {
    reduce_scatter_rows(ranks_, buffers.partial);
    gather_rows(context_.device(), {.from = own_rows(ranks_, buffers.partial), .addend = x}, out);
  });
}

void Residual::enter_backward(const Pass& pass, const Buffers& buffers, const Matrix& grad) const {
  if (!buffers.partial) return;
  pass.run_part(Part::exchange, {buffers.partial},
                [&] { ranks_.all_gather(grad.data, buffers.partial.data, bytes_of(grad)); });
}

void Residual::leave_backward(const Pass& pass, const Buffers& buffers, const Matrix& x, const Matrix& grad,
                              bool add) const {
  if (buffers.partial) {
    pass.run_part(Part::exchange, {buffers.d_normed}, [&] { reduce_scatter_rows(ranks_, buffers.d_normed); });
  }
  norm_.backward(pass, x,
                 {.out = own_rows(ranks_, buffers.d_normed),
                  .x = grad,
                  .add_to_x = add,
                  .partials = buffers.norm_partials});
}

}  // namespace sheaf
