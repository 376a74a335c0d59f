#include "model/stream_mixer.hpp"

namespace sheaf {
namespace {

using Kind = Squash::Kind;

Linear declare_down(const ModelContext& context, const std::string& prefix, bool joins) {
  const ModelSpec& spec = context.spec;
  Parameter& weight = context.parameters.matrix(Group::stage)
                          .add_rows(prefix + "input_mix_weight_down.weight",
                                    {spec.stream_rank, spec.stream_width()}, {0, spec.stream_rank});
  if (joins)
    weight.add_rows(prefix + "block_inject_weight.weight", {spec.streams, spec.stream_width()},
                    {0, spec.streams});
  return {context, weight, nullptr, Linear::Fp8::never};
}

Linear declare_up(const ModelContext& context, const std::string& prefix) {
  const Index width = context.spec.stream_width();
  return {context,
          context.parameters.matrix(Group::stage)
              .add_rows(prefix + "input_mix_weight_up.weight", {width, context.spec.stream_rank}, {0, width}),
          nullptr, Linear::Fp8::never};
}

}  // namespace

StreamMixer::StreamMixer(const ModelContext& context, const std::string& prefix, bool joins)
    : device_(context.device()),
      streams_(context.spec.streams),
      norm_(context, prefix + "hc_norm", context.spec.hidden, streams_),
      down_(declare_down(context, prefix, joins)),
      up_(declare_up(context, prefix)) {}

StreamMixer::Buffers StreamMixer::lay_out(Arenas& arenas, const Matrix& x) const {
  const auto take = [&](Arena& arena, DType low) {
    return Rows{arena.matrix(x.type, x.rows, x.cols), arena.matrix(low, x.rows, down_.outputs()),
                arena.matrix(x.type, x.rows, up_.inputs()), arena.matrix(x.type, x.rows, x.cols),
                arena.matrix(DType::f32, x.rows, down_.outputs() - up_.inputs())};
  };
  Buffers b{norm_.lay_out(arenas.scratch, x), take(arenas.saved, DType::f32), take(arenas.scratch, x.type)};
  b.down = down_.lay_out(arenas, {b.values.z}, nullptr, x.rows);
  b.up = up_.lay_out(arenas, {b.values.active}, nullptr, x.rows);
  return b;
}

void StreamMixer::forward(const Buffers& b, const Matrix& out) const {
  const Rows& r = b.values;
  norm_.forward(b.norm, r.z);
  down_.forward(b.down, r.low);
  {
    const PartScope part(Part::gates, {r.low, r.active});
    squash(device_, function(Kind::silu), lowered(r), r.active);
    squash(device_, function(Kind::twice_sigmoid), injected(r), r.weights);
  }
  up_.forward(b.up, r.gates);
  const PartScope part(Part::gates, {r.z, r.gates, out});
  mix_streams(device_, r.z, r.gates, out);
}

void StreamMixer::backward(const Buffers& b, bool accumulate, const Matrix& d_out, const Matrix& dx,
                           bool add_to_dx) const {
  const Rows& r = b.values;
  const Rows& d = b.grads;
  {
    const PartScope part(Part::gates, {r.z, r.gates, d_out, d.z, d.gates});
    mix_streams_backward(device_, r.z, r.gates, d_out, d.z, d.gates);
  }
  up_.backward(b.up, accumulate, d.gates, d.active);
  {
    const PartScope part(Part::gates, {r.low, d.active, d.low});
    squash_backward(device_, function(Kind::silu), lowered(r), d.active, lowered(d));
    squash_backward(device_, function(Kind::twice_sigmoid), injected(r), d.weights, injected(d));
  }
  down_.backward(b.down, accumulate, d.low, d.z, d.z);
  norm_.backward(b.norm, accumulate, d.z, dx, add_to_dx);
}

}  // namespace sheaf
