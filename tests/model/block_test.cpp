// Every kind of block alone, in fp32, against finite differences.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "backend/registry.hpp"
#include "core/error.hpp"
#include "kernels/rotary.hpp"
#include "model/block.hpp"
#include "optim/sharding.hpp"
#include "portable/backend.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

// A new kind of block does not compile until it has its samples here.
std::vector<BlockSpec> samples(const AttentionSpec&) {
  return {
      AttentionSpec{.query_heads = 4, .kv_heads = 2, .head_size = 8, .output_gate = true, .qk_norm = true},
      AttentionSpec{.query_heads = 3, .kv_heads = 1, .head_size = 10, .qkv_bias = true, .scale = 0.2F}};
}

std::vector<BlockSpec> samples(const DeltaSpec&) {
  return {DeltaSpec{.key_heads = 2, .value_heads = 4, .key_size = 12, .value_size = 10, .conv_width = 4}};
}

std::vector<BlockSpec> samples(const LatentSpec&) {
  return {LatentSpec{
              .heads = 3, .query_rank = 9, .kv_rank = 7, .plain_size = 5, .rotary_size = 6, .value_size = 4},
          LatentSpec{.heads = 1,
                     .kv_rank = 8,
                     .plain_size = 2,
                     .rotary_size = 6,
                     .value_size = 8,
                     .interleaved = false}};
}

std::vector<BlockSpec> samples(const MlpSpec&) { return {MlpSpec{.width = 27}}; }

std::vector<BlockSpec> samples(const MoeSpec&) {
  return {MoeSpec{.experts = 5,
                  .top_k = 2,
                  .width = 11,
                  .shared_width = 13,
                  .balance_coefficient = 20,
                  .coefficient_origin = "the deck",
                  .z_coefficient = 3},
          MoeSpec{.experts = 4,
                  .top_k = 3,
                  .width = 8,
                  .renormalize = false,
                  .balance = BalanceLoss::seq_aux_loss,
                  .balance_coefficient = 20,
                  .coefficient_origin = "the deck"},
          MoeSpec{.experts = 6,
                  .top_k = 2,
                  .width = 7,
                  .shared_width = 5,
                  .shared_gate = false,
                  .sigmoid = SigmoidRouting{3, 2, 1.5F},
                  .balance_coefficient = 20,
                  .coefficient_origin = "the deck"}};
}

std::vector<BlockSpec> samples(const NgramSpec&) {
  return {NgramSpec{.mixer = {1, 2, 12, 10, 4, true},
                    .heads = {{2, 0, 5}, {3, 5, 7}},
                    .multipliers = {3, 5, 9},
                    .table_rows = 12,
                    .head_size = 3,
                    .conv_width = 2}};
}

template <class... Specs>
std::vector<BlockSpec> samples(const std::variant<Specs...>&) {
  std::vector<BlockSpec> all;
  (std::ranges::copy(samples(Specs{}), std::back_inserter(all)), ...);
  // GPT-OSS's. The clamps' kinks are left to the fixtures.
  all.emplace_back(AttentionSpec{
      .query_heads = 4, .kv_heads = 2, .head_size = 8, .window = 5, .output_bias = true, .sinks = true});
  all.emplace_back(MoeSpec{.experts = 3, .top_k = 2, .width = 9, .biases = true, .clamped = {1.7F, 9}});
  return all;
}

double dot(const std::vector<float>& a, const std::vector<float>& b) {
  double sum = 0;
  for (std::size_t i = 0; i < a.size(); ++i) sum += static_cast<double>(a[i]) * b[i];
  return sum;
}

float mean_of(const std::string& tensor) {
  if (tensor.ends_with("norm.weight") || tensor.find(".norm_") != tensor.npos) return 1;
  if (tensor.ends_with("A_log")) return -2;  // a decay that is slow enough for the state to matter
  return tensor.ends_with(ngram_table_name) || tensor.ends_with("key_proj.weight") ? 0.4F : 0;
}

struct CountsGemms final : PortableBackend {
  using PortableBackend::PortableBackend;
  void multiply(const Gemm& product) override {
    weight_gradients += product.transpose_a ? 1 : 0;
    PortableBackend::multiply(product);
  }

  Index weight_gradients = 0;
};

/// One block on uneven documents, of which one spans two chunks. Its loss is ⟨out, d_out⟩ plus the router's.
class BlockRig {
 public:
  static constexpr Index hidden = 20;
  static constexpr Index rows = 96;

  BlockRig(const BlockSpec& block, float residual_scale, Index streams = 1,
           const std::vector<std::string>& frozen = {})
      : spec_{.vocabulary = 1,
              .hidden = hidden,
              .streams = streams,
              .stream_rank = streams > 1 ? 5 : 0,
              .layers = {{with_streams(block, streams), block}},
              .inverse_frequencies = {1, 0.1F, 0.01F},
              .norm_eps = 1e-2F,
              .residual_scale = residual_scale},
        tuning_{.frozen = {frozen.begin(), frozen.end()}},
        mesh_(*world_, device(), {}, spec_.layout_needs()),
        loads_(spec_, mesh_),
        context_{spec_,   tuning_, DType::f32,  {.packs = 1, .pack_rows = rows, .pack_slots = 4},
                 backend, mesh_,   operations_, parameters,
                 loads_},
        block_(std::visit([&](const auto& kind) { return kind.build(context_, 0); }, spec_.layers[0][0])) {
    parameters.freeze(tuning_);
    sharding_.emplace(parameters, mesh_, DType::f32, true, false);
    // An n-gram gate has no finite slope where a stream and its key are orthogonal, so both get a mean.
    std::vector<float> input = on_used_rows(1);
    for (float& value : input) value += value != 0 && std::holds_alternative<NgramSpec>(block) ? 1.0F : 0.0F;
    x = rig_.matrix(DType::f32, rows, width(), input);
    grad = rig_.matrix(DType::f32, rows, width());
    out_ = rig_.matrix(DType::f32, rows, width());
    const PieceTable table = rig_.table(pieces_, rows);
    mb_ = {.rows = {.whole = table, .own = table},
           .ngrams = rig_.array(ngram_rows()),
           .scalars = rig_.array<StepScalars>({{.inverse_tokens = 1.0F / 86}}),
           .router_losses = rig_.array(std::vector<float>(rows)),
           .angles = rig_.matrix(DType::f32, rows, 6)};
    rotary_angles(device(), table, rig_.array(spec_.inverse_frequencies), mb_.angles);

    std::array<Arena, 5> arenas;
    bind(arenas);
    for (Arena& arena : arenas) arena = Arena(rig_.poisoned(arena.peak()));
    bind(arenas);
    for (std::uint64_t seed = 10; const Parameter& parameter : parameters.all()) {
      std::vector<float> values = normal_values(parameter.rows * parameter.cols, ++seed, 0.25F);
      for (float& value : values) value += mean_of(parameter.tensors.front().name);
      write(parameter.value(), values);
    }
  }

  std::vector<float> on_used_rows(std::uint64_t seed) const {
    return check::used_rows_of(normal_values(rows * width(), seed), pieces_, width());
  }

  /// Runs both passes.
  double loss() {
    const std::vector<float> d_out = on_used_rows(2);
    write(grad, d_out);
    device().fill(mb_.router_losses, 0, rows * 4);
    block_->forward(mb_, arenas_, x, out_);
    block_->backward(mb_, arenas_, x, grad);
    return dot(read(out_), d_out) +
           dot(device().download(mb_.router_losses, rows), std::vector<float>(rows, 1));
  }

  std::vector<std::int32_t> routing() const { return device().download(loads_.current(0), loads_.size()); }

 private:
  Index width() const { return spec_.stream_width(); }

  static BlockSpec with_streams(BlockSpec block, Index streams) {
    if (auto* table = std::get_if<NgramSpec>(&block)) table->streams = streams;
    return block;
  }

  /// For two heads of five rows.
  std::vector<std::int32_t> ngram_rows() const {
    std::vector<std::int32_t> arrays(4 * rows, -1);
    for (int head = 0; head < 2; ++head) {
      Index sorted = (2 * head + 1) * rows;
      for (int id = 0; id < 5; ++id) {
        for (const Piece& piece : pieces_) {
          for (int row = piece.first_row + id; row < piece.first_row + piece.length; row += 5) {
            arrays[2 * head * rows + row] = 5 * head + id;
            arrays[sorted++] = row;
          }
        }
      }
    }
    return arrays;
  }

  void bind(std::array<Arena, 5>& arenas) {
    sharding_->bind(arenas[0], arenas[1], arenas[4]);
    loads_.bind(arenas[2]);
    Arenas taken = arenas_ = {arenas[3], arenas[4]};
    block_->plan(mb_, taken, x);
    std::tie(arenas[3], arenas[4]) = std::tie(taken.saved, taken.scratch);
  }

  Rig rig_;

 public:
  CountsGemms backend{device()};
  Parameters parameters{0};
  Matrix x;
  Matrix grad;

 private:
  std::vector<Piece> pieces_ = pieces_of({70, 1, 0, 15}, 2);
  ModelSpec spec_;
  Tuning tuning_;
  std::unique_ptr<World> world_ = single_world();
  Mesh mesh_;
  Operations operations_{backend, false};
  ExpertLoads loads_;
  ModelContext context_;
  std::unique_ptr<Block> block_;
  std::optional<Sharding> sharding_;
  Microbatch mb_;
  Arenas arenas_;
  Matrix out_;
};

/// Compares ⟨gradient, d⟩ with the loss's central difference along random directions d.
void check_gradient(BlockRig& rig, const Matrix& values, const std::vector<float>& gradient, bool is_input) {
  const std::vector<float> start = read(values);
  const double middle = rig.loss();
  const std::vector<std::int32_t> routing = rig.routing();
  const double typical = std::sqrt(dot(gradient, gradient));
  REQUIRE(typical > 0.1);
  // A few decays take a longer step, or the rounding of the outputs would drown their effect.
  const float step = start.size() <= 4 ? 1e-2F : 2e-3F;
  int checked = 0;
  for (std::uint64_t seed = 100; checked < 3 && seed < 200; ++seed) {
    const std::vector<float> direction =
        is_input ? rig.on_used_rows(seed) : normal_values(std::ssize(start), seed);
    double difference = 0;
    // The loss jumps where a row changes its experts. The counts show that, or else the second difference.
    bool is_smooth = true;
    double bend = 0;
    for (const float sign : {1.0F, -1.0F}) {
      std::vector<float> moved = start;
      for (std::size_t i = 0; i < moved.size(); ++i) moved[i] += sign * step * direction[i];
      write(values, moved);
      const double change = (rig.loss() - middle) / (2 * step);
      difference += sign * change;
      bend += change;
      is_smooth = is_smooth && rig.routing() == routing;
    }
    if (!is_smooth || std::abs(bend) > 0.1 * typical) continue;
    CHECK(std::abs(difference - dot(gradient, direction)) < 5e-3 * typical);
    ++checked;
  }
  write(values, start);
  CHECK(checked == 3);
}

TEST_CASE("every kind of block's backward pass agrees with finite differences") {
  const BlockSpec spec = GENERATE(from_range(samples(BlockSpec{})));
  const auto [residual_scale, streams] = GENERATE(table<float, Index>({{1, 1}, {0.6F, 1}, {1, 3}}));
  CAPTURE(spec.index(), residual_scale, streams);
  BlockRig rig(spec, residual_scale, streams);
  rig.loss();
  check_gradient(rig, rig.x, read(rig.grad), true);
  for (const Parameter& parameter : rig.parameters.all()) {
    if (!parameter.trainable) continue;
    INFO(parameter.tensors.front().name);
    rig.loss();
    check_gradient(rig, parameter.value(), read(parameter.grad), false);
  }
}

TEST_CASE("a frozen parameter has no gradient and no GEMM for it, and all else keeps its bits") {
  const BlockSpec spec = GENERATE(from_range(samples(BlockSpec{})));
  BlockRig whole(spec, 1);
  whole.loss();
  for (std::size_t index = 0; index < whole.parameters.all().size(); ++index) {
    const Parameter& chosen = whole.parameters.all()[index];
    std::vector<std::string> names;
    for (const NamedTensor& tensor : chosen.tensors) names.push_back(tensor.name);
    CAPTURE(names);
    BlockRig rig(spec, 1, 1, names);
    rig.loss();
    CHECK(same_bits(read(rig.grad), read(whole.grad)));
    for (std::size_t other = 0; other < whole.parameters.all().size(); ++other) {
      const Matrix& grad = rig.parameters.all()[other].grad;
      REQUIRE(static_cast<bool>(grad) == (other != index && whole.parameters.all()[other].trainable));
      if (grad) CHECK(same_bits(read(grad), read(whole.parameters.all()[other].grad)));
    }
    // The routed experts' GEMMs are inside their operation.
    CHECK(rig.backend.weight_gradients == whole.backend.weight_gradients - (chosen.is_linear ? 1 : 0));
  }
}

}  // namespace
}  // namespace sheaf::test
