#include "checkpoint/hf/adapter_folder.hpp"

#include <mutex>
#include <nlohmann/json.hpp>

#include "checkpoint/hf/expert_order.hpp"
#include "model/tuning.hpp"

namespace sheaf {
namespace {

constexpr std::string_view wrapper = "base_model.model.";
/// peft wraps the experts' module once for each adapted matrix, the gate and up first.
constexpr std::string_view inner_wrapper = ".base_layer";

using Axes = std::array<Index, 3>;

/// A tensor of `shape` whose axes have these `strides` in `source`, which is read once and whole.
TensorReader reordered(TensorReader source, Axes shape, Axes strides) {
  const auto cache = std::make_shared<std::pair<std::once_flag, std::vector<float>>>();
  return [source = std::move(source), shape, strides, cache](Index first, std::span<float> values) {
    std::vector<float>& all = cache->second;
    std::call_once(cache->first, [&] {
      all.resize(shape[0] * shape[1] * shape[2]);
      source(0, all);
    });
    for (Index i = first; float& value : values) {
      const Index row = i / shape[2];
      value = all[row / shape[1] * strides[0] + row % shape[1] * strides[1] + i++ % shape[2] * strides[2]];
    }
  };
}

/// Gives the adapters of the routed experts Sheaf's names and shapes. Only their shapes say which of the
/// experts' matrices they are for.
void take_routed(const Deck& deck, const MoeSpec& moe, std::map<std::string, StoredTensor>& tensors) {
  const Index rank = deck.lora.rank;
  const Index hidden = deck.model.hidden;
  std::set<std::string> modules;
  for (const auto& [name, tensor] : tensors) modules.insert(module_of(name));
  for (const std::string& module : modules) {
    const std::string experts = module.substr(0, module.rfind(inner_wrapper));
    if (!experts.ends_with(".experts")) continue;
    const std::array pair{tensors.extract(module + std::string(lora_a_suffix)),
                          tensors.extract(module + std::string(lora_b_suffix))};
    const auto fits = [&](Index inputs, Index outputs) {
      return pair[0] && pair[0].mapped().shape == std::vector{moe.experts * rank, inputs} && pair[1] &&
             pair[1].mapped().shape == std::vector{outputs, rank * moe.experts};
    };
    if (!fits(hidden, 2 * moe.width) && !fits(moe.width, hidden)) {
      reject_input(
          "{}: the matrices of {} fit neither gate_up_proj nor down_proj; are they for another model?",
          deck.lora.from.string(), module);
    }
    const std::string matrix = experts + (fits(moe.width, hidden) ? ".down_proj" : ".gate_up_proj");
    const auto add = [&](std::string_view suffix, const StoredTensor& stored, Index features, Axes strides) {
      const Axes shape{moe.experts, features, rank};
      const StoredTensor own{
          .file = stored.file,
          .shape = {shape.begin(), shape.end()},
          .name = stored.name,
          .dtype = "F32",
          .derived = reordered(std::bind_front(&StoredTensor::read, stored), shape, strides)};
      if (!tensors.emplace(matrix + std::string(suffix), own).second)
        reject_input("{}: {} has two adapters", deck.lora.from.string(), matrix);
    };
    const Index inputs = pair[0].mapped().shape.back();
    add(lora_a_suffix, pair[0].mapped(), inputs, {rank * inputs, 1, inputs});
    add(lora_b_suffix, pair[1].mapped(), pair[1].mapped().shape.front(),
        {1, rank * moe.experts, moe.experts});
  }
}

}  // namespace

std::map<std::string, StoredTensor> open_adapter_folder(const Deck& deck) {
  const std::filesystem::path file = deck.lora.from / adapter_weights_file;
  if (std::error_code error; !exists(file, error))
    reject_input("{} has no {}; Sheaf reads an adapter only as safetensors", deck.lora.from.string(),
                 adapter_weights_file);
  const TensorNames& names = family_of(deck.model.model_type).names;
  std::map<std::string, StoredTensor> tensors;
  for (const auto& [name, tensor] : open_safetensors(file)) {
    if (!is_adapter(name))
      reject_input("{}: tensor {} is not a linear layer's lora_A or lora_B, and Sheaf reads no other",
                   file.string(), name);
    if (!tensors.emplace(names.own(name.substr(name.starts_with(wrapper) ? wrapper.size() : 0)), tensor)
             .second)
      reject_input("{}: tensor {} is there under two names", file.string(), name);
  }
  if (tensors.empty()) reject_input("{} has no tensor", file.string());
  if (const auto* moe = deck.model.find<MoeSpec>()) take_routed(deck, *moe, tensors);
  return tensors;
}

PeftMatrix::PeftMatrix(const TensorNames& names, const std::string& name, const SavedTensor& tensor)
    : shape(tensor.shape()), read(ExpertOrder(names, name, shape).to_stored(tensor.reader())) {
  if (shape.size() < 3) return;
  const auto [experts, features, rank] = Axes{shape[0], shape[1], shape[2]};
  if (name.ends_with(lora_a_suffix)) {
    shape = {experts * rank, features};
    read = reordered(read, {experts, rank, features}, {features * rank, 1, rank});
  } else {
    shape = {features, rank * experts};
    read = reordered(read, {features, rank, experts}, {rank, 1, features * rank});
  }
}

PeftFolder::PeftFolder(const Checkpoint& checkpoint, bool has_vision) {
  const RunOrigin& origin = checkpoint.manifest.origin;
  TensorNames names = family_of(origin.fixed.at("model.model_type")).names;
  if (!names.renames_modules) names.renames.clear();
  const SavedTensors::ByName& all = checkpoint.tensors.all(saved::weight);
  // In full, since peft would also take a short name such as down_proj for the routed experts.
  std::set<std::string> modules;
  std::set<std::string> parameters;
  for (const auto& [name, tensor] : all) {
    const std::string own = module_of(name);
    const std::string suffix = name.substr(own.size());
    const bool is_routed = tensor.shape().size() == 3;
    const std::string parent = is_routed ? own.substr(0, own.rfind('.')) : own;
    std::string module = module_of(names.stored(parent + suffix, has_vision));
    (is_routed ? parameters : modules).insert(module + own.substr(parent.size()));
    if (own.ends_with(".gate_up_proj") && all.contains(parent + ".down_proj" + suffix))
      module += inner_wrapper;
    tensors.emplace(std::string(wrapper) + module + suffix, PeftMatrix(names, name, tensor));
  }
  const std::string& given = origin.given.at("model.from");
  const bool is_hub_id =
      origin.source.parent_path().filename() == "snapshots" && !origin.source.string().ends_with(given);
  nlohmann::ordered_json keys{
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"base_model_name_or_path", is_hub_id ? given.substr(0, given.find('@')) : origin.source.string()},
      {"r", std::stoll(origin.fixed.at("lora.rank"))},
      {"lora_alpha", nlohmann::json::parse(origin.fixed.at("lora.alpha"))},
      {"lora_dropout", 0.0},
      {"bias", "none"},
      {"inference_mode", true},
      {"target_modules", modules}};
  if (!parameters.empty()) keys.update({{"target_parameters", parameters}, {"peft_version", "0.19.0"}});
  if (is_hub_id) keys["revision"] = origin.source.filename().string();
  config = keys.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
}

}  // namespace sheaf
