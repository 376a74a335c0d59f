#include "families/quantization.hpp"

namespace sheaf {
namespace {

std::string text_at(const Value& map, const char* key) {
  const Value* value = map.find(key);
  return value != nullptr ? value->text : "";
}

[[noreturn]] void refuse(const Value& config, const std::string& method) {
  reject_value(
      config,
      "weights quantized with {} are not supported, only fp8 and MXFP4; use the model's bf16 or fp8 release",
      method);
}

std::optional<ScaleBlock> read_block(const Value* value) {
  if (value == nullptr) return std::nullopt;
  const std::vector<Index> sizes = list_of(integer(1, Index{1} << 24)).read(*value);
  if (sizes.size() != 2) reject_value(*value, "expected rows and columns, found {}", value->describe());
  return ScaleBlock{sizes[0], sizes[1]};
}

std::optional<ScaleBlock> read_compressed_tensors(const Value& config) {
  for (const char* key : {"transform_config", "sparsity_config"}) {
    const Value* more = config.find(key);
    if (more != nullptr && !more->items.empty() && text_at(*more, "format") != "dense")
      refuse(*more, fmt::format("compressed-tensors' {}", key));
  }
  const Value* groups = config.find("config_groups");
  if (groups == nullptr) return std::nullopt;
  std::optional<ScaleBlock> block;
  for (const Value& group : groups->items) {
    const Value* weights = group.find("weights");
    if (weights == nullptr) continue;
    const std::string type = text_at(*weights, "type") + text_at(*weights, "num_bits");
    const std::string strategy = text_at(*weights, "strategy");
    if (type != "float8" || strategy.ends_with("group"))
      refuse(*weights, fmt::format("compressed-tensors' {} by {}", type, strategy));
    const auto own = read_block(weights->find("block_structure"));
    if (own && block && own != block) refuse(*weights, "blocks of several sizes");
    if (own) block = own;
  }
  return block;
}

}  // namespace

std::optional<ScaleBlock> read_fp8_config(const Value& config) {
  const std::string method = text_at(config, "quant_method");
  if (method == "compressed-tensors") return read_compressed_tensors(config);
  if (method == "mxfp4") return std::nullopt;
  // NVIDIA's Model Optimizer names an algorithm, and often no method.
  const std::string name = config.find("quant_algo") != nullptr ? text_at(config, "quant_algo") : method;
  if (name != "fp8" && name != "fbgemm_fp8" && name != "FP8" && name != "FP8_PER_CHANNEL_PER_TOKEN")
    refuse(config, name.empty() ? "a method that is not named" : name);
  return read_block(config.find("weight_block_size"));
}

}  // namespace sheaf
