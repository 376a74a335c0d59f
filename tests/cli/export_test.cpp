// What reads a run's weights: eval, export, generate and train.init_from.

#include <fmt/core.h>

#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>

#include "checkpoint/safetensors_writer.hpp"
#include "checkpoint/stored_type.hpp"
#include "checkpoint/weight_folder.hpp"
#include "cli/runs.hpp"
#include "core/error.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

namespace fs = std::filesystem;
using Catch::Matchers::ContainsSubstring;
using nlohmann::json;

double loss_of(const User& user, const std::string& arguments) {
  return json::parse(user.succeed("eval " + arguments).out).at("loss");
}

std::string bytes_in(const StoredTensor& tensor) { return tensor.bytes(0, INT64_MAX); }

const std::string source_deck =
    "model: {from: source}\ndata: {train: source/documents.jsonl, held_out: 0.4}\n"
    "packing: {token_budget: 256}\nprecision: fp32\ntrain: {steps: 2}\noptimizer: {lr: 1.0e-2}\n";

/// Gives each tensor of a folder's model.safetensors the file and the name that `place` returns.
void rewrite_weights(const fs::path& folder,
                     const std::function<std::pair<std::string, std::string>(const std::string&)>& place) {
  std::map<std::string, std::vector<TensorToWrite>> files;
  for (const auto& [name, tensor] : open_weight_folder(folder)) {
    const auto [file, new_name] = place(name);
    files[file].push_back({new_name, tensor.dtype, tensor.shape,
                           [bytes = std::string(bytes_in(tensor))](DurableFile& out) { out.append(bytes); }});
  }
  for (const auto& [file, tensors] : files) write_safetensors(folder / file, tensors);
}

TEST_CASE("eval and train.init_from take the newest checkpoint, or the step that is named") {
  const Trainer user;
  user.complete("out", "data.eval=eval.jsonl train.steps=4 train.eval_every=2 output.checkpoint_every=2");
  const std::vector<json> expected = user.records("out/eval.jsonl");
  const std::string deck = "deck.yaml output.dir=out data.eval=eval.jsonl ";
  CHECK(loss_of(user, deck) == expected.at(2).at("loss"));
  CHECK(loss_of(user, deck + "--step 2") == expected.at(1).at("loss"));
  CHECK(loss_of(user, deck + "--step 0") == expected.at(0).at("loss"));
  CHECK_THAT(user.sheaf("eval " + deck + "model.num_experts_per_tok=1").err,
             ContainsSubstring("model.num_experts_per_tok was 2"));

  const std::string phase = "data.eval=eval.jsonl train.init_from=out";
  user.complete("next", phase);
  CHECK(user.records("next/eval.jsonl").front().at("loss") == expected.at(2).at("loss"));
  user.complete("older", phase + "/checkpoints/step-00000002");
  CHECK(user.records("older/eval.jsonl").front().at("loss") == expected.at(1).at("loss"));
  CHECK(user.train("none", phase + "/absent").status == 2);
}

TEST_CASE("an export is its source with other values") {
  const std::string model = GENERATE("llama", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "qwen3_5_vl",
                                     "qwen2", "granitemoe", "gpt_oss", "qwen4_moe", "qwen4_vl");
  CAPTURE(model);
  const Trainer user;
  fs::copy(source_dir() / "tests/fixtures/models" / model, user / "source");
  fs::copy(user / "source", user / "copy");
  user.write("source/chat_template.jinja", "{{ messages }}");
  for (const std::string name : {"pytorch_model.bin", ".env", "notes.txt", "LICENSE"})
    user.write("source/" + name, "private");
  constexpr fs::perms owners = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(user / "source/LICENSE", owners);
  user.write("deck.yaml",
             "model: {from: source}\ndata: {train: source/documents.jsonl, eval: copy/documents.jsonl}\n"
             "packing: {token_budget: 256}\nprecision: fp32\ntrain: {steps: 2}\noptimizer: {lr: 0}\n");

  // Without learning, every byte must come back.
  user.complete("still");
  CHECK_THAT(user.succeed("export still same").out, ContainsSubstring(R"("LICENSE", "chat_template.jinja")"));
  const auto source = open_weight_folder(user / "source");
  const auto same = open_weight_folder(user / "same");
  REQUIRE(same.size() == source.size());
  for (const auto& [name, tensor] : source) {
    const StoredTensor& copy = same.at(name);
    CAPTURE(name);
    CHECK((copy.dtype == tensor.dtype && copy.shape == tensor.shape && bytes_in(copy) == bytes_in(tensor)));
    CHECK(copy.file.filename() == tensor.file.filename());
  }
  for (const std::string name : {"config.json", "chat_template.jinja"})
    CHECK(user.read("same/" + name) == user.read("source/" + name));
  for (const char* name :
       {"pytorch_model.bin", ".env", "notes.txt", "documents.jsonl", "expected.safetensors"})
    CHECK_FALSE(fs::exists(user / "same" / name));
  CHECK(fs::status(user / "same/LICENSE").permissions() == owners);

  fs::permissions(user / "source", fs::perms::owner_all);
  fs::permissions(source.begin()->second.file, owners);
  user.complete("out", "optimizer.lr=1e-2");
  user.succeed("export out trained/");
  CHECK(fs::status(user / "trained").permissions() == fs::perms::owner_all);
  for (const fs::path& file : fs::directory_iterator(user / "trained"))
    CHECK((fs::status(file).permissions() & ~owners) == fs::perms::none);
  const std::vector<json> losses = user.records("out/eval.jsonl");
  const double before = losses.front().at("loss");
  const double after = losses.back().at("loss");
  // The source's types round the weights.
  CHECK(std::abs(loss_of(user, "deck.yaml model.from=trained --step 0") - after) < 0.01 * (before - after));

  user.succeed("export out exact --fp32");
  CHECK(loss_of(user, "deck.yaml model.from=exact --step 0") == after);
  CHECK_THAT(user.read("exact/config.json"), !ContainsSubstring("float16"));

  CHECK_THAT(user.train("out", "model.from=trained").err, ContainsSubstring("model.from was"));
  CHECK_THAT(user.sheaf("export out trained").err, ContainsSubstring("exists already"));
  fs::rename(user / "source", user / "moved");
  CHECK_THAT(user.sheaf("export out again").err, ContainsSubstring("--source"));
  user.succeed("export out again --source moved");
  CHECK((user.files("again") == user.files("trained")));
}

TEST_CASE("the encoder's weights pass through phases with and without images") {
  const Trainer user;
  fs::copy(source_dir() / "tests/fixtures/models/qwen3_5_vl", user / "source");
  user.write("ids.jsonl", "{\"input_ids\": [1, 2, 3, 4]}\n");
  user.write("deck.yaml",
             "model: {from: source}\ndata: {train: source/documents.jsonl}\npacking: {token_budget: 256}\n"
             "precision: fp32\ntrain: {steps: 3}\noptimizer: {lr: 1.0e-3}\n");
  const auto encoder = [&](const std::string& dir) {
    Tensors tensors = user.tensors(dir);
    std::erase_if(tensors,
                  [](const auto& entry) { return !entry.first.starts_with("weight model.visual."); });
    return tensors;
  };
  user.complete("whole");
  user.complete("images", "train.stop_after=1");
  user.complete("images");
  CHECK((user.tensors("images") == user.tensors("whole")));

  user.complete("text", "data.train=ids.jsonl train.init_from=images train.stop_after=1", 2);
  user.complete("text", "data.train=ids.jsonl");
  REQUIRE_FALSE(encoder("images").empty());
  CHECK((encoder("text") == encoder("images")));

  // A run without images leaves the source's encoder for the next.
  user.complete("plain", "data.train=ids.jsonl");
  user.complete("frozen", "train.init_from=plain vision.freeze=true train.stop_after=1");
  user.complete("frozen", "vision.freeze=true");
  CHECK(encoder("frozen").empty());
  user.complete("thawed", "train.init_from=frozen optimizer.lr=0");
  user.complete("still", "optimizer.lr=0");
  CHECK((encoder("thawed") == encoder("still")));
}

TEST_CASE("an export has the run's limit on pixels, and its encoder loads again") {
  const Trainer user;
  fs::copy(source_dir() / "tests/fixtures/models/qwen3_5_vl", user / "source");
  const std::string model = GENERATE(
      "{from: source}",
      "{model_type: qwen3_5, vocab_size: 67, image_token_id: 64, hidden_size: 16, intermediate_size: 8, "
      "num_hidden_layers: 1, layer_types: [full_attention], head_dim: 8, "
      "vision_config: {depth: 1, hidden_size: 8, num_heads: 2, intermediate_size: 8, patch_size: 4}}");
  const std::string rest =
      "\nprecision: fp32\npacking: {token_budget: 256}\ntrain: {steps: 1}\noptimizer: {lr: 0}\n";
  user.write("deck.yaml",
             "model: " + model + rest + "data: {train: source/documents.jsonl, max_pixels: 300}\n");
  user.complete("first");
  user.succeed("export first hub");
  CHECK(json::parse(user.read("hub/preprocessor_config.json")).at("size").at("longest_edge") == 300);
  user.write("deck.yaml", "model: {from: hub}" + rest + "data: {train: source/documents.jsonl}\n");
  user.complete("second");
  CHECK(user.records("second/metrics.jsonl").at(0).at("loss") ==
        user.records("first/metrics.jsonl").at(0).at("loss"));

  // Without the key, the run's limit is half a pack, which is not the model's.
  user.write("deck.yaml", "model: " + model + rest + "data: {train: source/documents.jsonl}\n");
  user.complete("third");
  user.succeed("export third whole");
  CHECK(json::parse(user.read("whole/preprocessor_config.json")).at("size").at("longest_edge") ==
        (model == "{from: source}" ? 1 << 16 : 1 << 24));
}

TEST_CASE("multi-token weights in a file of their own are exported, and trained") {
  const Trainer user;
  fs::copy(source_dir() / "tests/fixtures/models/mtp_tied", user / "source");
  rewrite_weights(user / "source", [](const std::string& name) {
    return std::pair{name.starts_with("mtp.") ? "model_mtp.safetensors" : "model.safetensors", name};
  });
  user.write("deck.yaml", source_deck);
  const std::string file = "/model_mtp.safetensors";
  user.complete("plain");
  user.succeed("export plain kept");
  CHECK((user.read("kept" + file) == user.read("source" + file)));

  user.complete("out", "train.mtp_weight=0.5");
  user.succeed("export out trained --fp32");
  std::vector<float> values = user.tensors("out").at("weight mtp.fc.weight");
  const std::vector<float> expected = values;
  open_safetensors(user / ("trained" + file)).at("mtp.fc.weight").read(0, values);
  CHECK(values == expected);
  open_safetensors(user / ("source" + file)).at("mtp.fc.weight").read(0, values);
  CHECK(values != expected);
}

TEST_CASE("a tied pair may be stored under the head's name") {
  const Trainer user;
  fs::copy(source_dir() / "tests/fixtures/models/qwen3", user / "source");
  user.write("deck.yaml", source_deck);
  user.complete("usual");
  rewrite_weights(user / "source", [](const std::string& name) {
    return std::pair{"model.safetensors", name == "model.embed_tokens.weight" ? "lm_head.weight" : name};
  });
  user.complete("out");
  CHECK(user.metrics("out") == user.metrics("usual"));
  user.succeed("export out trained --fp32");
  CHECK(loss_of(user, "deck.yaml model.from=trained --step 0") ==
        user.records("out/eval.jsonl").back().at("loss"));
  user.complete("stages", "parallel.pipeline=2", 2);
  check_same_steps(user.metrics("stages"), user.metrics("usual"));
}

TEST_CASE("plan checks the tensors' names and shapes, if their files are there") {
  const Trainer user;
  fs::copy(source_dir() / "tests/fixtures/models/qwen3", user / "source");
  user.write("deck.yaml", source_deck);
  const std::string plan = "plan deck.yaml parallel.pipeline=2";
  user.succeed(plan);
  const auto [key, value, message] = GENERATE(
      table<std::string, json, std::string>({{"intermediate_size", 51, "gate_proj.weight has shape [50, 42]"},
                                             {"tie_word_embeddings", false, "lm_head.weight is missing"}}));
  json config = json::parse(user.read("source/config.json"));
  config[key] = value;
  user.write("source/config.json", config.dump());
  const Outcome outcome = user.sheaf(plan);
  CHECK(outcome.status == 2);
  CHECK_THAT(outcome.err, ContainsSubstring(message));
  fs::remove(user / "source/expected.safetensors");
  user.write("source/model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
  user.succeed(plan);
}

TEST_CASE("a base model that is tuned on chats stops at the turn's end, and so does its export") {
  const Trainer user;
  user.complete("base", "train.steps=1 model.vocab_size=260");
  user.succeed("export base source");
  json tokenizer = json::parse(user.read("source/tokenizer.json"));
  tokenizer["added_tokens"].push_back({{"id", 257}, {"content", "<end>"}, {"special", true}});
  user.write("source/tokenizer.json", tokenizer.dump());
  user.write("source/generation_config.json", R"({"eos_token_id": [256, 259], "top_k": 7})");
  user.write("source/chat_template.jinja",
             "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>\n{% endfor %}"
             "{% if add_generation_prompt %}<assistant>{% endif %}");
  user.write("train.jsonl", R"({"messages": [{"role": "user", "content": "Tea?"}, )"
                            R"({"role": "assistant", "content": "Yes"}]})");
  user.write(
      "deck.yaml",
      "model: {from: source}\ndata: {train: train.jsonl}\npacking: {token_budget: 32}\nprecision: fp32\n"
      "train: {epochs: 100}\noptimizer: {lr: 3.0e-2}\n");
  user.complete("out");
  CHECK(user.succeed("generate deck.yaml output.dir=out --chat --prompt Tea? --max-tokens 9").out == "Yes\n");
  user.succeed("export out model");
  CHECK(json::parse(user.read("model/generation_config.json")) ==
        json::parse(R"({"eos_token_id": [256, 259, 257], "top_k": 7})"));
}

TEST_CASE("a fresh export names its end token and its experts, and pins its tokenizer") {
  const Trainer user;
  fs::copy(source_dir() / "tests/fixtures/tokenizers/llama3.json", user / "lone.json");
  user.write(
      "deck.yaml",
      "model: {model_type: qwen3_5_moe, vocab_size: 4096, hidden_size: 8, num_hidden_layers: 1, head_dim: 8, "
      "layer_types: full_attention, num_local_experts: 3, num_experts_per_tok: 2, moe_intermediate_size: 8}\n"
      "data: {train: train.jsonl, tokenizer: lone.json}\npacking: {token_budget: 64}\ntrain: {steps: 1}\n");
  user.complete("out");
  user.succeed("export out model");
  std::map<std::string, json> ids;
  for (const json& token : json(json::parse(user.read("lone.json")).at("added_tokens")))
    ids[token.at("content")] = token.at("id");
  const json config = json::parse(user.read("model/config.json"));
  CHECK((config.at("num_experts") == 3 && !config.contains("num_local_experts")));
  CHECK(config.at("bos_token_id") == ids.at("<|begin_of_text|>"));
  CHECK(config.at("eos_token_id") == ids.at("<|end_of_text|>"));
  CHECK(json::parse(user.read("model/generation_config.json")).at("eos_token_id").at(0) ==
        config.at("eos_token_id"));
  CHECK(json::parse(user.read("model/tokenizer_config.json")) == json::parse(R"({
    "tokenizer_class": "", "model_input_names": ["input_ids", "attention_mask"],
    "eos_token": "<|end_of_text|>", "unk_token": null, "pad_token": null})"));

  // Only where Qwen's class would split otherwise is the name empty.
  for (const auto& [name, named] :
       {std::pair<std::string, std::string>{"qwen3", ""}, {"qwen3_5", "PreTrainedTokenizerFast"}}) {
    fs::copy(source_dir() / "tests/fixtures/tokenizers" / (name + ".json"), user / (name + ".json"));
    user.complete(name, "data.tokenizer=" + name + ".json");
    user.succeed(fmt::format("export {0} {0}/model", name));
    CHECK(json::parse(user.read(name + "/model/tokenizer_config.json")).at("tokenizer_class") == named);
  }
}

TEST_CASE("a fresh export has floats where transformers takes no integer") {
  const Trainer user;
  user.write("deck.yaml",
             "model: {model_type: llama, vocab_size: 257, hidden_size: 8, intermediate_size: 8, "
             "num_hidden_layers: 1, num_attention_heads: 2, rms_norm_eps: 1}\n"
             "data: {train: train.jsonl}\npacking: {token_budget: 64}\ntrain: {steps: 1}\n");
  user.complete("out");
  user.succeed("export out model");
  const json config = json::parse(user.read("model/config.json"));
  CHECK((config.at("rms_norm_eps").is_number_float() && config.at("hidden_size").is_number_integer()));
}

TEST_CASE("the multi-token layer's weights pass through phases with and without it") {
  const Trainer user;
  const std::string with = "train.steps=3 train.mtp_weight=0.5 train.init_from=plain";
  user.complete("plain", "train.steps=1");
  user.complete("whole", with);
  user.complete("out", with + " train.stop_after=1 parallel.pipeline=2", 2);
  user.complete("out", with);
  check_same_steps(user.metrics("out"), user.metrics("whole"));
  user.complete("next", "train.steps=1 train.init_from=out");
  CHECK(user.tensors("next").at("weight mtp.fc.weight") == user.tensors("out").at("weight mtp.fc.weight"));
}

TEST_CASE("a run on chats answers as it has learnt, and its export keeps its template") {
  const Trainer user;
  const std::string text =
      "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
      "{% if add_generation_prompt %}<assistant>{% endif %}";
  user.write("own.jinja", text);
  user.write("train.jsonl", R"({"messages": [{"role": "user", "content": "\"Hi\""}, )"
                            R"({"role": "assistant", "content": "wheat"}]})");
  const std::string keys = "data.chat_template=own.jinja packing.token_budget=64 ";
  user.complete("out", keys + "train.epochs=200 train.packs_per_step=1 optimizer.lr=3e-2");
  CHECK(user.succeed("generate deck.yaml output.dir=out " + keys + "--chat --prompt '\"Hi\"' --max-tokens 10")
            .out == "wheat\n");
  user.succeed("export out model");
  CHECK(json::parse(user.read("model/generation_config.json")) ==
        json::parse(R"({"eos_token_id": [256], "stop_strings": ["<end>"]})"));
  CHECK(user.read("model/chat_template.jinja") == text);
}

TEST_CASE("an export has the run's template and tokenizer, and nothing of the source's that overrules them") {
  const Trainer user;
  fs::copy(source_dir() / "tests/fixtures/models/llama", user / "source");
  user.write("source/tokenizer.json", "{}");
  user.write("source/tokenizer_config.json", "{}");
  user.write("source/added_tokens.json", R"({"<old>": 5})");
  user.write("source/chat_template.jinja", "old");
  user.write("source/chat_template.json", R"({"chat_template": "old"})");
  user.write("other/tokenizer.json", "{ }");
  user.write("other/tokenizer_config.json", R"({"chat_template": "new"})");
  user.write("lone.json", "{  }");
  user.write("deck.yaml",
             "model: {from: source}\ndata: {train: source/documents.jsonl}\n"
             "packing: {token_budget: 256}\ntrain: {steps: 1}\noptimizer: {lr: 0}\n");
  const auto exported = [&](const std::string& keys) {
    user.complete("out", keys);
    user.succeed("export out model");
    return user.files("model");
  };
  SECTION("a template in a config") {
    auto files = exported("data.chat_template=other/tokenizer_config.json");
    CHECK(files["chat_template.jinja"] == "new");
    CHECK_FALSE(files.contains("chat_template.json"));
  }
  SECTION("another model's tokenizer") {
    auto files = exported("data.tokenizer=other/tokenizer.json");
    for (const auto& [name, content] : user.files("other")) CHECK(files[name] == content);
    for (const char* name : {"added_tokens.json", "chat_template.jinja", "chat_template.json"})
      CHECK_FALSE(files.contains(name));
  }
  SECTION("a lone tokenizer keeps the source's other files") {
    auto files = exported("data.tokenizer=lone.json");
    CHECK(files["tokenizer.json"] == "{  }");
    CHECK(files["chat_template.jinja"] == "old");
  }
}

TEST_CASE("a fresh model is exported with its config and its tokenizer") {
  const Trainer user;
  user.write("eval.jsonl", "{\"text\": \"3 is 1+1+1, né?\\n\\u0001\"}\n");
  user.complete("out", "data.eval=eval.jsonl");
  user.succeed("export out model");
  user.write("plain.yaml", "model: {from: model}\ndata: {eval: eval.jsonl}\nprecision: fp32\n");
  CHECK(loss_of(user, "plain.yaml") ==
        Catch::Approx(user.records("out/eval.jsonl").back().at("loss").get<double>()).epsilon(1e-6));
}

TEST_CASE("generate continues what the run has learnt, up to the end token") {
  const Trainer user;
  user.write("train.jsonl", "{\"text\": \"a sheaf of wheat\"}\n");
  user.complete("out", "train.epochs=200 train.packs_per_step=1 optimizer.lr=3e-2");
  const std::string generate = "generate deck.yaml output.dir=out --prompt 'a sh' ";
  CHECK(user.succeed(generate).out == "eaf of wheat\n");
  CHECK(user.succeed(generate + "--max-tokens 3").out == "eaf\n");
  const std::string sampled = user.succeed(generate + "--temperature 9").out;
  CHECK(sampled == user.succeed(generate + "--temperature 9").out);
  CHECK(sampled != user.succeed(generate + "--temperature 9 --seed 1").out);
}

TEST_CASE("an export into 16 bits keeps, on average, an update far below their step") {
  const StoredType& type = *find_stored_type(GENERATE("F16", "BF16"));
  const float start = GENERATE(0.75F, -1.0F);
  const float update = GENERATE(0.0F, 1e-4F, -1e-4F);
  std::vector<float> values(1 << 18, start + update);
  std::string bytes(2 * values.size(), '\0');
  store_unbiased(type, values, bytes.data(), Random(1), 0);
  type.convert(bytes.data(), values);
  double sum = 0;
  for (const float value : values) sum += value - start;
  CHECK(std::abs(sum / static_cast<double>(values.size()) - update) <= 0.05 * std::abs(update));
  CHECK(std::ranges::max(values) - std::ranges::min(values) <= (update == 0 ? 0 : 0x1p-7F));
}

TEST_CASE("a short fp32 run with a small rate keeps its gain in a bf16 export") {
  const Trainer user;
  fs::copy(source_dir() / "tests/fixtures/models/qwen3_5_moe", user / "source");
  fs::copy(user / "source", user / "copy");
  user.write("deck.yaml",
             "model: {from: source}\ndata: {train: source/documents.jsonl, eval: copy/documents.jsonl}\n"
             "packing: {token_budget: 256}\nprecision: fp32\ntrain: {steps: 4}\noptimizer: {lr: 1.0e-5}\n");
  user.complete("out");
  user.succeed("export out trained");
  const double before = user.records("out/eval.jsonl").front().at("loss");
  const double after = user.records("out/eval.jsonl").back().at("loss");
  CHECK(std::abs(loss_of(user, "deck.yaml model.from=trained --step 0") - after) < 0.25 * (before - after));
}

TEST_CASE("floats are rounded to the nearest half, ties to even") {
  const StoredType& type = *find_stored_type("F16");
  const auto widen = [&](std::uint16_t half) {
    float value = 0;
    type.convert(reinterpret_cast<const char*>(&half), {&value, 1});
    return value;
  };
  const auto narrow = [&](float value) {
    std::uint16_t half = 0;
    type.store({&value, 1}, reinterpret_cast<char*>(&half));
    return half;
  };
  int wrong = 0;
  for (std::uint16_t half = 0; half < 0x7c00; ++half) {
    const float middle = half == 0x7bff ? 65520 : (widen(half) + widen(half + 1)) / 2;
    const bool is_right = narrow(-widen(half)) == (half | 0x8000) && narrow(middle) == half + half % 2 &&
                          narrow(std::nextafter(middle, 0.0F)) == half &&
                          narrow(std::nextafter(middle, 1e9F)) == half + 1;
    wrong += is_right ? 0 : 1;
  }
  CHECK(wrong == 0);
}

}  // namespace
}  // namespace sheaf::test
