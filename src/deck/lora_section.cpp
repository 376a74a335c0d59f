#include <algorithm>
#include <cmath>
#include <set>

#include "config/hub.hpp"
#include "config/yaml.hpp"
#include "deck/deck_keys.hpp"

namespace sheaf {
namespace {

constexpr Index max_rank = 4096;

/// Keys of adapter_config.json that say nothing of the result, or nothing that the tensors' names do not.
constexpr std::array descriptive_keys{
    "auto_mapping",   "base_model_name_or_path", "eva_config",     "exclude_modules", "inference_mode",
    "layers_pattern", "layers_to_transform",     "megatron_core",  "peft_version",    "qalora_group_size",
    "revision",       "runtime_config",          "target_modules", "task_type"};

/// peft's features are off at such a value.
bool is_off(const Value& value) {
  return value.kind == Value::Kind::scalar
             ? std::set<std::string>{"false", "none", "0", "0.0"}.contains(value.text)
             : value.items.empty();
}

void read_adapter_config(const Value& from, DeckUse use, LoraKeys& lora) {
  const std::filesystem::path file = lora.from / "adapter_config.json";
  if (std::error_code error; !exists(file, error))
    reject_value(from, "{} has no adapter_config.json; give a folder that peft has saved",
                 lora.from.string());
  const Value config = read_yaml_file(file);
  bool is_rank_stabilized = false;
  lora.rank = 8;  // peft's defaults
  lora.alpha = 8;
  for (const Value& entry : config.items) {
    if (entry.name == "r") {
      lora.rank = integer(1, max_rank).read(entry);
    } else if (entry.name == "lora_alpha") {
      lora.alpha = number(Bound::open, 0).read(entry);
    } else if (entry.name == "peft_type") {
      one_of({"LORA"}).read(entry);
    } else if (is_off(entry) || std::ranges::count(descriptive_keys, entry.name) > 0) {
      continue;
    } else if (entry.name == "target_parameters") {
      // Before then it took an expert's inputs for its outputs.
      const Value* const version = config.find("peft_version");
      if (version == nullptr || version->text.starts_with("0.18."))
        reject_value(entry, "Sheaf reads such an adapter only from peft 0.19 or later");
    } else if (entry.name == "use_rslora") {
      is_rank_stabilized = boolean().read(entry);
    } else if (entry.name == "init_lora_weights") {
      // The other ways change the base model's weights as well.
      one_of({"true", "gaussian", "eva", "orthogonal"}).read(entry);
    } else if (entry.name != "lora_dropout") {
      reject_value(entry, "Sheaf lacks this feature of peft. Merge the adapter with peft's merge_and_unload");
    } else if (use == DeckUse::train) {
      reject_value(entry, "Sheaf has no dropout; set this to 0 to train on without it");
    }
  }
  if (is_rank_stabilized) lora.alpha *= std::sqrt(static_cast<double>(lora.rank));
}

}  // namespace

void declare_lora(KeyTable& keys, LoraKeys& lora) {
  keys.add_optional("lora.rank", lora.rank, integer(1, max_rank), "none",
                    "Freeze the model and train an [adapter](finetuning.md) of this rank, as peft's `r`.");
  keys.add_optional("lora.alpha", lora.alpha, number(Bound::open, 0), "`lora.rank`",
                    "The adapter's result is scaled by alpha / rank.");
  keys.add_optional("lora.targets", lora.targets, list_of(plain_text()),
                    "the decoder's linear layers but the head, the router and the routed experts",
                    "The layers to adapt, as peft's `target_modules`.");
  keys.add_optional("lora.from", lora.from, path_or_hub_id(), "none",
                    "A peft adapter to start from, which gives the three keys above.");
  keys.add_fixed("lora.dropout", number(Bound::closed, 0), "0");
  keys.add_fixed("lora.use_dora", boolean(), "false");
}

void finish_lora(const Value& root, DeckUse use, Deck& deck) {
  LoraKeys& lora = deck.lora;
  const Value* const from = root.find("lora.from");
  for (const char* key : {"lora.rank", "lora.alpha", "lora.targets"}) {
    const Value* const value = root.find(key);
    if (value == nullptr) continue;
    if (from != nullptr) reject_value(*value, "the adapter in lora.from decides this");
    if (lora.rank == 0) reject_value(*value, "give lora.rank too, such as 16");
  }
  if (root.find("lora.targets") != nullptr && lora.targets.empty())
    reject_value(root.nearest("lora.targets"), "the list is empty");
  if (from != nullptr) {
    if (deck.model_folder.empty() || !deck.train.init_from.empty())
      reject_value(*from, "an adapter needs its base model in model.from, and no train.init_from");
    read_adapter_config(*from, use, lora);
  }
  if (lora.rank == 0) return;
  if (lora.alpha == 0) lora.alpha = static_cast<double>(lora.rank);
  if (!deck.train.frozen.empty())
    reject_value(root.nearest("train.freeze"),
                 "LoRA freezes all but its adapter; choose layers by lora.targets");
  if (const Value* rate = root.find("model.router_bias_rate");
      rate != nullptr && number(Bound::closed, 0).read(*rate) > 0)
    reject_value(*rate, "LoRA freezes the routers' biases, since an adapter has no place for them");
}

}  // namespace sheaf
