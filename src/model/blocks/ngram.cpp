#include "model/blocks/ngram.hpp"

#include "kernels/dilated_conv.hpp"
#include "kernels/embedding.hpp"
#include "kernels/rows.hpp"
#include "kernels/streams.hpp"
#include "model/linear.hpp"
#include "model/norm.hpp"
#include "parallel/row_exchange.hpp"

namespace sheaf {
namespace {

Parameter& declare_table(const NgramSpec& spec, const ModelContext& context, Index layer) {
  Parameter& table = context.parameters.matrix();
  table.stays_in_files = context.shape.fetches_ngrams;
  return table.add_rows(context.layer_prefix(layer) + ngram_table_name, {spec.table_rows, spec.head_size},
                        context.tensor_range(spec.table_rows));
}

/// Its outputs are [each stream's key | the value].
Linear declare_projection(const NgramSpec& spec, const ModelContext& context, const std::string& prefix) {
  Parameter& weight = context.parameters.matrix(Group::stage);
  for (const auto& [name, rows] :
       {std::pair{"key_proj", context.spec.stream_width()}, {"value_proj", context.spec.hidden}})
    weight.add_rows(prefix + name + ".weight", {rows, spec.width()}, {0, rows});
  return {context, weight, nullptr, Linear::Fp8::never};
}

/// Tensor ranks split the table as they do the embedding, and each gates its own rows. The convolution needs
/// whole documents, so for it both they and the context ranks exchange their rows for channels.
///
/// Its work is in no region of its own, since the mixer has the layer's.
class NgramBlock final : public Block {
 public:
  NgramBlock(const NgramSpec& spec, const ModelContext& context, Index layer, const std::string& prefix)
      : spec_(spec),
        context_(context),
        device_(context.device()),
        ranks_(context.mesh[Group::tensor]),
        held_(context.tensor_range(spec.table_rows)),
        channels_(context.tensor_range(context.spec.stream_width())),
        agreement_{Squash::Kind::sigmoid_of_root, 1 / std::sqrt(static_cast<float>(context.spec.hidden))},
        table_(declare_table(spec, context, layer)),
        project_(declare_projection(spec, context, prefix)),
        key_norm_(context, prefix + "norm_key", context.spec.hidden, spec.streams),
        query_norm_(context, prefix + "norm_query", context.spec.hidden, spec.streams),
        conv_norm_(context, prefix + "norm_conv", context.spec.hidden, spec.streams),
        taps_(context.parameters.vector(Group::replicas, {}, ParameterKind::filter)
                  .add_values(prefix + "conv1d.weight", {context.spec.stream_width(), 1, spec.conv_width},
                              channels_.times(spec.conv_width))),
        mixer_(spec.mixer.build(context, layer)) {}

  void plan(const Microbatch& mb, Arenas& arenas, const Matrix& x) const override {
    const Buffers b = lay_out(mb, arenas, x);
    mixer_->plan(mb, arenas, b.joined);
  }

  void forward(const Microbatch& mb, Arenas arenas, const Matrix& x, const Matrix& out) const override {
    const Buffers b = lay_out(mb, arenas, x);
    const Rows& r = b.values;
    look_up(mb, r.embedded);
    project_.forward(b.project, r.projected);
    key_norm_.forward(b.key_norm, r.keys);
    query_norm_.forward(b.query_norm, r.queries);
    {
      const PartScope part(Part::gates, {r.keys, r.queries, r.gated});
      dot_streams(device_, r.keys, r.queries, r.dots);
      squash(device_, agreement_, r.dots, r.gates);
      spread_to_streams(device_, r.gates, value_of(r), {}, r.gated);
    }
    conv_norm_.forward(b.conv_norm, own_rows(ranks_, r.input.rows));
    by_channel(b, r.input, [&] { convolve(device_, b.conv, b.output.channels); });
    {
      const PartScope part(Part::norms, {x, r.gated, r.gated, b.joined});
      const Matrix convolved = own_rows(ranks_, b.output.rows);
      add_scaled(device_, 1, r.gated, convolved, convolved);
      add_scaled(device_, 1, convolved, x, b.joined);
    }
    mixer_->forward(mb, arenas, b.joined, out);
  }

  void backward(const Microbatch& mb, Arenas arenas, const Matrix& x, const Matrix& grad) const override {
    const Buffers b = lay_out(mb, arenas, x);
    const Rows& r = b.values;
    const Rows& d = b.grads;
    mixer_->backward(mb, arenas, b.joined, grad);
    {
      const PartScope part(Part::embedding, {grad, grad, grad, mb.accumulate ? Matrix{} : table_.grad});
      for (const Parameter* sparse : {&table_, &taps_}) {
        if (sparse->grad && !mb.accumulate) device_.fill(sparse->grad.data, 0, bytes_of(sparse->grad));
      }
      for (const Matrix& copy : {d.gated, own_rows(ranks_, d.input.rows)}) copy_rows(device_, grad, copy);
    }
    by_channel(b, d.input, [&] {
      float* const d_taps = taps_.grad ? taps_.grad_floats() + first_tap() : nullptr;
      convolve_backward(device_, b.conv, d.input.channels, b.output.channels, d_taps, true);
    });
    conv_norm_.backward(b.conv_norm, mb.accumulate, own_rows(ranks_, b.output.rows), d.gated, true);
    {
      const PartScope part(Part::gates, {d.gated, d.gated, r.keys, r.queries, d.keys, d.queries});
      sum_streams(device_, r.gates, d.gated, value_of(d));
      dot_streams(device_, d.gated, value_of(r), d.gates);
      squash_backward(device_, agreement_, r.dots, d.gates, d.dots);
      spread_to_streams(device_, d.dots, r.queries, {}, d.keys);
      spread_to_streams(device_, d.dots, r.keys, {}, d.queries);
    }
    query_norm_.backward(b.query_norm, mb.accumulate, d.queries, grad, true);
    key_norm_.backward(b.key_norm, mb.accumulate, d.keys, d.projected.col_range(0, x.cols));
    project_.backward(b.project, mb.accumulate, d.projected,
                      table_.grad ? own_rows(ranks_, d.embedded) : Matrix{});
    if (!table_.grad) return;
    all_gather_rows(ranks_, d.embedded);
    const PartScope part(Part::embedding, {d.embedded, d.embedded, d.embedded});
    for (Index head = 0; head < std::ssize(spec_.heads); ++head)
      embed_backward(device_, rows_for(mb, head), of_head(d.embedded, head), table_.grad);
  }

 private:
  /// What goes into the convolution, or comes out.
  struct Exchanged {
    Matrix rows;      ///< of all tensor ranks
    Matrix channels;  ///< this rank's, for whole documents. On one context rank they lie in `rows`
  };

  /// Values, or their gradients.
  struct Rows {
    Matrix embedded;  ///< of all tensor ranks
    Matrix projected;
    Matrix keys;
    Matrix queries;
    Matrix dots;
    Matrix gates;
    Matrix gated;
    Exchanged input;  ///< of the convolution, or of its backward pass
  };

  struct Buffers {
    Rows values;
    Rows grads;
    Exchanged output;
    Matrix joined;  ///< the mixer's input
    Linear::Buffers project;
    Norm::Buffers key_norm;
    Norm::Buffers query_norm;
    Norm::Buffers conv_norm;
    DilatedConv conv;
    std::optional<UlyssesAllToAll> exchange;
  };

  EmbeddingArgs rows_for(const Microbatch& mb, Index head) const {
    const std::int32_t* const rows = mb.ngrams + 2 * (spec_.first_head + head) * context_.shape.rows();
    return {mb.rows, rows, rows + context_.shape.rows(), held_.first};
  }
  /// Writes this tensor rank's rows of `embedded`.
  void look_up(const Microbatch& mb, const Matrix& embedded) const {
    const PartScope part(Part::embedding, {embedded, embedded});
    if (table_.stays_in_files) {
      const Matrix fetched = mb.ngram_values.col_range(spec_.first_head * spec_.head_size, spec_.width());
      return gather_rows(device_, {fetched, mb.rows.own_origin()}, embedded);
    }
    for (Index head = 0; head < std::ssize(spec_.heads); ++head)
      embed(device_, rows_for(mb, head), table_.value(), of_head(embedded, head));
    reduce_scatter_rows(ranks_, embedded);
  }

  Matrix of_head(const Matrix& all, Index head) const {
    return all.col_range(head * spec_.head_size, spec_.head_size);
  }
  Matrix value_of(const Rows& rows) const {
    return rows.projected.col_range(rows.keys.cols, context_.spec.hidden);
  }
  Matrix own_channels(const Matrix& all) const { return all.col_range(channels_.first, channels_.count); }
  IndexRange channels_of(Index context_rank) const {
    return split_evenly(channels_.count, context_.shape.context, context_rank);
  }
  Index first_tap() const { return channels_of(context_.mesh.rank(Group::context)).first * spec_.conv_width; }

  /// From own rows of `input` to own rows of `b.output`, through `work` on their channels.
  void by_channel(const Buffers& b, const Exchanged& input, const std::function<void()>& work) const {
    all_gather_rows(ranks_, input.rows);
    if (b.exchange) b.exchange->to_heads(own_channels(input.rows), input.channels);
    {
      const PartScope part(Part::gates, {input.channels, b.output.channels});
      if (ranks_.size() > 1) device_.fill(b.output.rows.data, 0, bytes_of(b.output.rows));
      work();
    }
    if (b.exchange) b.exchange->to_rows(b.output.channels, own_channels(b.output.rows));
    reduce_scatter_rows(ranks_, b.output.rows);
  }

  /// No scratch lasts while the mixer runs, so it leaves that rewound.
  Buffers lay_out(const Microbatch& mb, Arenas& arenas, const Matrix& x) const {
    Arena& scratch = arenas.scratch;
    const Index mark = scratch.used();
    std::vector<Index> widths(context_.shape.context);
    for (Index rank = 0; Index & width : widths) width = channels_of(rank++).count;
    const auto exchanged = [&](Arena& arena) {
      const Matrix rows = arena.matrix(x.type, mb.table().rows, x.cols);
      return Exchanged{rows, mb.rows.ranks > 1
                                 ? arena.matrix(x.type, mb.rows.whole.rows, widths.at(mb.rows.rank))
                                 : own_channels(rows)};
    };
    const auto rows = [&](Arena& arena) {
      const auto own = [&](Index cols) { return arena.matrix(x.type, x.rows, cols); };
      const auto by_stream = [&] { return arena.matrix(DType::f32, x.rows, spec_.streams); };
      return Rows{arena.matrix(x.type, mb.table().rows, spec_.width()),
                  own(project_.outputs()),
                  own(x.cols),
                  own(x.cols),
                  by_stream(),
                  by_stream(),
                  own(x.cols),
                  exchanged(arena)};
    };
    Buffers b{rows(arenas.saved), rows(scratch), exchanged(scratch),
              arenas.saved.matrix(x.type, x.rows, x.cols)};
    b.project = project_.lay_out(arenas, {own_rows(ranks_, b.values.embedded)}, nullptr, x.rows);
    b.key_norm = key_norm_.lay_out(scratch, b.values.projected.col_range(0, x.cols));
    b.query_norm = {x, {}, b.key_norm.partials};
    b.conv_norm = {b.values.gated, {}, b.key_norm.partials};
    b.conv = {mb.rows.whole, b.values.input.channels, taps_.floats() + first_tap(), spec_.conv_width,
              std::ssize(spec_.multipliers)};
    b.conv.scratch =
        scratch.take<float>(DilatedConv::scratch_floats(b.conv.x.rows, b.conv.x.cols, b.conv.width));
    if (mb.rows.ranks > 1) b.exchange.emplace(context_.mesh, mb.rows, x.type, widths, scratch);
    scratch.rewind(mark);
    return b;
  }

  const NgramSpec& spec_;
  const ModelContext& context_;
  const Device& device_;
  Communicator& ranks_;
  IndexRange held_;      ///< this tensor rank's rows of the table
  IndexRange channels_;  ///< and its channels of the convolution
  Squash agreement_;
  const Parameter& table_;
  Linear project_;
  Norm key_norm_;
  Norm query_norm_;
  Norm conv_norm_;
  const Parameter& taps_;
  std::unique_ptr<Block> mixer_;
};

}  // namespace

void NgramSpec::hash(const Head& head, std::span<const std::int32_t> tokens,
                     std::span<std::int32_t> rows) const {
  for (Index at = 0; at < std::ssize(tokens); ++at) {
    // The multipliers are so small that no product overflows.
    Index mixed = tokens[at] * multipliers.front();
    bool has_ended = false;
    for (Index back = 1; back < head.tokens; ++back) {
      has_ended = has_ended || back > at || tokens[at - back] == end_token;
      mixed ^= (has_ended ? end_token : tokens[at - back]) * multipliers[back];
    }
    rows[at] = static_cast<std::int32_t>(head.first_row + mixed % head.rows);
  }
}

std::unique_ptr<Block> NgramSpec::build(const ModelContext& context, Index layer) const {
  return std::make_unique<NgramBlock>(*this, context, layer, context.layer_prefix(layer) + "ple.");
}

}  // namespace sheaf
