#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <fstream>

#include "checkpoint/safetensors_writer.hpp"
#include "checkpoint/weight_folder.hpp"
#include "cli/runs.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

namespace fs = std::filesystem;
using Catch::Approx;
using Catch::Matchers::ContainsSubstring;

/// A user who fine-tunes a copy of a fixture, in `base`, on its own documents.
struct Tuner : Trainer {
  explicit Tuner(const std::string& model) {
    fs::copy(source_dir() / "tests/fixtures/models" / model, *this / "base");
    write("deck.yaml", R"(
model: {from: base}
data: {train: base/documents.jsonl, eval: held_out.jsonl}
packing: {token_budget: 250}
precision: fp32
optimizer: {lr: 1.0e-2}
train: {steps: 4}
)");
    write("held_out.jsonl", R"({"input_ids": [5, 9, 33, 2, 41, 7, 7, 18, 60, 1, 12, 30]})");
  }

  double loss(const std::string& keys) const {
    return nlohmann::json::parse(succeed("eval deck.yaml " + keys).out).at("loss");
  }

  void check_refused(const std::string& command, const std::string& cause) const {
    CAPTURE(command);
    const Outcome outcome = sheaf(command);
    CHECK(outcome.status == 2);
    CHECK_THAT(outcome.err, ContainsSubstring(cause));
  }
};

TEST_CASE("a LoRA run saves only its adapter, resumes exactly, and exports both ways") {
  const auto [model, targets] =
      GENERATE(table<std::string, std::string>({{"qwen2", "null"},
                                                {"granitemoe", "null"},
                                                {"qwen3_5_moe", "null"},
                                                {"qwen3_5_vl", "all-linear"},
                                                {"qwen3_moe", "[o_proj,gate_up_proj,down_proj]"},
                                                {"granitemoe", "gate_up_proj"},
                                                {"gpt_oss", "[o_proj,gate_up_proj,down_proj]"},
                                                {"qwen4_moe", "null"}}));
  CAPTURE(model);
  const Tuner user(model);
  const std::string lora = " lora.rank=4 lora.alpha=6 lora.targets=" + targets;
  user.complete("whole", lora);
  user.complete("broken", lora + " train.stop_after=2");
  user.complete("broken", lora);
  const Tensors tensors = user.tensors("whole");
  CHECK((user.tensors("broken") == tensors));
  for (const auto& [name, values] : tensors)
    CHECK((name.find(".lora_") != name.npos || name.starts_with("count")));

  const double loss = user.loss("output.dir=whole" + lora);
  CHECK(std::abs(loss - user.loss("--step 0")) > 1e-3);
  user.succeed("export whole merged --fp32");
  CHECK(user.loss("--step 0 model.from=merged") == Approx(loss).epsilon(1e-5));
  user.succeed("export whole adapter --adapter");
  CHECK(user.loss("--step 0 lora.from=adapter") == loss);
  CHECK(!fs::exists(user / "adapter/config.json"));
}

TEST_CASE("an exported adapter has the names and shapes that peft gave it") {
  const std::string model = GENERATE("qwen2", "llama", "qwen3_5_moe", "qwen3_5_vl", "qwen3_moe", "granitemoe",
                                     "gpt_oss", "qwen4_moe");
  const Tuner user(model);
  const fs::path adapter = source_dir() / "tests/fixtures/adapters" / model;
  user.complete("run", "optimizer.lr=0 lora.from=" + shell_word(adapter));
  user.succeed("export run adapter --adapter");
  const auto values = [](const fs::path& folder) {
    std::map<std::string, std::pair<std::vector<Index>, std::vector<float>>> all;
    for (const auto& [name, tensor] : open_safetensors(folder / "adapter_model.safetensors")) {
      all[name] = {tensor.shape, std::vector<float>(tensor.shape.front() * tensor.shape.back())};
      tensor.read(0, all[name].second);
    }
    return all;
  };
  CHECK((values(user / "adapter") == values(adapter)));
  CHECK(user.loss("--step 0 lora.from=adapter") == user.loss("--step 0 lora.from=" + shell_word(adapter)));
}

TEST_CASE("peft's adapter on Qwen4's index is left out, unless it changes the index") {
  const Tuner user("qwen4_moe");
  const fs::path adapter = source_dir() / "tests/fixtures/adapters/qwen4_moe";
  fs::copy(adapter, user / "adapter");
  const auto write_with = [&](char byte_of_b) {
    std::vector<TensorToWrite> tensors;
    const auto add = [&](const std::string& name, const std::vector<Index>& shape, const std::string& bytes) {
      tensors.push_back({name, "F32", shape, [bytes](DurableFile& file) { file.append(bytes); }});
    };
    for (const auto& [name, tensor] : open_safetensors(adapter / "adapter_model.safetensors"))
      add(name, tensor.shape, tensor.bytes(0, INT64_MAX));
    const std::string index = "base_model.model.model.layers.1.self_attn.indexer.index_qk_proj";
    add(index + ".lora_A.weight", {2, 36}, std::string(288, '?'));
    add(index + ".lora_B.weight", {40, 2}, std::string(320, byte_of_b));
    fs::remove(user / "adapter/adapter_model.safetensors");
    write_safetensors(user / "adapter/adapter_model.safetensors", tensors);
  };
  write_with(0);
  CHECK(user.loss("--step 0 lora.from=adapter") == user.loss("--step 0 lora.from=" + shell_word(adapter)));
  write_with('?');
  user.check_refused("eval deck.yaml --step 0 lora.from=adapter", "without a gradient");
}

TEST_CASE("a LoRA checkpoint moves between layouts") {
  const Tuner user("qwen3_5_moe");
  const std::string lora =
      " lora.rank=4 lora.targets=[all-linear,gate_up_proj,down_proj] train.packs_per_step=2 "
      "packing.token_budget=140";
  user.complete("whole", lora);
  user.complete("moved", lora + " train.stop_after=1 parallel.tensor=2 parallel.context=2", 4);
  user.complete("moved", lora + " train.stop_after=3 parallel.pipeline=2", 4);
  user.complete("moved", lora);
  check_same_steps(user.metrics("moved"), user.metrics("whole"));
}

TEST_CASE("frozen weights that no folder has stay in the checkpoints") {
  const Tuner user("qwen2");
  const std::string precision = GENERATE(" precision=fp32", " precision=bf16");
  const std::string tuning = GENERATE(" lora.rank=4", R"( "train.freeze=['*.k_proj.*','*.layers.0.*']")");
  const std::string keys = precision + tuning;
  user.complete("first", precision);
  user.complete("whole", keys + " train.init_from=first");
  user.complete("broken", keys + " train.init_from=first train.stop_after=2");
  fs::remove_all(user / "first");
  user.complete("broken", keys);
  CHECK((user.tensors("broken") == user.tensors("whole")));
  user.succeed("export broken merged --fp32");
  CHECK(user.loss("--step 0 model.from=merged precision=fp32") ==
        Approx(user.loss("output.dir=whole" + tuning)).epsilon(1e-5));
  user.check_refused("export broken adapter --adapter", "adapter");
}

TEST_CASE(
    "weights that are held in fp8 keep their first values in checkpoints, and the run resumes exactly") {
  const Tuner user("qwen3_moe");
  const std::string wide =
      " model.from=null model.model_type=qwen3_moe model.vocab_size=128 model.hidden_size=64 "
      "model.num_hidden_layers=2 model.num_attention_heads=2 model.num_key_value_heads=1 model.head_dim=64 "
      "model.num_experts=4 model.num_experts_per_tok=2 model.moe_intermediate_size=32";
  const std::string adapted = wide + " lora.rank=4 lora.targets=[q_proj,down_proj]";
  const std::string keys = adapted + " precision=fp8";
  if (user.sheaf("train deck.yaml output.dir=probe train.stop_after=1" + keys).err.find("fp8 needs") !=
      std::string::npos)
    SKIP("there is no fp8 here");
  user.complete("first", wide + " precision=bf16 train.stop_after=1");
  CHECK_THAT(user.complete("whole", keys + " train.init_from=first"), ContainsSubstring("held in fp8"));
  user.complete("broken", keys + " train.init_from=first train.stop_after=2");
  user.complete("broken", keys);
  const Tensors tensors = user.tensors("broken");
  CHECK((tensors == user.tensors("whole")));
  user.complete("plain", adapted + " precision=bf16 train.init_from=first");
  for (const auto& [name, values] : user.tensors("plain")) {
    CAPTURE(name);
    if (name.starts_with("weight") && name.find(".lora_") == name.npos) CHECK((tensors.at(name) == values));
  }
}

TEST_CASE("train.freeze takes routed experts by the names in their folder, all or none") {
  const Tuner user("qwen3_moe");
  user.complete("run", " train.freeze=[model.*.gate_proj.*,model.*.up_proj.*]");
  user.succeed("export run merged");
  const auto before = open_weight_folder(user / "base");
  for (const auto& [name, tensor] : open_weight_folder(user / "merged")) {
    if (name.find(".experts.0.") == name.npos) continue;
    CAPTURE(name);
    CHECK((tensor.bytes(0, 1024) == before.at(name).bytes(0, 1024)) == !name.ends_with("down_proj.weight"));
  }
  user.check_refused("train deck.yaml train.freeze=model.*.gate_proj.*", "8 of the 16 matrices");
}

TEST_CASE("a checkpoint that leaves weights to its source notices a change anywhere in them") {
  const Tuner user("qwen2");
  const std::string keys = GENERATE(" lora.rank=4", " train.freeze=model.embed_tokens.weight");
  user.complete("run", keys + " train.stop_after=2");
  const StoredTensor embedding = open_weight_folder(user / "base").at("model.embed_tokens.weight");
  const std::string last_row = embedding.bytes(Index{70} * 40 * 2, 80);
  const auto place = static_cast<std::streamoff>(user.read("base/model.safetensors").find(last_row));
  std::fstream(user / "base/model.safetensors").seekp(place).put(static_cast<char>(last_row[0] ^ 1));

  user.check_refused("train deck.yaml output.dir=run" + keys, "model.from's content");
  user.check_refused("eval deck.yaml output.dir=run" + keys, "leaves its frozen weights to model.from");
  user.check_refused("train deck.yaml output.dir=next train.init_from=run" + keys,
                     "leaves its frozen weights");
  user.check_refused("export run merged", "does not hold the model");
}

TEST_CASE("no command drops or changes a run's adapter in silence") {
  const Tuner user("qwen2");
  user.complete("run", "lora.rank=4 train.stop_after=2");
  user.complete("plain", "train.stop_after=2");
  for (const std::string command : {"eval deck.yaml output.dir=run ", "train deck.yaml output.dir=run ",
                                    "train deck.yaml output.dir=next train.init_from=run "}) {
    user.check_refused(command, "lora.rank was 4");
    user.check_refused(command + "lora.rank=4 lora.alpha=8", "lora.alpha was 4");
    user.check_refused(command + "lora.rank=4 lora.targets=q_proj", "only the checkpoint has an adapter");
  }
  user.check_refused("train deck.yaml output.dir=plain lora.rank=4", "lora.rank was 0");
  user.check_refused("train deck.yaml output.dir=plain train.freeze=lm_head.weight",
                     "train.freeze was not set");
  user.succeed("export run adapter --adapter");
  user.check_refused("eval deck.yaml output.dir=plain lora.from=adapter", "did not start from");
  user.check_refused("eval deck.yaml output.dir=plain lora.from=adapter --step 2",
                     "only the deck has an adapter");
}

TEST_CASE("a run knows its first adapter by its content") {
  const Tuner user("qwen2");
  user.complete("fresh", "lora.rank=4 train.stop_after=1");
  user.succeed("export fresh one --adapter");
  user.complete("run", "lora.from=one train.stop_after=1");
  user.succeed("export run other --adapter");
  for (const std::string run : {"fresh", "run"}) {
    const std::string rest = " deck.yaml lora.from=other output.dir=" + run;
    user.check_refused("eval" + rest, "did not start from this model.from and lora.from");
    user.check_refused("eval" + rest + " --step 1", "lora.from's content");
    user.check_refused("train" + rest, "lora.from's content");
  }
  fs::rename(user / "one", user / "moved");
  user.complete("run", "lora.from=moved");
}

TEST_CASE("an adapter on the multi-token layer is left out of evaluation, and never dropped in training") {
  const Tuner user("mtp_moe");
  user.write("held_out.jsonl", R"({"input_ids": [5, 9, 28, 2, 7, 7, 18, 1, 12]})");
  user.complete("run", "lora.rank=4 train.mtp_weight=0.1");
  user.succeed("export run adapter --adapter");
  const double loss = user.loss("output.dir=run lora.rank=4 train.mtp_weight=0.1");
  CHECK(user.loss("output.dir=run lora.rank=4") == loss);
  CHECK(user.loss("--step 0 lora.from=adapter") == loss);
  user.check_refused("train deck.yaml lora.from=adapter", "set train.mtp_weight");
}

TEST_CASE("what an adapter or a pattern cannot do is refused by name") {
  const Tuner user("qwen3_5_vl");
  for (const auto& [keys, cause] : std::map<std::string, std::string>{
           {"train.freeze=embed_tokens", "matches no tensor"},
           {"'train.freeze=[\"*\"]'", "nothing to train"},
           {"lora.alpha=8", "give lora.rank"},
           {"lora.rank=4 lora.dropout=0.05", "lora.dropout"},
           {"lora.rank=4 lora.targets=[q_proj,qproj]", "'qproj' matches no linear layer"},
           {"lora.rank=4 lora.targets=gate_proj", "Name gate_up_proj for the routed experts"},
           {"lora.rank=4 lora.targets=gate", "routers"},
           {"lora.rank=4 lora.targets=lm_head", "the head"},
           {"lora.rank=4 lora.targets=qkv vision.freeze=true", "vision.freeze is true"},
           {"lora.rank=4 lora.targets=qkv data.train=held_out.jsonl data.eval=null", "no image"}}) {
    user.check_refused("train deck.yaml " + keys, cause);
    user.check_refused("plan deck.yaml " + keys, cause);
  }

  fs::copy(source_dir() / "tests/fixtures/adapters/qwen3_5_vl", user / "adapter");
  const nlohmann::json config = nlohmann::json::parse(user.read("adapter/adapter_config.json"));
  const nlohmann::json features =
      nlohmann::json::parse(R"({"use_dora": true, "lora_dropout": 0.05, "bias": "all",
      "modules_to_save": ["lm_head"], "rank_pattern": {"q_proj": 8}, "init_lora_weights": "pissa", "peft_type": "IA3",
      "a_later_feature": {"size": 2}})");
  for (const auto& [key, value] : features.items()) {
    nlohmann::json changed = config;
    changed[key] = value;
    user.write("adapter/adapter_config.json", changed.dump());
    user.check_refused("train deck.yaml lora.from=adapter", key);
  }
  user.check_refused(
      "train deck.yaml lora.from=" + shell_word(source_dir() / "tests/fixtures/adapters/llama"),
      "does not have");
}

}  // namespace
}  // namespace sheaf::test
