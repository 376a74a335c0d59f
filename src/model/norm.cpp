#include "model/norm.hpp"

#include "kernels/rotary.hpp"

namespace sheaf {
namespace {

Parameter& declare(const ModelContext& context, const std::string& name, Index size, float value) {
  return context.parameters.vector(Group::stage, {Init::Kind::constant, value})
      .add_values(name, {size}, {0, size});
}

}  // namespace

Norm::Norm(const ModelContext& context, const std::string& name, Index size, Index streams)
    : Norm(context, name, streams * size, Kind::rms, context.spec.norm_eps,
           context.spec.zero_centered_norms ? 1 : 0) {
  streams_ = streams;
}

Norm::Norm(const ModelContext& context, const std::string& name, Index size, Kind kind, float eps,
           float offset)
    : device_(context.device()),
      eps_(eps),
      offset_(offset),
      weight_(declare(context, name + ".weight", size, 1 - offset)),
      bias_(kind == Kind::layer ? &declare(context, name + ".bias", size, 0) : nullptr) {}

Norm::Buffers Norm::lay_out(Arena& scratch, const Matrix& x, const Matrix& angles) const {
  return {x, angles, scratch.take<float>(norm_partials(device_, weight_.cols / streams_))};
}

NormArgs Norm::args_of(const Buffers& b, Index stream) const {
  const Index size = weight_.cols / streams_;
  return {of_stream(b.x, stream), size, weight_.floats() + stream * size, offset_, eps_, b.angles};
}

void Norm::forward(const Buffers& b, const Matrix& out) const {
  const PartScope part(Part::norms, {b.x, out});
  if (bias_ != nullptr)
    return layer_norm(device_, {b.x, weight_.floats(), bias_->floats(), eps_, b.statistics}, out);
  for (Index s = 0; s < streams_; ++s) rms_norm(device_, args_of(b, s), of_stream(out, s));
}

void Norm::backward(const Buffers& b, bool accumulate, const Matrix& d_out, const Matrix& dx,
                    bool add_to_dx) const {
  const PartScope part(Part::norms, {b.x, d_out, dx, add_to_dx ? dx : Matrix{}});
  if (bias_ != nullptr) {
    return layer_norm_backward(
        device_, {b.x, weight_.floats(), bias_->floats(), eps_, b.statistics},
        {d_out, dx, add_to_dx, weight_.grad_floats(), bias_->grad_floats(), b.partials});
  }
  for (Index s = 0; s < streams_; ++s) {
    auto* const d_weight = static_cast<float*>(of_stream(weight_.grad, s).data);
    rms_norm_backward(device_, args_of(b, s),
                      {of_stream(d_out, s), of_stream(dx, s), add_to_dx, d_weight, accumulate, b.partials});
  }
}

void Rotary::rotate(const Matrix& x, const Matrix& angles, bool inverse, const Matrix& out) const {
  const PartScope part(Part::norms, {x, out});
  rotate_heads(device_, x, head_size_, angles, inverse, out);
}

}  // namespace sheaf
