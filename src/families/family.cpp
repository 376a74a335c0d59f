#include "families/family.hpp"

#include <algorithm>

#include "core/error.hpp"

// The table of families. Each line names the function in the family's file.
// clang-format off
#define SHEAF_FAMILIES(X) \
  X(qwen3_5_moe_family)   \
  X(qwen3_5_family)       \
  X(qwen3_moe_family)     \
  X(qwen3_family)         \
  X(llama_family)         \
  X(mistral_family)       \
  X(mixtral_family)       \
  X(qwen2_family)         \
  X(granitemoe_family)    \
  X(glm4_moe_family)      \
  X(deepseek_v3_family)   \
  X(gpt_oss_family)       \
  X(qwen4_moe_family)     \
  X(qwen4_family)         \
  /* end */
// clang-format on
#define SHEAF_DECLARE(make) Family make();
#define SHEAF_CALL(make) make(),

namespace sheaf {

SHEAF_FAMILIES(SHEAF_DECLARE)

const std::vector<Family>& families() {
  static const std::vector<Family> all{SHEAF_FAMILIES(SHEAF_CALL)};
  return all;
}

const Family& family_of(const std::string& model_type) {
  for (const Family& family : families()) {
    if (model_type == family.model_type || model_type == family.text_type || model_type == family.other_type)
      return family;
  }
  reject_input("this Sheaf has no model_type {}", model_type);
}

static constexpr std::string_view root = "model.";

std::string TensorNames::own(std::string name) const {
  // A folder without a head leaves out the root.
  if (!name.starts_with(root) && !name.starts_with(multi_token_prefix) && name != head_name)
    name.insert(0, root);
  if (!nested_root.empty() && name.starts_with(nested_root)) name.replace(0, nested_root.size(), root);
  const auto it = std::ranges::find_if(renames, [&](auto& r) { return name.find(r.stored) != name.npos; });
  return it == renames.end() ? name : name.replace(name.find(it->stored), it->stored.size(), it->own);
}

std::string TensorNames::stored(std::string name, bool has_vision) const {
  if (has_vision && name.starts_with(root) && !name.starts_with(encoder_prefix))
    name.replace(0, root.size(), nested_root);
  const auto it = std::ranges::find_if(renames, [&](auto& r) { return name.find(r.own) != name.npos; });
  return it == renames.end() ? name : name.replace(name.find(it->own), it->own.size(), it->stored);
}

std::vector<std::string> TensorNames::spellings(const std::string& name) const {
  std::vector<std::string> all{name, stored(name, !nested_root.empty())};
  for (const Rename& rename : renames) all.push_back(TensorNames{.renames = {rename}}.stored(name, false));
  return all;
}

std::vector<TensorPart> TensorNames::parts(const std::string& name, const std::vector<Index>& shape) const {
  const bool is_down = name.ends_with(".experts.down_proj");
  if (expert_matrices.empty() || !(is_down || name.ends_with(".experts.gate_up_proj")))
    return {{name, shape}};
  const Index count = is_down ? 1 : 2;
  std::vector<TensorPart> all;
  for (Index i = 0; i < shape.at(0) * count; ++i) {
    const std::string& matrix = expert_matrices.at(is_down ? 2 : i % 2);
    all.push_back({fmt::format("{}.{}.{}", name.substr(0, name.rfind('.')), i / count, matrix),
                   {shape.at(1) / count, shape.at(2)}});
  }
  return all;
}

}  // namespace sheaf
