#include <catch2/matchers/catch_matchers_floating_point.hpp>
#include <fstream>
#include <nlohmann/json.hpp>

#include "families/family.hpp"
#include "fixture.hpp"

namespace sheaf::test {
namespace {

using nlohmann::json;

const std::string fresh = "data: {train: a}\ntrain: {steps: 1}\nmodel: ";
const std::string pretrained = fresh + "{from: hf}\noptimizer: {lr: 1e-5}\n";

struct ModelFolder : DeckFolder {
  ModelSpec from(const std::string& config, const Words& overrides = {}) const {
    dir.write("hf/config.json", config);
    return load(pretrained, overrides).model;
  }

  void refuses_config(const std::string& config, const Words& words, const Words& overrides = {}) const {
    dir.write("hf/config.json", config);
    refuses(pretrained, overrides, words);
  }
};

/// In the form in which make_configs.py reads them off transformers' modules.
json facts_of(const ModelSpec& model) {
  json facts{{"vocabulary", model.vocabulary},
             {"hidden", model.hidden},
             {"tied", model.tied_head},
             {"zero_centered", model.zero_centered_norms},
             {"inverse_eps", std::lround(1 / model.norm_eps)},
             {"end_token", model.end_token.value_or(-1)}};
  if (const auto* attention = model.find<AttentionSpec>())
    facts["attention"] = {attention->query_heads, attention->kv_heads, attention->head_size,
                          attention->output_gate, attention->qk_norm};
  if (const auto* latent = model.find<LatentSpec>())
    facts["latent"] = {latent->heads,
                       latent->query_rank,
                       latent->kv_rank,
                       latent->plain_size,
                       latent->rotary_size,
                       latent->value_size,
                       std::lround(1e5 * model.rope_score_scale / std::sqrt(latent->key_size()))};
  if (const auto* delta = model.find<DeltaSpec>())
    facts["delta"] = {delta->key_heads, delta->value_heads, delta->key_size, delta->value_size,
                      delta->conv_width};
  if (const auto* moe = model.find<MoeSpec>())
    facts["moe"] = {moe->experts, moe->top_k, moe->width, moe->shared_width, moe->renormalize};
  if (const auto* moe = model.find<MoeSpec>(); moe != nullptr && moe->sigmoid)
    facts["sigmoid"] = {moe->sigmoid->groups, moe->sigmoid->kept_groups, moe->sigmoid->scale};
  if (const auto* mlp = model.find<MlpSpec>()) facts["mlp"] = mlp->width;
  if (model.streams > 1) {
    const KeyIndex& index = model.find<AttentionSpec>()->index;
    facts["qwen4"] = {model.streams,   model.stream_rank, index.heads,
                      index.head_size, index.block,       index.picks * index.block};
  }
  for (const NgramSpec& table : model.ngram_tables())
    facts["ngrams"].push_back(
        {table.table_rows, table.head_size, table.conv_width, table.heads.back().rows, table.multipliers});
  for (const auto& [mixer, feed_forward] : model.layers) {
    const auto* attention = std::get_if<AttentionSpec>(&mixer);
    if (attention != nullptr || std::holds_alternative<LatentSpec>(mixer))
      facts["windows"].push_back(attention != nullptr ? attention->window : 0);
  }
  facts["layers"] = model.facts().at("model.layer_types");
  return facts;
}

TEST_CASE_METHOD(ModelFolder, "A config gives the model that transformers builds") {
  std::ifstream file(source_dir() / "tests/deck/configs.jsonl");
  int cases = 0;
  for (std::string line; std::getline(file, line); ++cases) {
    const json sample = json::parse(line);
    // As written by hand, and as transformers saves it again.
    for (const char* form : {"config", "saved"}) {
      const std::string config = sample.at(form).dump(2);
      INFO(config);
      json facts = sample.at("facts");
      // An end token that nobody wrote is left to the tokenizer.
      if (config.find("eos_token_id") == std::string::npos) facts["end_token"] = -1;
      for (const ModelSpec& model : {from(config), load(fresh + sample.at(form).dump()).model}) {
        CHECK(facts_of(model).dump() == facts.dump());
        CHECK(model.rope_scale == sample.at("rope_scale").get<float>());
        const auto expected = sample.at("frequencies").get<std::vector<float>>();
        REQUIRE(model.inverse_frequencies.size() == expected.size());
        for (std::size_t i = 0; i < expected.size(); ++i) {
          // PyTorch's vectorised power is within one unit of the rounded one.
          CHECK_THAT(model.inverse_frequencies[i], Catch::Matchers::WithinULP(expected[i], 2));
        }
      }
    }
  }
  CHECK(cases >= 22);
}

TEST_CASE_METHOD(ModelFolder, "A model folder brings its tokenizer and needs a learning rate") {
  dir.write("hf/config.json", R"({"model_type": "llama"})");
  const Deck deck = load(pretrained);
  CHECK(deck.model_folder == std::filesystem::canonical(dir / "hf"));
  CHECK(deck.data.tokenizer == deck.model_folder / "tokenizer.json");
  CHECK(load(pretrained, {"data.tokenizer=bytes"}).data.tokenizer.empty());
  refuses(pretrained, {"optimizer=null"}, {"give optimizer.lr"});
  refuses(pretrained, {"model.from=Qwen3-0.6B"}, {"not a folder"});
  refuses(pretrained, {"model.from=" + dir.path().string()}, {"no config.json"});
  refuses(pretrained, {"model.hidden_size=8"}, {"model.hidden_size", "only the router's and RoPE's keys"});
  refuses(pretrained, {"model.router_z_loss_coef=1"}, {"llama model has no such key"});
}

TEST_CASE_METHOD(ModelFolder, "The deck's router keys overrule the folder's") {
  const std::string config = R"({"model_type": "qwen3_moe", "router_aux_loss_coef": 0.5})";
  const MoeSpec kept = *from(config).find<MoeSpec>();
  CHECK((kept.balance_coefficient == 0.5F && kept.coefficient_origin == "config.json" &&
         kept.z_coefficient == 0));
  const MoeSpec set =
      *from(config,
            {"model={router_aux_loss_coef: 0, router_z_loss_coef: 2, router_balance_loss: seq_aux_loss}"})
           .find<MoeSpec>();
  CHECK((set.balance_coefficient == 0 && set.coefficient_origin == "the deck" && set.z_coefficient == 2));
  CHECK((set.balance == BalanceLoss::seq_aux_loss && set.experts == 128));
  const std::string published = R"({"model_type": "gpt_oss", "router_aux_loss_coef": 0.9})";
  CHECK(from(published).find<MoeSpec>()->balance_coefficient == 0.001F);
  CHECK(from(published, {"model.router_aux_loss_coef=0.5"}).find<MoeSpec>()->balance_coefficient == 0.5F);
  const MoeSpec plain = *from(R"({"model_type": "qwen3_moe"})").find<MoeSpec>();
  CHECK((plain.balance_coefficient == 0.001F && plain.coefficient_origin == "the default"));
}

TEST_CASE_METHOD(ModelFolder, "A router's bias moves from fresh weights, or on the deck's word") {
  CHECK(load(fresh + "{model_type: glm4_moe}").model.find<MoeSpec>()->bias_rate == 0.001F);
  const std::string config = R"({"model_type": "glm4_moe", "router_bias_rate": 0.5})";
  CHECK(from(config).find<MoeSpec>()->bias_rate == 0);
  CHECK(from(config, {"model.router_bias_rate=2"}).find<MoeSpec>()->bias_rate == 2);
}

TEST_CASE_METHOD(ModelFolder, "A deck's RoPE keys change the folder's, in the folder's spelling") {
  const std::string old_style = R"("rope_theta": 5e5, "max_position_embeddings": 8192, "rope_scaling":
      {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0})";
  const std::string new_style = R"("max_position_embeddings": 64, "rope_parameters": {"rope_theta": 1e4})";
  for (
      const auto& [before, change, after] :
      {std::array<std::string, 3>{
           old_style, "{rope_parameters: {rope_type: yarn, factor: 4}, max_position_embeddings: 32768}",
           R"("rope_theta": 5e5, "max_position_embeddings": 32768, "rope_scaling":
                  {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192})"},
       {old_style, "{rope_parameters: {factor: 32, rope_theta: 1e6}}",
        R"("rope_theta": 1e6, "max_position_embeddings": 8192, "rope_scaling": {"rope_type": "llama3",
               "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
               "original_max_position_embeddings": 8192})"},
       {new_style, "{rope_theta: 1e6}",
        R"("max_position_embeddings": 64, "rope_parameters": {"rope_theta": 1e6})"},
       {new_style, "{rope_scaling: {type: linear, factor: 2}}",
        R"("max_position_embeddings": 64, "rope_parameters": {"rope_theta": 1e4, "type": "linear", "factor": 2.0})"}}) {
    for (const std::string start :
         {R"({"model_type": "llama", )", R"({"model_type": "qwen3_5", "text_config": {)"}) {
      CAPTURE(start, change);
      const std::string end = start.ends_with('{') ? "}}" : "}";
      const ModelSpec expected = from(start + after + end);
      CHECK(from(start + before + end).inverse_frequencies != expected.inverse_frequencies);
      const Deck deck = load(pretrained, {"model=" + change});
      CHECK(deck.model.inverse_frequencies == expected.inverse_frequencies);
      CHECK(deck.model.rope_scale == expected.rope_scale);
      CHECK(json::parse(deck.own_config) == json::parse('{' + after + '}'));
    }
  }
  refuses(pretrained, {"model.rope_parameters.partial_rotary_factor=0.5"}, {"which values rotate"});
  refuses(pretrained, {"model.rope_parameters.rope_type=yarn"}, {"override", "needs 'factor'"});
  refuses(pretrained, {"model.rope_parameters.factor=4"}, {"override", "no effect"});
}

TEST_CASE("A window's FLOPs are those of the keys in it") {
  const auto flops = [](Index window) {
    Flops counted{100, 100 * 100};
    AttentionSpec{.query_heads = 1, .kv_heads = 1, .head_size = 1, .window = window}.count(counted, 0);
    return std::lround(counted.total() / 6);
  };
  CHECK((flops(0) == 100 * 100 && flops(100) == flops(0) && flops(500) == flops(0)));
  CHECK(flops(10) == 100 * 100 - 90 * 90);
}

TEST_CASE_METHOD(ModelFolder, "A quantization other than fp8 is refused by its name") {
  for (const auto& [config, name] :
       {std::pair{R"({"quant_method": "awq", "bits": 4})", "with awq"},
        {R"({"quant_method": "modelopt", "quant_algo": "NVFP4"})", "with NVFP4"},
        {R"({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}})",
         "transform_config"},
        {R"({"quant_method": "compressed-tensors",
                "config_groups": {"0": {"weights": {"type": "int", "num_bits": 8, "strategy": "channel"}}}})",
         "int8"}})
    refuses_config(fmt::format(R"({{"model_type": "llama", "quantization_config": {}}})", config), {name});
  refuses(fresh + "{model_type: llama, quantization_config: {quant_method: fp8}}", {}, {"set precision"});
}

TEST_CASE_METHOD(ModelFolder, "Nulls and wrappers in config.json mean what they do to transformers") {
  CHECK(from(R"({"model_type": "qwen3", "num_attention_heads": 64, "num_key_value_heads": null})")
            .find<AttentionSpec>()
            ->kv_heads == 64);
  CHECK_FALSE(from(R"({"model_type": "llama", "eos_token_id": null})").end_token);
  CHECK(from(R"({"model_type": "qwen3_5", "text_config": {"tie_word_embeddings": true}})").tied_head);
  CHECK(
      from(
          R"({"model_type": "llama", "rope_theta": 4, "head_dim": 4, "rope_parameters": {"rope_theta": 16}})")
          .inverse_frequencies == std::vector{1.0F, 0.25F});
}

TEST_CASE_METHOD(ModelFolder, "A key that changes the mathematics is refused") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"attention_bias", "true"},
      {"mlp_bias", "true"},
      {"attention_dropout", "0.1"},
      {"hidden_act", R"("gelu")"},
      {"use_sliding_window", "true"},
      {"sliding_window", "128"},
      {"layer_types", R"(["sliding_attention"])"},
      {"layer_types", R"(["linear_attention"])"},
      {"partial_rotary_factor", "0.5"},
      {"rope_interleaved", "true"},
      {"rope_scaling", R"({"type": "dynamic", "factor": 4})"},
      {"rope_scaling", R"({"type": "linear", "factor": 4, "beta_fast": 8})"},
      {"rope_scaling", R"({"factor": 4})"},
      {"rope_parameters", R"({"rope_type": "linear"})"},
      {"quantization_config", R"({"bits": 4})"},
      {"auto_map", R"({"AutoModel": "mine.Model"})"}};
  for (const auto& [key, value] : cases) {
    std::string config = R"({"model_type": "llama", "num_hidden_layers": 1,)";
    config.append("\n\"").append(key).append("\": ").append(value).append("}");
    refuses_config(config, {"config.json:2: " + key});
    refuses(fresh + config, {}, {"deck.yaml:4: model." + key});
  }
  refuses_config(R"({"model_type": "qwen3_5", "quantization_config": {}, "text_config": {}})", {"quantized"});
  refuses_config(R"({"model_type": "qwen3_5", "text_config": {"attn_output_gate": false}})",
                 {"text_config.attn_output_gate"});
  refuses_config(R"({"model_type": "qwen2_moe"})", {"architecture 'qwen2_moe' is not supported", "llama"});
}

TEST_CASE_METHOD(ModelFolder, "An unknown key of config.json is refused until the deck vouches for it") {
  const std::string config = R"({"model_type": "llama", "logit_scale": 2, "top_k": 50, "unused": null})";
  refuses_config(config, {"config.json:1: logit_scale", "model.ignore_config_keys"});
  CHECK(from(config, {"model.ignore_config_keys=logit_scale"}).hidden == 4096);
  refuses_config(R"({"model_type": "qwen3_5", "a": 1, "text_config": {"b": 1, "rope_parameters": {"c": 1}}})",
                 {": a: unknown", "text_config.b: unknown", "text_config.rope_parameters.c: unknown"});
}

TEST_CASE("A family's tensor names lead back to Sheaf's") {
  for (const Family& family : families()) {
    const TensorNames& names = family.names;
    for (const std::string name :
         {"lm_head.weight", "model.norm.weight", "model.visual.pos_embed.weight", "mtp.norm.weight",
          "model.layers.3.mlp.gate.weight", "model.layers.3.mlp.experts.down_proj"}) {
      CAPTURE(family.model_type, name);
      CHECK(names.own(names.stored(name, !family.text_type.empty())) == name);
      // As a model without a head stores it.
      if (name.starts_with("model.")) CHECK(names.own(names.stored(name, false).substr(6)) == name);
    }
  }
}

TEST_CASE("Mixtral's experts have a place both one by one and fused") {
  const TensorNames& names = family_of("mixtral").names;
  const std::string fused = "model.layers.3.mlp.experts.gate_up_proj";
  CHECK(names.own(fused) == fused);
  CHECK(names.own("model.layers.3.block_sparse_moe.experts.1.w3.weight") ==
        names.parts(fused, {2, 6, 4}).back().name);
}

TEST_CASE_METHOD(ModelFolder, "Keys that restate what a family does are read, and checked") {
  CHECK(from(R"({"model_type": "qwen3_moe", "qkv_bias": false, "use_qk_norm": true,
                 "shared_expert_intermediate_size": 0, "num_nextn_predict_layers": 1})")
            .hidden == 2048);
  refuses_config(R"({"model_type": "qwen3_moe", "qkv_bias": true})", {"qkv_bias", "not supported"});
  refuses_config(R"({"model_type": "qwen3_moe", "use_qk_norm": false})", {"use_qk_norm", "not supported"});
}

TEST_CASE_METHOD(ModelFolder, "Sizes that do not fit together, and keys without effect, are refused") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"{model_type: qwen3, num_attention_heads: 4}", "num_key_value_heads, 32, does not divide"},
      {"{model_type: llama, hidden_size: 100}", "does not divide hidden_size"},
      {"{model_type: llama, head_dim: 7}", "even head size"},
      {"{model_type: llama, num_hidden_layers: 0}", "from 1 to"},
      {"{model_type: llama, vocab_size: 9, eos_token_id: 9}", "outside the vocabulary"},
      {"{model_type: llama, num_experts: 8}", "no such key"},
      {"{model_type: llama, rope_theta: 2, rope_parameters: {rope_theta: 3}}", "disagrees"},
      {"{model_type: llama, rope_parameters: {rope_theta: 3}, rope_scaling: {type: linear}}", "keep one"},
      {"{model_type: qwen3_5, head_dim: 2}", "rotates none"},
      {"{model_type: qwen3_5, linear_num_value_heads: 24}", "linear_num_key_heads, 16, does not divide"},
      {"{model_type: qwen3_5, layer_types: [full_attention]}", "num_hidden_layers is 32"},
      {"{model_type: qwen3_5, num_hidden_layers: 1, layer_types: [full_attention], full_attention_interval: "
       "2}",
       "disagrees"},
      {"{model_type: qwen3_5, hidden_size: 8, text_config: {}}", "move this"},
      {"{model_type: qwen3_5, text_config: {model_type: llama}}", "not the text model"},
      {"{model_type: qwen3_5_moe, num_experts: 4}", "is above num_experts"},
      {"{model_type: qwen3_5_moe, top_k: 2}", "unknown key"},
      {"{model_type: qwen3_5_moe, norm_topk_prob: false}", "always scales"},
      {"{model_type: qwen3_5_moe, mlp_only_layers: [0]}", "every layer"},
      {"{model_type: qwen3_moe, mlp_only_layers: [24]}", "no layer 24"},
      {"{model_type: qwen3_moe, num_experts: 8, num_local_experts: 16}", "disagrees"},
      {"{model_type: mixtral, router_jitter_noise: 0.1}", "not supported"},
      {"{model_type: glm4_moe, n_group: 3}", "equal groups"},
      {"{model_type: glm4_moe, n_group: 2, topk_group: 3}", "is above n_group"},
      {"{model_type: glm4_moe, n_group: 32}", "above the 4 experts"},
      {"{model_type: glm4_moe, scoring_func: softmax}", "not supported"},
      {"{model_type: glm4_moe, router_z_loss_coef: 1}", "no z-loss"},
      {"{model_type: qwen3_moe, router_bias_rate: 1}", "no such key"},
      {"{model_type: deepseek_v3, num_key_value_heads: 8}", "make this 128"},
      {"{model_type: deepseek_v3, qk_rope_head_dim: 7}", "even size"},
      {"{model_type: deepseek_v3, attention_bias: true}", "not supported"},
      {"{model_type: deepseek_v3, auto_map: {AutoModel: mine.Model}}", "not DeepSeek's"},
      {"{model_type: qwen2, sliding_window: 8}", "no effect without use_sliding_window"},
      {"{model_type: qwen2, num_hidden_layers: 1, layer_types: [sliding_attention]}",
       "needs a sliding_window"},
      {"{model_type: mixtral, num_hidden_layers: 1, sliding_window: 8, layer_types: [full_attention]}",
       "every layer"},
      {"{model_type: mistral, sliding_window: 0}", ">= 1"},
      {"{hidden_size: 8}", "give model_type"},
      {"folder", "{from: FOLDER}"}};
  for (const auto& [model, cause] : cases) refuses(fresh + model, {}, {"deck.yaml:3: model", cause});
}

TEST_CASE_METHOD(DeckFolder, "The encoder's keys and its processor's are read") {
  const std::string folder = "model: {from: " + (source_dir() / "tests/fixtures/models/qwen3_5_vl").string() +
                             "}\ndata: {train: a.jsonl}\ntrain: {steps: 1}\noptimizer: {lr: 1}\n";
  const Deck deck =
      load(folder, {"mdp=false", "vision={lr: 0.5, recompute: true, balance: replica, locality_slack: 7}"});
  const VisionSpec& vision = deck.model.vision.value();
  CHECK((vision.depth == 2 && vision.hidden == 24 && vision.mlp_width == 22 && vision.head_size() == 12));
  CHECK((vision.patch_values() == 96 && vision.position_side == 5 && vision.image_token == 64));
  CHECK((vision.rope_sections == std::array<Index, 3>{3, 2, 1} && vision.mean[2] == 0.41F &&
         vision.deviation[0] == 0.27F));
  CHECK((vision.min_pixels == 64 && vision.max_pixels == 65536));
  CHECK((!deck.mdp && deck.vision.lr == 0.5 && deck.vision.recompute && deck.vision.locality_slack == 7 &&
         deck.vision.balance == ImageBalance::replica));
  CHECK(load(folder, {"packing.token_budget=100"}).model.vision.value().max_pixels == 3200);
  CHECK(load(folder, {"data.max_pixels=1e6"}).model.vision.value().max_pixels == 1'000'000);
  refuses(folder, {"data.min_pixels=1e6"}, {"above data.max_pixels"});
  refuses(folder, {"vision={freeze: true, lr: 1}"}, {"vision.lr", "no effect"});
}

TEST_CASE_METHOD(DeckFolder, "An encoder that cannot be used is an error only where it is needed") {
  const std::string deck =
      "model: {model_type: qwen3_5, vocab_size: 300, vision_config: {depth: 1}}\n"
      "data: {synthetic: {mean: 9}}\ntrain: {steps: 1}\n";
  CHECK(!load(deck).model.vision);
  refuses(deck, {"data.synthetic.images=true"}, {"image_token_id, 248056, is outside the vocabulary"});
  refuses(deck, {"model.vision_config.dept=1"}, {"nearest is 'model.vision_config.depth'"});
  refuses(deck, {"model.image_token_id=1", "data.synthetic={images: true, max: 5000}"}, {"never split"});
  refuses(small_deck, {"vision.freeze=true"}, {"no vision_config"});
}

}  // namespace
}  // namespace sheaf::test
