// Runs that take a folder's model in another form than it is stored, and prompts with images.

#include <fmt/core.h>

#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "checkpoint/stored_type.hpp"
#include "checkpoint/weight_folder.hpp"
#include "cli/runs.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

namespace fs = std::filesystem;
using Catch::Matchers::ContainsSubstring;
using nlohmann::json;

fs::path fixture(const std::string& name) { return source_dir() / "tests/fixtures" / name; }

Tensors values_of(const std::map<std::string, StoredTensor>& stored) {
  Tensors values;
  for (const auto& [name, tensor] : stored) {
    values[name].resize(elements_of(tensor.shape));
    tensor.read(0, values[name]);
  }
  return values;
}

struct Tuner : Trainer {
  explicit Tuner(const std::string& model) {
    fs::copy(fixture(model), path() / "source");
    write("deck.yaml",
          "model: {from: source}\ndata: {train: ids.jsonl, eval: more.jsonl}\npacking: {token_budget: 256}\n"
          "precision: fp32\ntrain: {steps: 2}\noptimizer: {lr: 1.0e-2}\n");
    for (const char* name : {"ids.jsonl", "more.jsonl"})
      write(name, R"({"input_ids": [3, 1, 4, 1, 5, 9, 2, 6, 5, 3]})");
  }

  double loss(const std::string& keys) const {
    return json::parse(succeed("eval deck.yaml " + keys).out).at("loss");
  }

  void set_config(const std::string& pointer, const json& value) const {
    json config = json::parse(read("source/config.json"));
    config[json::json_pointer(pointer)] = value;
    write("source/config.json", config.dump());
  }
};

TEST_CASE("quantized weights are widened as torch does it, and exported in bf16") {
  const std::string form = GENERATE("blocks", "channels", "tensors", "mxfp4");
  const Tuner user("fp8/" + form);
  user.complete("out", "optimizer.lr=0");
  user.succeed("export out export");
  const auto exported = open_weight_folder(user / "export");
  CHECK(values_of(exported) == values_of(open_safetensors(user / "source/widened.safetensors")));
  for (const auto& [name, tensor] : exported) CHECK(tensor.dtype == "BF16");
  CHECK_FALSE(json::parse(user.read("export/config.json")).contains("quantization_config"));
  CHECK(user.loss("model.from=export --step 0") == user.loss("--step 0"));
}

TEST_CASE("an adapter on fp8 weights is merged into their widened values") {
  const Tuner user("fp8/blocks");
  const std::string keys = "lora.rank=2 lora.targets=q_proj ";
  user.complete("out", keys);
  user.succeed("export out export --fp32");
  const Tensors widened = values_of(open_safetensors(user / "source/widened.safetensors"));
  const Tensors exported = values_of(open_weight_folder(user / "export"));
  REQUIRE(exported.size() == widened.size());
  for (const auto& [name, values] : widened)
    CHECK((exported.at(name) == values) != name.ends_with("q_proj.weight"));
  CHECK(user.loss("model.from=export --step 0") ==
        Catch::Approx(user.loss(keys + "output.dir=out")).epsilon(1e-6));
}

TEST_CASE("fp8 weights whose scales are missing or do not fit are refused") {
  const Tuner user("fp8/blocks");
  user.set_config("/quantization_config/weight_block_size", {4, 5});
  CHECK_THAT(user.train("out").err, ContainsSubstring("weight_scale_inv has shape"));
  fs::copy(user / "source/model-1.safetensors", user / "source/model.safetensors");
  CHECK_THAT(user.train("out").err, ContainsSubstring("is fp8, and its scales are missing"));
}

TEST_CASE("MXFP4 weights without their scales are refused") {
  const Tuner user("fp8/mxfp4");
  fs::copy(user / "source/model-1.safetensors", user / "source/model.safetensors");
  CHECK_THAT(user.train("out").err, ContainsSubstring("down_proj_blocks is not MXFP4"));
}

TEST_CASE("nothing changes the hashes of a folder's n-gram table") {
  const Tuner user("models/qwen4_moe");
  user.write("source/tokenizer.json", json::parse(read_file(fixture("generated.json")))["tokenizer"].dump());
  CHECK_THAT(user.train("grown", "data.special_tokens=[x1]").err,
             ContainsSubstring("hashes depend on its size"));

  // The byte tokenizer ends texts with another token than the one that this table knows.
  user.write(
      "fresh.yaml",
      "model: {model_type: qwen4_moe, vocab_size: 257, eos_token_id: 0, hidden_size: 16, num_hidden_layers: "
      "1, "
      "num_experts: 10, ple_layer_ids: 1, ngram_vocab_size_base: 9}\n"
      "data: {train: ids.jsonl}\npacking: {token_budget: 16}\ntrain: {steps: 1}\noutput: {dir: fresh}\n");
  user.succeed("train fresh.yaml");
  user.succeed("export fresh export");
  CHECK(json::parse(user.read("export/config.json")).at("eos_token_id") == 0);
  CHECK(json::parse(user.read("export/generation_config.json")).at("eos_token_id").at(0) == 256);
  CHECK(open_weight_folder(user / "export").at("model.layers.0.ple.ple_embedding.layer_multipliers").dtype ==
        "I64");
  user.loss("model.from=export --step 0");
  CHECK_THAT(user.sheaf("train fresh.yaml train.steps=2 model.output_gate_type=sigmoid").err,
             ContainsSubstring("output_gate_type was"));

  user.set_config("/seed", 5);
  CHECK_THAT(user.train("other").err, ContainsSubstring("layer_multipliers is not what config.json implies"));
}

TEST_CASE("a frozen n-gram table stays in its files, and gives the loss that it does in memory") {
  const Tuner user("models/qwen4_moe");
  const std::string precision = GENERATE(" precision=fp32 ", " precision=bf16 ");
  const std::string frozen = precision + "'train.freeze=[\"*.ngram_embedding.*\"]' ";
  CHECK(user.loss("--step 0" + frozen) == user.loss("--step 0" + precision));
  user.complete("out", frozen);
  user.succeed("export out export --fp32");
  CHECK(user.loss("model.from=export --step 0" + precision) == user.loss("output.dir=out" + frozen));

  user.complete("whole", precision);
  CHECK_THAT(user.train("next", frozen + "train.init_from=whole").err, ContainsSubstring("export that run"));

  // Only its config is left, with tables of hundreds of MB.
  for (const char* name : {"source/model.safetensors", "source/expected.safetensors"})
    fs::remove(user / name);
  user.set_config("/ngram_vocab_size_base", 16'000'000);
  CHECK_THAT(user.succeed("plan deck.yaml" + frozen).out,
             Catch::Matchers::Matches(R"([^]*\(weights 0\.\d MiB[^]*)"));
}

TEST_CASE("new special tokens start at the mean row, train, and are exported") {
  // The tokenizer has 67 tokens. The first model has no spare row, and the second has 34 and a tied head.
  const auto [model, rows, width] = GENERATE(std::tuple{"llama", 128, 36}, std::tuple{"qwen3", 101, 42});
  const Tuner user(std::string("models/") + model);
  user.write("source/tokenizer.json", json::parse(read_file(fixture("generated.json")))["tokenizer"].dump());
  user.set_config("/eos_token_id", 66);
  for (const char* name : {"ids.jsonl", "more.jsonl"})
    user.write(name, R"({"text": "ab<new>cd<old><end>e<new>"})");
  const std::string keys = "'data.special_tokens=[<new>, <end>, <old>]' ";

  user.complete("still", keys + "optimizer.lr=0");
  user.succeed("export still first --fp32");
  const Tensors first = values_of(open_weight_folder(user / "first"));
  for (const auto& [name, before] : values_of(open_weight_folder(user / "source"))) {
    if (name != "lm_head.weight" && name != "model.embed_tokens.weight") continue;
    REQUIRE(std::ssize(first.at(name)) == rows * width);
    for (int i = 0; i < rows * width; ++i) {
      double mean = 0;
      for (int row = 0; row < 67; ++row) mean += before[row * width + i % width] / 67.0;
      const bool is_new = i / width == 67 || i / width == 68 || i >= std::ssize(before);
      REQUIRE(first.at(name)[i] ==
              (is_new ? Catch::Approx(mean).margin(1e-4) : Catch::Approx(before[i]).epsilon(0)));
    }
  }

  user.complete("out", keys + "train.stop_after=1");
  CHECK_THAT(user.train("out", "'data.special_tokens=[<old>, <new>]'").err,
             ContainsSubstring("data.special_tokens"));
  CHECK_THAT(user.sheaf("eval deck.yaml output.dir=out").err, ContainsSubstring("data.special_tokens"));
  CHECK_THAT(user.train("bytes", keys + "data.tokenizer=bytes").err,
             ContainsSubstring("takes no more tokens"));
  CHECK_THAT(user.train("latin", "data.special_tokens=\xe9").err, ContainsSubstring("a token is not UTF-8"));
  CHECK_THAT(user.train("adapter", keys + "lora.rank=2").err, ContainsSubstring("cannot be learned"));
  user.complete("out", keys);
  user.succeed("export out export --fp32");
  CHECK(json::parse(user.read("export/config.json"))["vocab_size"] == rows);
  CHECK(json::parse(user.read("export/tokenizer.json"))["added_tokens"].back()["id"] == 68);
  const double trained = user.loss(keys + "output.dir=out");
  CHECK(trained < user.loss(keys + "--step 0"));
  CHECK(user.loss("model.from=export --step 0") == trained);
  CHECK(user.loss(keys + "model.from=export --step 0") == trained);
}

TEST_CASE("a deck's RoPE goes into the export, and changes only with a phase") {
  const Tuner user("models/" + std::string(GENERATE("llama", "qwen3_5")));
  const std::string keys =
      "'model={rope_parameters: {rope_type: yarn, factor: 8, original_max_position_embeddings: 4}}' ";
  user.complete("short", "train.stop_after=1");
  CHECK_THAT(user.train("short", keys).err, ContainsSubstring("model.rope_parameters was"));
  CHECK(user.sheaf("eval deck.yaml output.dir=short " + keys).status == 2);
  CHECK_THAT(user.complete("short", keys + "train.phase_after=1"),
             ContainsSubstring("changed: model.rope_parameters"));
  user.succeed("export short export --fp32");
  CHECK(user.loss("model.from=export --step 0") == user.loss(keys + "output.dir=short"));

  user.complete("adapter", keys + "lora.rank=2");
  CHECK_THAT(user.sheaf("export adapter peft --adapter").err,
             ContainsSubstring("no place for the RoPE keys"));
}

TEST_CASE("routers' biases are saved, resumed and exported, and the multi-token layer is copied") {
  const Tuner user("models/glm4_moe");
  const std::string keys = "model.router_bias_rate=0.25 train.steps=4 ";
  user.complete("whole", keys);
  user.complete("parts", keys + "train.stop_after=2");
  user.complete("parts", keys);
  CHECK(user.tensors("parts") == user.tensors("whole"));
  user.succeed("export parts export --fp32");
  CHECK(user.loss("model.from=export --step 0") == user.loss(keys + "output.dir=whole"));

  const Tensors before = values_of(open_weight_folder(user / "source"));
  const Tensors after = values_of(open_weight_folder(user / "export"));
  const auto is_kept = [&](const char* name) { return after.at(name) == before.at(name); };
  CHECK(!is_kept("model.layers.1.mlp.gate.e_score_correction_bias"));
  CHECK(is_kept("model.layers.3.eh_proj.weight"));

  CHECK_THAT(user.train("adapter", keys + "lora.rank=2").err, ContainsSubstring("LoRA freezes the routers'"));
  user.complete("adapter", "lora.rank=2");
  user.succeed("export adapter peft --adapter");
  CHECK(user.loss("lora.from=peft --step 0") == user.loss("lora.rank=2 output.dir=adapter"));
}

TEST_CASE("Kimi K2 is DeepSeek-V3, and its export says so") {
  const Tuner user("models/deepseek_v3");
  const double as_deepseek = user.loss("--step 0");
  user.set_config("/model_type", "kimi_k2");
  user.set_config("/auto_map/AutoModel", "modeling_deepseek.DeepseekV3Model");
  user.set_config("/seq_aux", true);
  CHECK(user.loss("--step 0") == as_deepseek);
  user.complete("out");
  user.succeed("export out export");
  const json config = json::parse(user.read("export/config.json"));
  CHECK((config.at("model_type") == "deepseek_v3" && !config.contains("auto_map")));
}

TEST_CASE("Mistral is Llama within its window, which cuda declines only if a document can exceed it") {
  const Tuner user("models/llama");
  const double as_llama = user.loss("--step 0");
  user.set_config("/model_type", "mistral");
  user.set_config("/sliding_window", 9);  // the tenth token has no target
  CHECK(user.loss("--step 0") == as_llama);
  user.set_config("/sliding_window", 8);
  CHECK(user.loss("--step 0") != as_llama);
  user.complete("out", "train.stop_after=1");
  user.set_config("/sliding_window", 7);
  CHECK_THAT(user.train("out").err, ContainsSubstring("model.sliding_window was 8"));
  CHECK_THAT(
      user.succeed("plan " + input_deck("mixtral_slice.yaml") + " model.sliding_window=4096 --gpu h100").out,
      ContainsSubstring("sliding attention: cuda"));
}

TEST_CASE("a deck's YaRN gives transformers' loss on heads that rotate in part") {
  const Tuner user("models/qwen3_5_vl");
  const json expected = json::parse(read_file(fixture("generated.json")))["yarn"];
  user.write("more.jsonl", json{{"input_ids", expected["input_ids"]}}.dump());
  const std::string keys = "--step 0 'model.rope_parameters=" + expected["rope"].dump() + "'";
  const auto loss = Catch::Approx(expected["loss"].get<double>()).epsilon(1e-6);
  CHECK(user.loss(keys) == loss);
  CHECK(user.loss(keys + " model.rope_parameters.attention_factor=1") != loss);
}

TEST_CASE("after images, generate writes what transformers does") {
  const Tuner user("models/qwen3_5_vl");
  const json expected = json::parse(read_file(fixture("generated.json")));
  user.write("source/tokenizer.json", expected["tokenizer"].dump());
  const std::string command =
      fmt::format("generate deck.yaml --step 0 --max-tokens {} ", expected["tokens"].dump());
  REQUIRE(expected["cases"].size() == 3);
  for (const json& sample : expected["cases"]) {
    std::string arguments = fmt::format("--prompt '{}'", sample["prompt"].get<std::string>());
    for (const std::string image : sample["images"]) arguments += " --image source/" + image;
    CHECK(lines_of(user.succeed(command + arguments).out).at(0) == sample["text"].get<std::string>());
  }
  for (const auto& [arguments, cause] :
       {std::pair{"--prompt a --image absent.png", "absent.png"},
        {"--prompt '<image><image>' --image source/image-0-4-0.png", "1 image(s) but 2 image token(s)"},
        {"--prompt a --top-p 0.9", "--temperature"},
        {"--prompt a --temperature 1 --top-p nan", "--top-p"}}) {
    const Outcome outcome = user.sheaf(command + arguments);
    CHECK(outcome.status == 2);
    CHECK_THAT(outcome.err, ContainsSubstring(cause));
  }
}

}  // namespace
}  // namespace sheaf::test
