#include "ranks_session.hpp"

#include <fmt/core.h>

#include "core/random.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

constexpr Index vocabulary = 67;

std::unique_ptr<Session> make_session(const std::string& yaml, const Overrides& overrides,
                                      const std::vector<Document>& documents, World* world) {
  auto session = std::make_unique<Session>(yaml, overrides, documents, world);
  for (const Parameter& parameter : session->engine().rank().model.parameters.all()) {
    for (const auto& [suffix, value] : {std::pair{"A_log", -4.5F}, {"_proj_bias", 0.1F}}) {
      if (session->engine().deck().model_folder.empty() && parameter.tensors.front().name.ends_with(suffix))
        initialize_weights(device(), parameter.weights, {Init::Kind::constant, value}, Random(0), 0, 0);
    }
  }
  return session;
}

}  // namespace

Overrides Layout::keys() const {
  return {fmt::format(
      "parallel={{context: {}, pipeline: {}, tensor: {}, expert: {}, virtual_stages: {}, shard: {}}}",
      context, pipeline, tensor, expert, virtual_stages, shard ? "weights" : "optimizer")};
}

std::string odd_deck() {
  return fmt::format(R"(
model:
  model_type: qwen3_5_moe_text
  vocab_size: {}
  hidden_size: 36
  num_hidden_layers: 4
  layer_types: [linear_attention, full_attention, linear_attention, full_attention]
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 16
  linear_num_key_heads: 6
  linear_num_value_heads: 12
  linear_key_head_dim: 6
  linear_value_head_dim: 5
  num_experts: 8
  num_experts_per_tok: 3
  moe_intermediate_size: 11
  shared_expert_intermediate_size: 13
  router_aux_loss_coef: 0.3
  router_z_loss_coef: 0.05
  initializer_range: 0.12
  rms_norm_eps: 1.0e-3  # heads this small often give almost zero, whose rounding their norm would amplify
data: {{shuffle: false}}
packing: {{policy: greedy, token_budget: 151, max_sequences: 6}}
precision: fp32
optimizer: {{lr: 1.0e-2, eps: 1.0e-2, schedule: constant}}  # a small eps would amplify rounding
train: {{steps: 3, packs_per_step: 5}}
)",
                     vocabulary);
}

Overrides with_layers(int count) {
  return {"model.num_hidden_layers=" + std::to_string(count), "model.layer_types=null",
          "model.full_attention_interval=2"};
}

RanksSession::RanksSession(const std::string& yaml, const Layout& layout, const Overrides& overrides,
                           const std::vector<Document>& documents)
    : world_(sub_world(layout.ranks())) {
  if (world_) session_ = make_session(yaml, layout.keys() + overrides, documents, world_.get());
}

Tensors RanksSession::whole(const Tensors& own, const Tensors& like) const {
  std::vector<float> flat;
  for (const auto& [name, values] : like) {
    const std::vector<float> part = own.contains(name) ? own.at(name) : std::vector<float>(values.size());
    flat.insert(flat.end(), part.begin(), part.end());
  }
  Rig rig;
  float* const sums = rig.array(flat);
  session_->engine().rank().mesh()[Group::world].all_reduce(sums, std::ssize(flat), Element::f32);
  flat = device().download(sums, std::ssize(flat));
  Tensors result;
  for (auto next = flat.begin(); const auto& [name, values] : like) {
    result[name].assign(next, next + std::ssize(values));
    next += std::ssize(values);
  }
  return result;
}

std::unique_ptr<Session> alone(const std::string& yaml, const Overrides& overrides,
                               const std::vector<Document>& documents) {
  return make_session(yaml, overrides, documents, nullptr);
}

std::vector<Document> documents_of(const std::vector<Index>& lengths, std::uint64_t seed) {
  const Random random(seed);
  std::vector<Document> documents;
  for (std::uint64_t drawn = 0; const Index length : lengths) {
    for (std::int32_t& token : documents.emplace_back(length))
      token = static_cast<std::int32_t>(random.bits(drawn++) % vocabulary);
  }
  return documents;
}

}  // namespace sheaf::test
