#include "engine/targets.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <regex>

#include "checkpoint/hf/adapter_folder.hpp"
#include "checkpoint/stored_type.hpp"
#include "core/error.hpp"
#include "families/family.hpp"

namespace sheaf {
namespace {

/// A tensor of the whole model.
struct Entry {
  const Parameter& parameter;
  const NamedTensor& tensor;
  std::vector<std::string> spellings;  ///< its names in transformers' classes and in folders

  const std::string& name() const { return tensor.name; }
  bool is_in_encoder() const { return parameter.group == ParameterGroup::encoder; }
  bool is_routed() const { return parameter.is_routed(); }
  /// What transformers has as an `nn.Linear`, but for the head.
  bool is_linear() const {
    return parameter.is_linear && tensor.shape.size() == 2 && !name().ends_with(router_name);
  }

  Index layer(const ModelSpec& model) const {
    constexpr std::string_view prefix = "model.layers.";
    if (name().starts_with(prefix)) return std::stoll(name().substr(prefix.size()));
    return is_in_encoder() || name() == embedding_name ? -1 : std::ssize(model.layers);
  }
};

std::vector<Entry> list_tensors(const ModelSpec& model, const Parameters& whole) {
  const TensorNames& names = family_of(model.model_type).names;
  std::vector<Entry> entries;
  for (const Parameter& parameter : whole.all()) {
    for (const NamedTensor& tensor : parameter.tensors)
      entries.push_back({parameter, tensor, names.spellings(tensor.name)});
  }
  return entries;
}

void add_frozen(const std::vector<std::string>& patterns, const TensorNames& names,
                const std::vector<Entry>& entries, Tuning& tuning) {
  std::set<std::string> unused(patterns.begin(), patterns.end());
  const auto is_named = [&](const TensorPart& part) {
    bool found = false;
    for (const std::string& name : names.spellings(part.name)) {
      for (const std::string& pattern : patterns) {
        if (fnmatch(pattern.c_str(), name.c_str(), 0) != 0) continue;
        unused.erase(pattern);
        found = true;
      }
    }
    return found;
  };
  for (const Entry& entry : entries) {
    const TensorPart whole{entry.name(), entry.tensor.shape};
    const std::vector<TensorPart> parts =
        names.exports_parts ? names.parts(whole.name, whole.shape) : std::vector{whole};
    const auto named = std::ranges::count_if(parts, is_named);
    if (is_named(whole) || named == std::ssize(parts)) {
      tuning.frozen.insert(whole.name);
    } else if (named > 0) {
      reject_input(
          "train.freeze names {} of the {} matrices in {}, which train or freeze together. Name them all, or "
          "leave the routed experts out",
          named, parts.size(), whole.name);
    }
  }
  if (!unused.empty()) {
    reject_input(
        "train.freeze: '{}' matches no tensor. A pattern spans a whole name, as '*.layers.0.*' does {}",
        *unused.begin(), entries.at(1).name());
  }
}

void adapt(const Entry& entry, std::string_view asked_by, Tuning& tuning) {
  if (!entry.is_linear() && !entry.is_routed()) {
    reject_input(
        "{} includes {}. Sheaf has no adapters for {}; name other layers, as in "
        "[q_proj, shared_expert.down_proj]",
        asked_by, entry.name(),
        entry.name().ends_with(router_name) ? "routers"
        : entry.parameter.is_state          ? "layers without a gradient"
        : entry.name() == head_name         ? "the head"
                                            : "layers that are not linear");
  }
  tuning.adapted.insert(module_of(entry.name()));
}

/// peft takes a list's items for the ends of names, and a lone string for a regular expression.
void add_target(const std::string& target, const std::vector<Entry>& entries, Tuning& tuning) {
  std::regex expression;
  try {
    expression = std::regex(target);
  } catch (const std::regex_error&) {
    reject_input("lora.targets: '{}' is neither the end of a layer's name nor a regular expression", target);
  }
  const auto names = [&](const std::string& module) {
    return module.ends_with('.' + target) || std::regex_match(module, expression);
  };
  // peft would adapt the fused experts too, at twice the rank.
  const auto names_half = [&](const std::string& tensor) {
    const std::string experts = tensor.substr(0, tensor.rfind('.'));
    return tensor.ends_with("gate_up_proj") && (names(experts + ".gate_proj") || names(experts + ".up_proj"));
  };
  bool is_used = false;
  for (const Entry& entry : entries) {
    const auto matches = [&](const std::string& tensor) {
      return entry.parameter.kind != ParameterKind::vector && !entry.parameter.is_state &&
             entry.tensor.shape.size() > 1 && names(module_of(tensor));
    };
    if (target == "all-linear" ? !entry.is_linear() : std::ranges::none_of(entry.spellings, matches)) {
      if (std::ranges::none_of(entry.spellings, names_half)) continue;
      reject_input(
          "lora.targets: '{}' includes a half of {}. Name gate_up_proj for the routed experts, and layers "
          "such "
          "as shared_expert.gate_proj for the others",
          target, entry.name());
    }
    adapt(entry, fmt::format("lora.targets: '{}'", target), tuning);
    is_used = true;
  }
  if (!is_used) reject_input("lora.targets: '{}' matches no linear layer of this model", target);
}

bool is_zero(const StoredTensor& tensor) {
  std::vector<float> values(elements_of(tensor.shape));
  tensor.read(0, values);
  return std::ranges::count(values, 0.0F) == std::ssize(values);
}

void add_adapters(const Deck& deck, const std::vector<Entry>& entries, Tuning& tuning) {
  const LoraKeys& lora = deck.lora;
  tuning.rank = lora.rank;
  tuning.scale = static_cast<float>(lora.alpha / static_cast<double>(lora.rank));
  for (const Entry& entry : entries) {
    tuning.frozen.insert(entry.name());
    const bool is_default = entry.is_linear() && !entry.is_in_encoder() && !entry.parameter.is_router;
    if (is_default && lora.targets.empty() && lora.from.empty())
      tuning.adapted.insert(module_of(entry.name()));
  }
  for (const std::string& target : lora.targets) add_target(target, entries, tuning);
  if (lora.from.empty()) return;
  for (const auto& [name, stored] : open_adapter_folder(deck)) {
    if (name.starts_with(multi_token_prefix) && !deck.model.has_mtp) continue;
    const auto entry =
        std::ranges::find(entries, module_of(name), [](const Entry& one) { return module_of(one.name()); });
    if (entry == entries.end()) {
      reject_input("{}: tensor {} is for {}", stored.file.string(), stored.name,
                   name.find(".experts.") != std::string::npos
                       ? "one expert's layer, and Sheaf adapts the fused experts, as transformers 5 has them"
                       : "a layer that this model does not have");
    }
    // peft adapts Qwen4's index too. Without a gradient its B stays zero, and then it changes nothing.
    if (entry->parameter.is_state && (name.ends_with(lora_a_suffix) || is_zero(stored))) continue;
    adapt(*entry, stored.file.string(), tuning);
  }
}

/// The part in which a tensor has GEMMs, and how often they take each of its elements for a token or a patch.
std::pair<Part, double> gemms_of(const Entry& entry, const ModelSpec& model) {
  if (entry.name() == (model.tied_head ? embedding_name : head_name))
    return {Part::head, model.has_mtp ? 2 : 1};
  if (entry.is_routed()) {
    const auto& moe = *model.find<MoeSpec>();
    return {Part::experts, static_cast<double>(moe.top_k) / static_cast<double>(moe.experts)};
  }
  if (!entry.parameter.is_linear) return {Part::products, 0};
  if (!entry.is_in_encoder()) return {Part::products, 1};
  const bool is_merger = entry.name().find(".merger.") != std::string::npos;
  return {Part::vision, is_merger ? 1 / static_cast<double>(model.vision->token_patches()) : 1};
}

void count_flops(const ModelSpec& model, const std::vector<Entry>& entries, Tuning& tuning) {
  for (const Entry& entry : entries) {
    const auto [part, times] = gemms_of(entry, model);
    const std::vector<Index>& shape = entry.tensor.shape;
    Index extra = 0;
    if (!tuning.trains(entry.name()) && (part == Part::head || entry.layer(model) >= tuning.lowest_layer))
      extra -= 2 * entry.tensor.elements();
    if (tuning.adapted.contains(module_of(entry.name())))
      extra += 6 * tuning.rank * (entry.is_routed() ? shape[0] * (shape[1] + shape[2]) : shape[0] + shape[1]);
    tuning.extra_flops.at(static_cast<std::size_t>(part)) += times * static_cast<double>(extra);
  }
}

}  // namespace

Tuning choose_targets(const Deck& deck, const Parameters& whole, bool has_encoder) {
  const ModelSpec& model = deck.model;
  const std::vector<Entry> entries = list_tensors(model, whole);
  Tuning tuning{.trains_encoder = !deck.vision.freeze};
  add_frozen(deck.train.frozen, family_of(model.model_type).names, entries, tuning);
  if (deck.lora.rank > 0) add_adapters(deck, entries, tuning);

  bool trains_encoder = false;
  tuning.lowest_layer = std::ssize(model.layers) + 1;
  for (const Entry& entry : entries) {
    const bool is_adapted = tuning.adapted.contains(module_of(entry.name()));
    if (is_adapted && entry.is_in_encoder() && deck.vision.freeze)
      reject_input("vision.freeze is true, but {} has an adapter; keep one of them", entry.name());
    if (entry.parameter.is_state || (!is_adapted && !tuning.trains(entry.name()))) continue;
    trains_encoder = trains_encoder || entry.is_in_encoder();
    if (has_encoder || !entry.is_in_encoder())
      tuning.lowest_layer = std::min(tuning.lowest_layer, entry.layer(model));
  }
  tuning.trains_encoder = trains_encoder;
  count_flops(model, entries, tuning);
  return tuning;
}

void check_targets(const Deck& deck, const Tuning& tuning, bool has_encoder) {
  const auto in_encoder = [](const std::string& module) { return module.starts_with(encoder_prefix); };
  if (!has_encoder && std::ranges::any_of(tuning.adapted, in_encoder)) {
    reject_input(
        "the vision encoder has adapters, but the data has no image to train them on; name only the "
        "decoder's layers in lora.targets, or leave that key out");
  }
  if (!deck.lora.from.empty() && !deck.model.has_mtp) {
    for (const auto& [name, stored] : open_adapter_folder(deck)) {
      if (name.starts_with(multi_token_prefix))
        reject_input("{} adapts the multi-token layer, which this run would drop; set train.mtp_weight",
                     stored.file.string());
    }
  }
  if (tuning.lowest_layer > std::ssize(deck.model.layers))
    reject_input("train.freeze leaves nothing to train{}",
                 deck.model.vision && !has_encoder ? " without images" : "");
  if (deck.vision.lr && !tuning.trains_encoder)
    reject_input("vision.lr has no effect, since nothing in the encoder trains; leave it out");
  if (deck.model.new_tokens.count > 0 && !(tuning.trains(embedding_name) && tuning.trains(head_name))) {
    reject_input(
        "data.special_tokens cannot be learned while the embedding or the head is frozen, as under LoRA; use "
        "tokens that the model has, or train the whole model");
  }
}

}  // namespace sheaf
