#include "checkpoint/hf/folder_tensors.hpp"

#include <fmt/ranges.h>

#include "checkpoint/hf/derived_tensors.hpp"
#include "checkpoint/hf/expert_order.hpp"
#include "core/error.hpp"
#include "model/tuning.hpp"

namespace sheaf {
namespace {

bool are_equal(const StoredTensor& matrix, const StoredTensor& copy) {
  bool same = copy.shape == matrix.shape;
  std::vector<float> ours(matrix.shape.back());
  std::vector<float> theirs(ours.size());
  for (Index row = 0; same && row < matrix.shape.front(); ++row) {
    matrix.read(row * std::ssize(ours), ours);
    copy.read(row * std::ssize(ours), theirs);
    same = ours == theirs;
  }
  return same;
}

}  // namespace

FolderTensors::FolderTensors(std::filesystem::path folder, const TensorNames& names, bool tied_head,
                             const NewTokens& new_tokens, std::map<std::string, StoredTensor> stored)
    : folder_(std::move(folder)), names_(names), tied_head_(tied_head) {
  if (stored.empty()) stored = open_weight_folder(folder_, multi_token_prefix);
  widen_mxfp4(names, stored);
  widen_fp8(folder_, stored);
  for (const auto& [name, tensor] : stored) {
    const auto [entry, is_new] = rest_.try_emplace(names.own(name), tensor);
    if (!is_new)
      reject_input("{}: tensors {} and {} are the same weight", folder_.string(), entry->second.name, name);
  }
  // safetensors stores a tied pair once, under either name.
  if (tied_head && !rest_.contains(embedding_name)) {
    if (auto head = rest_.extract(head_name)) rest_[embedding_name] = head.mapped();
  }
  for (auto& [name, tensor] : rest_) {
    const bool has_token_rows = (name == embedding_name || name == head_name) && tensor.shape.size() == 2 &&
                                tensor.shape[0] == new_tokens.stored_rows;
    if (has_token_rows && new_tokens.count > 0) tensor = with_new_rows(tensor, new_tokens);
  }
}

std::vector<TensorPart> FolderTensors::shards_of(const std::string& name,
                                                 const std::vector<Index>& shape) const {
  const auto name_of = [&](std::size_t shard) {
    return fmt::format("{}.shard_{}.weight", module_of(name), shard);
  };
  const auto first = rest_.find(name_of(0));
  if (first == rest_.end() || first->second.shape.size() != 2 || first->second.shape[0] == 0)
    return {{name, shape}};
  std::vector<TensorPart> shards;
  for (Index row = 0, rows = first->second.shape[0]; row < shape[0] && shards.size() <= rest_.size();
       row += rows)
    shards.push_back({name_of(shards.size()), {std::min(rows, shape[0] - row), shape.back()}});
  return shards;
}

std::vector<StoredTensor> FolderTensors::take(const std::string& name, const std::vector<Index>& shape) {
  const std::vector<Index> whole = ExpertOrder(names_, name, shape).stored_shape();
  std::vector<TensorPart> wanted = names_.parts(name, whole);
  if (!rest_.contains(wanted.front().name)) wanted = shards_of(name, whole);
  std::vector<StoredTensor> parts;
  for (const TensorPart& part : wanted) {
    const auto node = rest_.extract(part.name);
    if (!node) reject_input("{}: tensor {} is missing", folder_.string(), names_.stored(part.name, false));
    const StoredTensor& stored = parts.emplace_back(node.mapped());
    if (stored.shape != part.shape) {
      reject_input("{}: tensor {} has shape [{}], but config.json implies [{}]", stored.file.string(),
                   stored.name, fmt::join(stored.shape, ", "), fmt::join(part.shape, ", "));
    }
    stored.read(0, {});  // refuses a type that holds no weights
  }
  // A tied model may store its head all the same, but then it has to be the embedding.
  if (tied_head_ && name == embedding_name && rest_.contains(head_name)) {
    const StoredTensor& copy = parts.emplace_back(rest_.extract(head_name).mapped());
    if (!are_equal(parts.front(), copy)) {
      reject_input("{}: tensor {} differs from the embedding, but config.json says tie_word_embeddings: true",
                   copy.file.string(), copy.name);
    }
  }
  return parts;
}

}  // namespace sheaf
