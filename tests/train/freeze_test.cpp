#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "core/error.hpp"
#include "session.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

TEST_CASE("frozen parameters keep their values, and the others' gradients keep their bits") {
  const std::string frozen =
      GENERATE("model.embed_tokens.*, '*norm*', '*.A_log'",
               "lm_head.weight, '*.experts.*', '*.self_attn.*', mtp.fc.weight",
               "model.layers.0.*, model.visual.blocks.1.*, model.visual.pos_embed.*, '*.bias'",
               "model.visual.*, '*.embed_tokens.*', model.language_model.layers.0.*");
  const std::string precision = GENERATE("fp32", "bf16");
  CAPTURE(frozen, precision);
  const Overrides keys =
      encoder_keys() + synthetic_images(100) + Overrides{"precision=" + precision, "train.mtp_weight=0.3"};
  Session whole(hybrid_deck(), keys);
  Session partly(hybrid_deck(), keys + Overrides{"train.freeze=[" + frozen + "]"});
  const Tensors before = partly.weights();
  whole.step({{0, 1}}, 1e-2);
  partly.step({{0, 1}}, 1e-2);

  const Tensors all = whole.gradients();
  const Tensors gradients = partly.gradients();
  CHECK(gradients.size() < all.size());
  CHECK(partly.moments().size() < whole.moments().size());
  for (const auto& [name, values] : partly.weights()) {
    INFO(name);
    const bool trains = gradients.contains(name);
    CHECK(same_bits(values, before.at(name)) == !trains);
    if (trains) CHECK(same_bits(gradients.at(name), all.at(name)));
  }
}

TEST_CASE("a part of a fused matrix is frozen alone") {
  const auto [model, frozen] = GENERATE(
      table<std::string, std::string>({{"qwen2", "'*.q_proj.*', '*.up_proj.*'"},
                                       {"qwen2", "'*.k_proj.bias'"},
                                       {"qwen3_5_moe", "'*.gate.weight', '*.q_proj.*', '*.in_proj_b.*'"}}));
  CAPTURE(model, frozen);
  Session whole(fixture_deck(model), {"precision=fp32"});
  Session partly(fixture_deck(model), {"precision=fp32", "train.freeze=[" + frozen + "]"});
  const Tensors before = partly.weights();
  partly.poison();
  whole.step({{0, 1, 2}}, 1e-2);
  partly.step({{0, 1, 2}}, 1e-2);

  const Tensors gradients = partly.gradients();
  Tensors expected = whole.gradients();
  CHECK(std::erase_if(expected, [&](const auto& entry) { return !gradients.contains(entry.first); }) >= 2);
  check_close(gradients, expected, 1e-5);
  for (const auto& [name, values] : partly.weights()) {
    INFO(name);
    CHECK(same_bits(values, before.at(name)) == !gradients.contains(name));
  }
}

TEST_CASE("a frozen weight takes two bytes, and a layer below all that trains keeps no activation") {
  // In two passes, so that no activations count as gradients.
  const auto memory = [](const Overrides& keys) {
    return Session(hybrid_deck(),
                   keys + Overrides{"precision=bf16", "model.num_hidden_layers=4", "model.layer_types=null",
                                    "train.packs_per_step=2", "train.packs_per_pass=1"},
                   learnable_documents(2, 90, 1))
        .engine()
        .rank()
        .memory;
  };
  const MemoryPlan whole = memory({});
  const MemoryPlan top = memory({"train.freeze=['*.embed_tokens.*', '*.layers.*', lm_head.weight]"});
  // All weights, with their remainders, take four bytes in a run that trains them.
  CHECK(top.bytes(Owner::weights) < whole.bytes(Owner::weights) * 51 / 100);
  CHECK(top.bytes(Owner::gradients) + top.bytes(Owner::moments) < 4096);
  CHECK(top.bytes(Owner::activations) < whole.bytes(Owner::activations) / 3);
}

TEST_CASE("a frozen router gets a balance loss only if the deck asks for one") {
  const auto loss = [](const Overrides& keys) {
    return Session(hybrid_deck(), keys + Overrides{"model.router_z_loss_coef=0", "precision=fp32"},
                   learnable_documents(2, 90, 1))
        .step({{0, 1}})
        .router_loss;
  };
  CHECK(loss({"model.router_aux_loss_coef=null"}) > 0);
  CHECK(loss({"model.router_aux_loss_coef=null", "lora.rank=2"}) == 0);
  CHECK(loss({"model.router_aux_loss_coef=null", "train.freeze=['*.gate.weight']"}) == 0);
  CHECK(loss({"lora.rank=2"}) == Catch::Approx(loss({})).epsilon(1e-6));
}

TEST_CASE("a fresh adapter has peft's values, and the default layers") {
  const std::vector<Document> documents = learnable_documents(2, 90, 1);
  Session adapted(hybrid_deck(), {"lora.rank=16", "precision=fp32"}, documents);
  CHECK(adapted.step({{0, 1}}).loss_sum ==
        Session(hybrid_deck(), {"precision=fp32"}, documents).step({{0, 1}}).loss_sum);
  std::set<std::string> layers;
  const Tensors weights = adapted.weights();
  for (const auto& [name, gradient] : adapted.gradients()) {
    INFO(name);
    REQUIRE(is_adapter(name));
    layers.insert(module_of(name).substr(std::string_view("model.layers.0.").size()));
    const auto [least, most] = std::ranges::minmax(weights.at(name));
    const double bound =
        name.ends_with(lora_b_suffix) ? 0 : std::sqrt(16 / static_cast<double>(gradient.size()));
    CHECK((least >= -bound && least <= -0.98 * bound && most <= bound && most >= 0.98 * bound));
  }
  CHECK(layers ==
        std::set<std::string>{"linear_attn.in_proj_a", "linear_attn.in_proj_b", "linear_attn.in_proj_qkv",
                              "linear_attn.in_proj_z", "linear_attn.out_proj", "mlp.shared_expert.down_proj",
                              "mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj", "self_attn.k_proj",
                              "self_attn.o_proj", "self_attn.q_proj", "self_attn.v_proj"});
}

TEST_CASE("the FLOPs count only the GEMMs that run") {
  const auto flops = [](const Overrides& keys) {
    Session session(fixture_deck("qwen2"), keys);
    const RankState& rank = session.engine().rank();
    return rank.shape.tuning.flops(rank.model.context.spec, 1, 0).total();
  };
  // Multiply-adds for a token: hidden 40, heads (4, 2) of 32, a width of 46, and 71 words.
  constexpr double layer = 40 * (2 * 128 + 2 * 64 + 3 * 46);
  constexpr double head = 40 * 71;
  CHECK(flops({}) == 6 * (2 * layer + head));
  CHECK(flops({"train.freeze=['*.embed_tokens.*', '*.layers.0.*']"}) == 2 * layer + 6 * (layer + head));
  CHECK(flops({"lora.rank=3", "lora.targets=[layers.1.self_attn.q_proj]"}) ==
        2 * layer + 4 * (layer + head) + 6 * 3 * (40 + 128));
}

TEST_CASE("a write to the file of a frozen n-gram table ends the run") {
  const TempDir dir;
  std::filesystem::copy(fixture("qwen4_moe"), dir / "model");
  Session session(fixture_deck("qwen4_moe"),
                  {"model.from=" + (dir / "model").string(), "train.freeze=['*.ngram_embedding.*']"});
  CHECK(session.step({{0, 1}}).applied);
  const std::filesystem::path file = dir / "model/model.safetensors";
  last_write_time(file, last_write_time(file) + std::chrono::seconds(1));
  CHECK_THROWS_AS(session.step({{0, 1}}), InputError);
}

}  // namespace
}  // namespace sheaf::test
