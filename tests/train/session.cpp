#include "session.hpp"

#include <fmt/ranges.h>

#include <catch2/catch_test_macros.hpp>

#ifdef SHEAF_CHECKED
#include <sanitizer/asan_interface.h>
#endif

#include "backend/registry.hpp"
#include "core/random.hpp"
#include "engine/weights.hpp"
#include "families/family.hpp"
#include "optim/owned.hpp"
#include "support/rig.hpp"
#include "train/inputs.hpp"

namespace sheaf::test {
namespace {

constexpr std::int32_t hybrid_vocabulary = 256;

/// Fused experts are there one by one too, so that each is compared on its own.
Tensors read_all(const Sharding& sharding, const Deck& deck, bool gradients) {
  const TensorNames& names = family_of(deck.model.model_type).names;
  Tensors tensors;
  for (const Bucket& bucket : sharding.buckets()) {
    if (gradients && !bucket.trainable) continue;
    for (const Parameter* parameter : bucket.parameters) {
      const MasterWeights grad{parameter->grad, nullptr, parameter->weights.own, bucket.own_grad};
      for (const NamedTensor& tensor : parameter->tensors) {
        const std::vector<float> whole = tensors[tensor.name] =
            read_tensor(device(), gradients ? grad : parameter->weights, tensor);
        const std::vector<TensorPart> parts = names.parts(tensor.name, tensor.shape);
        const Index size = std::ssize(whole) / std::ssize(parts);
        for (Index i = 0; i < std::ssize(parts); ++i)
          tensors[parts[i].name].assign(whole.begin() + i * size, whole.begin() + (i + 1) * size);
      }
    }
  }
  return tensors;
}

/// It leaves a checked build's guard gaps alone.
void fill_with_nan(void* block, Index bytes) {
#ifdef SHEAF_CHECKED
  for (char *at = static_cast<char*>(block), *const end = at + bytes; at < end;) {
    auto* const gap = static_cast<char*>(__asan_region_is_poisoned(at, end - at));
    at = std::fill_n(at, (gap != nullptr ? gap : end) - at, '\xff') + 1;
  }
#else
  device().fill(block, 0xff, bytes);
#endif
}

}  // namespace

Overrides operator+(Overrides first, const Overrides& second) {
  for (const std::string& later : second) {
    const std::string key = later.substr(0, later.find('=') + 1);
    std::erase_if(first, [&](const std::string& earlier) { return earlier.starts_with(key); });
    first.push_back(later);
  }
  return first;
}

std::filesystem::path fixture(const std::string& model) {
  return source_dir() / "tests/fixtures/models" / model;
}

std::string fixture_deck(const std::string& model) {
  return fmt::format(R"(
model: {{from: "{0}"{1}}}
data: {{train: "{0}/documents.jsonl", shuffle: false}}
packing: {{policy: greedy, token_budget: 250, max_sequences: 7}}
optimizer: {{lr: 1.0e-2, eps: 1.0e-4, schedule: constant}}
train: {{steps: 3}}
)",
                     fixture(model).string(),
                     model.ends_with("moe") || model.ends_with("vl") || model == "gpt_oss"
                         ? ", router_aux_loss_coef: 0"
                         : "");
}

std::string hybrid_deck(bool routed) {
  return fmt::format(R"(
model:
  vocab_size: {}
  hidden_size: 128
  num_hidden_layers: 2
  layer_types: [linear_attention, full_attention]
  num_attention_heads: 2
  num_key_value_heads: 1
  head_dim: 64
  linear_num_key_heads: 1
  linear_num_value_heads: 2
  linear_key_head_dim: 128
  linear_value_head_dim: 128
{}
data: {{shuffle: false}}
packing: {{policy: greedy, token_budget: 256, max_sequences: 6}}
optimizer: {{lr: 3.0e-3, schedule: constant}}
train: {{steps: 3}}
)",
                     hybrid_vocabulary,
                     routed ? R"(  model_type: qwen3_5_moe_text
  num_experts: 4
  num_experts_per_tok: 2
  moe_intermediate_size: 64
  shared_expert_intermediate_size: 64
  router_aux_loss_coef: 0.01
  router_z_loss_coef: 0.001)"
                            : R"(  model_type: qwen3_5_text
  intermediate_size: 192)");
}

Overrides fp8_sizes(bool routed) {
  return {"model.hidden_size=1024",
          "model.vocab_size=4096",
          "model.num_attention_heads=32",
          "model.linear_num_value_heads=16",
          routed ? "packing.token_budget=16384" : "packing.token_budget=4096",
          "train.packs_per_step=2",
          "train.packs_per_pass=1",
          routed ? "model.moe_intermediate_size=1024" : "model.intermediate_size=2048"};
}

Overrides encoder_keys(bool odd) {
  const char* sizes = odd ? "hidden_size: 12, num_heads: 3, intermediate_size: 7, patch_size: 3, "
                            "temporal_patch_size: 1, spatial_merge_size: 3"
                          : "hidden_size: 144, num_heads: 2, intermediate_size: 80, patch_size: 4";
  return {
      fmt::format("model.vision_config={{depth: 2, num_position_embeddings: 36, initializer_range: 0.1, {}}}",
                  sizes),
      "model.image_token_id=9"};
}

Overrides synthetic_images(Index longest) {
  return {fmt::format("data.synthetic={{mean: {0}, sigma: 0.5, min: {1}, max: {0}, images: true}}", longest,
                      longest / 3)};
}

std::vector<Document> learnable_documents(Index count, Index longest, std::uint64_t seed) {
  const Random random(seed);
  std::vector<Document> documents;
  for (Index i = 0; i < count; ++i) {
    Document& document = documents.emplace_back(2 + random.bits(2 * i) % (longest - 1));
    auto token = static_cast<std::int32_t>(random.bits(2 * i + 1) % hybrid_vocabulary);
    for (std::int32_t& next : document) next = token = (5 * token + 3) % hybrid_vocabulary;
  }
  return documents;
}

Session::Session(const std::string& yaml, const Overrides& overrides, const std::vector<Document>& documents,
                 World* world)
    : single_(single_world()) {
  if (world == nullptr) world = single_.get();
  const Device& shared = device();
  Overrides own{"data.cache=" + (folder_ / "cache").string()};
  if (!documents.empty()) {
    std::string lines;
    for (const Document& document : documents)
      lines += fmt::format("{{\"input_ids\": [{}]}}\n", fmt::join(document, ","));
    own.push_back("data.train=" + folder_.write("train.jsonl", lines).string());
  }
  const Log log = [this](std::string_view line) { log_ += fmt::format("{}\n", line); };
  deck_ = load_deck(folder_.write("deck.yaml", yaml), overrides + own);
  mesh_ = std::make_unique<Mesh>(*world, shared, deck_.parallel, deck_.model.layout_needs());
  backend_ = make_backend(deck_.backend, shared);
  corpus_ = open_training_data(*world, deck_, log).corpus;
  engine_ = std::make_unique<Engine>(
      deck_, plan_rank(deck_, DeckUse::train, *backend_, *mesh_, corpus_->largest_image()), log);
}

Batch Session::batch(const std::vector<std::vector<Index>>& packs) const {
  std::vector<Pack> built;
  for (const std::vector<Index>& documents : packs) {
    Pack& pack = built.emplace_back();
    for (const Index document : documents) pack.segments.push_back({document, 0, corpus_->length(document)});
  }
  return make_batch(*corpus_, engine_->batch_layout(), built);
}

StepResult Session::step(const std::vector<std::vector<Index>>& packs, double learning_rate) {
  engine_->submit(batch(packs), learning_rate);
  return engine_->collect();
}

std::vector<StepMetrics> Session::run() {
  return run_steps(*engine_, *corpus_, [this](std::string_view line) { log_ += fmt::format("{}\n", line); });
}

Tensors Session::gradients() const { return read_all(engine_->rank().sharding, deck_, true); }

Tensors Session::weights() const { return read_all(engine_->rank().sharding, deck_, false); }

Tensors Session::state(std::string_view name) const {
  Tensors tensors;
  for (const Optimizer::State& state : engine_->rank().optimizer->state()) {
    if (state.name != name) continue;
    const std::vector<float> shard = read(state.values);
    for (const Owned& owned : owned_by(state.bucket->parameters)) {
      std::vector<float>& values =
          tensors.try_emplace(owned.tensor->name, owned.tensor->elements()).first->second;
      const auto [first, rows, cols, stride] = owned.in_tensor;
      for (Index row = 0; row < rows; ++row)
        std::copy_n(&shard[owned.at() + row * owned.pitch()], cols, &values[first + row * stride]);
    }
  }
  return tensors;
}

std::vector<float> Session::moments() const {
  std::vector<float> all;
  for (const Optimizer::State& state : engine_->rank().optimizer->state())
    std::ranges::copy(read(state.values), std::back_inserter(all));
  return all;
}

void Session::poison() const {
  const RankState& rank = engine_->rank();
  for (const Owner owner : {Owner::activations, Owner::scratch})
    fill_with_nan(rank.block(owner), rank.memory.bytes(owner));
  // A step overwrites all of a matrix's gradient, so activations may lie there.
  for (const Parameter& parameter : rank.model.parameters.all()) {
    const Matrix& grad = parameter.grad;
    if (grad && parameter.kind == ParameterKind::matrix && grad.cols == grad.stride)
      fill_with_nan(grad.data, grad.rows * grad.cols * size_of(grad.type));
  }
  for (const Bucket& bucket : rank.sharding.buckets()) {
    if (!bucket.is_lent) continue;
    const Matrix& whole = bucket.weights.value;
    fill_with_nan(whole.data, whole.cols * size_of(whole.type));
    if (bucket.trainable) fill_with_nan(bucket.grad, whole.cols * size_of(DType::f32));
  }
}

void set_embedding(Session& session, Index token, float value) {
  const MasterWeights row =
      session.engine().rank().model.parameters.all().front().weights.block({token, 1}, {0, 1});
  Rig rig;
  set_weights(device(), row, rig.array<float>({value}), 1);
  device().fence();
}

void check_same_bits(const Tensors& a, const Tensors& b) {
  REQUIRE(a.size() == b.size());
  for (const auto& [name, values] : a) {
    INFO(name);
    CHECK(same_bits(values, b.at(name)));
  }
}

void check_close(const Tensors& a, const Tensors& b, double tolerance) {
  REQUIRE(a.size() == b.size());
  for (const auto& [name, values] : a) {
    INFO(name);
    CHECK(relative_error(values, b.at(name)) <= tolerance);
  }
}

}  // namespace sheaf::test
