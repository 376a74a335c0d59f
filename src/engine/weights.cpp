#include "engine/weights.hpp"

#include <fmt/ranges.h>

#include <xxhash.h>

#include <algorithm>
#include <functional>

#include "checkpoint/base_digest.hpp"
#include "checkpoint/hf/adapter_folder.hpp"
#include "checkpoint/hf/expert_order.hpp"
#include "checkpoint/hf/folder_tensors.hpp"
#include "checkpoint/stored_type.hpp"
#include "core/error.hpp"
#include "engine/upload.hpp"
#include "optim/owned.hpp"

namespace sheaf {
namespace {

using Readers = std::map<std::string, TensorBlockReader>;

void read_parts(const std::vector<StoredTensor>& parts, Index first, std::span<float> values) {
  const Index size = elements_of(parts.front().shape);
  for (Index done = 0, count = 0; done < std::ssize(values); done += count) {
    const Index offset = (first + done) % size;
    count = std::min(size - offset, std::ssize(values) - done);
    parts.at((first + done) / size).read(offset, values.subspan(done, count));
  }
}

/// Reads what lies between the rows too, since a read for each row would be slower.
void read_block(const TensorReader& read, const TensorBlock& block, float* values) {
  if (block.joined().rows == 1) return read(block.first, std::span(values, block.rows * block.cols));
  std::vector<float> all(block.end() - block.first);
  read(block.first, all);
  for (Index row = 0; row < block.rows; ++row)
    std::copy_n(&all[row * block.stride], block.cols, values + row * block.cols);
}

TensorBlockReader reader_of(const NamedTensor& tensor, std::vector<StoredTensor> parts, const Deck& deck) {
  const ExpertOrder order(family_of(deck.model.model_type).names, tensor.name, tensor.shape);
  return std::bind_front(read_block, order.to_own(std::bind_front(read_parts, std::move(parts))));
}

/// Checks the whole folder before any weight is read.
Readers match_tensors(const Parameters& parameters, const Deck& deck, const BaseDigest* digest = nullptr) {
  FolderTensors folder(deck.model_folder, family_of(deck.model.model_type).names, deck.model.tied_head,
                       deck.model.new_tokens,
                       digest != nullptr ? digest->tensors() : std::map<std::string, StoredTensor>());
  Readers readers;
  bool has_encoder = false;
  for (const Parameter& parameter : parameters.all()) {
    has_encoder = has_encoder || parameter.group == ParameterGroup::encoder;
    for (const NamedTensor& tensor : parameter.tensors) {
      if (!is_adapter(tensor.name))
        readers[tensor.name] = reader_of(tensor, folder.take(tensor.name, tensor.shape), deck);
    }
  }
  auto unknown = folder.rest();
  for (const auto& [name, values] : deck.model.constants) {
    const auto stored = unknown.extract(name);
    if (stored && stored.mapped().bytes(0, INT64_MAX) != bytes_of(values.data(), values.size())) {
      reject_input("{}: tensor {} is not what config.json implies, the I64 values [{}]",
                   stored.mapped().file.string(), stored.mapped().name, fmt::join(values, ", "));
    }
  }
  std::erase_if(unknown, [&](const auto& entry) {
    const std::string& name = entry.first;
    return parameters.is_elsewhere(name) || name.ends_with(rope_table_suffix) ||
           (!has_encoder && name.starts_with(encoder_prefix));
  });
  if (!unknown.empty()) {
    const StoredTensor& stored = unknown.begin()->second;
    reject_input("{}: tensor {}{} has no place in the model that config.json describes", stored.file.string(),
                 stored.name, unknown.size() > 1 ? fmt::format(" (and {} more)", unknown.size() - 1) : "");
  }
  return readers;
}

Readers match_adapter(const Parameters& parameters, const Deck& deck) {
  const auto folder = open_adapter_folder(deck);
  Readers readers;
  for (const Parameter& parameter : parameters.all()) {
    for (const NamedTensor& tensor : parameter.tensors) {
      if (!is_adapter(tensor.name)) continue;
      const auto stored = folder.find(tensor.name);
      if (stored == folder.end())
        reject_input("{}: tensor {} is missing", deck.lora.from.string(), tensor.name);
      if (stored->second.shape != tensor.shape) {
        reject_input(
            "{}: tensor {} has shape [{}], but the model and the rank imply [{}]; is it for another model?",
            stored->second.file.string(), stored->second.name, fmt::join(stored->second.shape, ", "),
            fmt::join(tensor.shape, ", "));
      }
      readers[tensor.name] = reader_of(tensor, {stored->second}, deck);
    }
  }
  return readers;
}

TableInFiles open_in_files(const NamedTensor& tensor, const Deck& deck, const SavedTensors* saved) {
  if (saved != nullptr && saved->has(saved::weight, tensor.name)) {
    reject_input(
        "the checkpoint has trained {}, and a frozen one is read from model.from; export that run, and start "
        "from the export",
        tensor.name);
  }
  FolderTensors folder(deck.model_folder, family_of(deck.model.model_type).names, deck.model.tied_head,
                       deck.model.new_tokens);
  const std::vector<StoredTensor> parts = folder.take(tensor.name, tensor.shape);
  TableInFiles table{reader_of(tensor, parts, deck)};
  for (const StoredTensor& part : parts) {
    const auto file = part.data.file ? part.data.file : std::make_shared<StoredFile>(part.file);
    table.modified[file] = file->modified();
  }
  return table;
}

/// A checkpoint without an adapter may get a fresh one.
void check_same_adapter(const Tuning& tuning, const Deck& deck, const SavedTensors& saved) {
  std::set<std::string> adapted;
  for (const auto& [name, tensor] : saved.all(saved::weight)) {
    if (is_adapter(name) && (deck.model.has_mtp || !name.starts_with(multi_token_prefix)))
      adapted.insert(module_of(name));
  }
  std::vector<std::string> other;
  std::ranges::set_symmetric_difference(adapted, tuning.adapted, std::back_inserter(other));
  if (other.empty() || (adapted.empty() && deck.lora.from.empty())) return;
  reject_input("only the {} has an adapter on {}; give the lora keys of the run that saved the checkpoint",
               adapted.contains(other.front()) ? "checkpoint" : "deck", other.front());
}

void draw(const Device& device, const Parameter& parameter, const NamedTensor& tensor, std::uint64_t seed) {
  // "weights", apart from the data's streams; and by name, so that no layout changes a value.
  const Random stream =
      Random(seed).fork(0x77656967687473).fork(XXH3_64bits(tensor.name.data(), tensor.name.size()));
  for (const NamedTensor::Part& part : tensor.parts) {
    initialize_weights(device, parameter.weights.block(part.rows, part.cols), parameter.init, stream,
                       part.first, part.stride);
  }
}

/// Casts the values that have just been loaded, and gives their memory up.
void hold_in_fp8(Backend& backend, Parameter& parameter, bool saves) {
  auto& [value, remainder, own, kept] = parameter.weights;
  backend.hold_in_fp8(value, parameter.codes);
  if (saves && own.count > 0 && !std::ranges::all_of(parameter.tensors, &NamedTensor::stays_in_source)) {
    const Index bytes = own.count * size_of(value.type);
    parameter.original = backend.device().allocate_staging("Weights::original", bytes);
    backend.device().copy(parameter.original.get(), value.row_range(own.first / value.stride, 0).data, bytes);
  }
  value.data = nullptr;
}

}  // namespace

void check_weights(Parameters& parameters, const Deck& deck) {
  for (Parameter& parameter : parameters.all()) {
    for (NamedTensor& tensor : parameter.tensors)
      tensor.stays_in_source = parameter.is_frozen && !deck.model_folder.empty();
  }
  if (!deck.model_folder.empty() && has_weight_files(deck.model_folder)) match_tensors(parameters, deck);
  if (!deck.lora.from.empty()) match_adapter(parameters, deck);
}

void load_weights(RankState& rank, const Deck& deck, const Start& from) {
  const SavedTensors* const saved = from.saved;
  const Device& device = rank.mesh().device();
  Parameters& parameters = rank.model.parameters;
  if (saved != nullptr) check_same_adapter(rank.shape.tuning, deck, *saved);
  // A folder is opened only if the checkpoint lacks a tensor.
  Readers base;
  Readers adapter;
  std::vector<Upload> uploads;
  for (Parameter& parameter : parameters.all()) {
    if (parameter.stays_in_files) {
      rank.tables_in_files[parameter.layer] = open_in_files(parameter.tensors.front(), deck, saved);
      parameter.tensors.front().stays_in_source = true;
      continue;
    }
    // These pass through one scratch matrix in turn, and each rank casts the whole.
    const bool is_cast = parameter.codes != nullptr;
    for (NamedTensor& tensor : parameter.tensors) {
      const bool of_base = !is_adapter(tensor.name);
      TensorBlockReader read;
      if (saved != nullptr && saved->has(saved::weight, tensor.name)) {
        read = saved->at(saved::weight, tensor.name, tensor.shape).block_reader();
      } else if ((of_base ? deck.model_folder : deck.lora.from).empty()) {
        const auto draw_it = [&] { draw(device, parameter, tensor, deck.train.seed); };
        is_cast ? uploads.push_back({.then = draw_it}) : draw_it();
        continue;
      } else {
        Readers& readers = of_base ? base : adapter;
        if (readers.empty())
          readers = of_base ? match_tensors(parameters, deck, from.digest) : match_adapter(parameters, deck);
        read = std::cref(readers.at(tensor.name));
        tensor.stays_in_source = parameter.is_frozen;
      }
      for (const Owned& owned :
           owned_of(is_cast ? MasterWeights{parameter.value()} : parameter.weights, tensor))
        uploads.push_back({read, owned.in_tensor, owned.weights});
    }
    if (is_cast) uploads.push_back({.then = [&] { hold_in_fp8(rank.backend(), parameter, from.saves); }});
  }
  upload_all(device, uploads);
  if (saved != nullptr || !deck.model_folder.empty() || !deck.lora.from.empty())
    rank.sharding.share_weights();
}

std::vector<float> read_tensor(const Device& device, const MasterWeights& source, const NamedTensor& tensor) {
  const Index bytes = tensor.elements() * size_of(DType::f32);
  const Device::Block block = device.allocate("Weights::dense", bytes);
  auto* const dense = static_cast<float*>(block.get());
  device.fill(dense, 0, bytes);
  for (const NamedTensor::Part& part : tensor.parts)
    get_weights(device, source.block(part.rows, part.cols), dense + part.first, part.stride);
  return device.download(dense, tensor.elements());
}

}  // namespace sheaf
