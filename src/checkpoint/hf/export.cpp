#include "checkpoint/hf/export.hpp"

#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/base_digest.hpp"
#include "checkpoint/hf/adapter_folder.hpp"
#include "checkpoint/hf/expert_order.hpp"
#include "checkpoint/hf/export_files.hpp"
#include "checkpoint/hf/folder_tensors.hpp"
#include "checkpoint/provenance.hpp"
#include "checkpoint/safetensors_writer.hpp"
#include "checkpoint/stored_type.hpp"
#include "families/config_reader.hpp"
#include "io/file.hpp"
#include "io/json_object.hpp"
#include "model/tuning.hpp"

namespace sheaf {
namespace {

namespace fs = std::filesystem;
using Files = std::map<fs::path, std::vector<TensorToWrite>>;

/// base + scale × B · A, for one matrix or for each expert's.
TensorReader merged(TensorReader base, float scale, const SavedTensor& a, const SavedTensor& b) {
  return [base = std::move(base), scale, &a, &b](Index first, std::span<float> values) {
    base(first, values);
    const Index rank = b.shape().back();
    const Index outputs = b.shape().end()[-2];
    const Index inputs = a.shape().at(1);
    std::vector<float> rows_of_a(rank * inputs);
    const auto read_a = [&](Index expert) {
      a.read(expert * rank * inputs, rank * inputs, rows_of_a.data());
      if (a.shape().size() == 2) return;
      const std::vector<float> by_input = rows_of_a;
      for (Index i = 0; i < rank * inputs; ++i) rows_of_a[i % rank * inputs + i / rank] = by_input[i];
    };
    std::vector<float> row_of_b(rank);
    std::vector<float> change(inputs);
    for (Index done = 0, count = 0; done < std::ssize(values); done += count) {
      const Index col = (first + done) % inputs;
      count = std::min(inputs - col, std::ssize(values) - done);
      const Index output = (first + done) / inputs;
      if (done == 0 || output % outputs == 0) read_a(output / outputs);
      b.read(output * rank, rank, row_of_b.data());
      std::ranges::fill(change, 0);
      for (Index r = 0; r < rank; ++r) {
        const float factor = scale * row_of_b[r];
        const float* const row = &rows_of_a[r * inputs + col];
        for (Index i = 0; i < count; ++i) change[i] += factor * row[i];
      }
      for (Index i = 0; i < count; ++i) values[done + i] += change[i];
    }
  };
}

/// With `chance`, 16-bit values are rounded up or down by it, and otherwise to the nearest.
TensorToWrite trained(TensorToWrite tensor, TensorReader source, Index first,
                      std::optional<Random> chance = {}) {
  const StoredType* type = find_stored_type(tensor.dtype);
  if (type == nullptr || type->store == nullptr)
    reject_input("cannot export {} as {}; trained weights are F64, F32, F16 or BF16", tensor.name,
                 tensor.dtype);
  tensor.append_data = [source = std::move(source), first, type, chance,
                        elements = elements_of(tensor.shape)](DurableFile& file) {
    constexpr Index at_once = Index{1} << 18;
    std::vector<float> values;
    std::string bytes;
    for (Index done = 0; done < elements; done += at_once) {
      values.resize(std::min(elements - done, at_once));
      bytes.resize(values.size() * type->bytes);
      source(first + done, values);
      if (chance && type->bytes == 2) {
        store_unbiased(*type, values, bytes.data(), *chance, first + done);
      } else {
        type->store(values, bytes.data());
      }
      file.append(bytes);
    }
  };
  return tensor;
}

TensorToWrite unchanged(const StoredTensor& tensor) {
  if (tensor.derived) return trained({tensor.name, tensor.dtype, tensor.shape, {}}, tensor.derived, 0);
  return {tensor.name, tensor.dtype, tensor.shape, [tensor](DurableFile& file) {
            const Index bytes = elements_of(tensor.shape) * find_stored_type(tensor.dtype)->bytes;
            for (Index done = 0; done < bytes; done += reading_bytes)
              file.append(tensor.bytes(done, reading_bytes));
          }};
}

/// A bf16 run computes with its matrices rounded to the nearest, so those are the model that it has scored.
/// What a run computes with in fp32 has often moved by less than half a 16-bit step, which that rounding
/// would undo.
std::optional<Random> chance_for(const std::string& name, const StoredTensor& stored,
                                 const Manifest& manifest) {
  // The experts' biases, and a depthwise convolution's taps, count as one.
  const bool is_vector = stored.shape.size() == 1 || name.ends_with("_bias") ||
                         (stored.shape.size() == 3 && stored.shape[1] == 1);
  if (!is_vector && manifest.precision != name_of(DType::f32)) return std::nullopt;
  return Random(checksum_of(name));
}

/// A tensor that the run has changed: itself, through an adapter, or both.
struct Weight {
  std::vector<Index> shape;
  const SavedTensor* saved = nullptr;
  const SavedTensor* a = nullptr;
  const SavedTensor* b = nullptr;
  float scale = 0;

  /// `stored` is the source's part of it from `offset` on, and is read only if the checkpoint lacks it.
  TensorReader values(const ExpertOrder& order, const StoredTensor& stored, Index offset) const {
    TensorReader base = order.to_own(
        [stored, offset](Index first, std::span<float> out) { stored.read(first - offset, out); });
    if (saved != nullptr) base = saved->reader();
    return order.to_stored(a != nullptr ? merged(std::move(base), scale, *a, *b) : base);
  }
};

std::map<std::string, Weight> weights_of(const Checkpoint& checkpoint) {
  const Settings& fixed = checkpoint.manifest.origin.fixed;
  const SavedTensors::ByName& all = checkpoint.tensors.all(saved::weight);
  std::map<std::string, Weight> weights;
  for (const auto& [name, tensor] : all) {
    if (name.ends_with(lora_b_suffix)) continue;
    const bool is_routed = tensor.shape().size() == 3;
    Weight& weight = weights[is_adapter(name) ? module_of(name) + (is_routed ? "" : ".weight") : name];
    if (is_adapter(name)) {
      weight.a = &tensor;
      weight.b = &all.at(module_of(name) + std::string(lora_b_suffix));
      weight.shape = weight.b->shape();
      weight.shape.back() = tensor.shape().at(1);
      weight.scale = static_cast<float>(std::stod(fixed.at("lora.alpha")) / std::stod(fixed.at("lora.rank")));
    } else {
      weight.saved = &tensor;
      weight.shape = tensor.shape();
    }
  }
  return weights;
}

/// peft's file.
Files adapter_alone(const Checkpoint& checkpoint, bool has_vision) {
  const std::map<std::string, Weight> weights = weights_of(checkpoint);
  if (checkpoint.manifest.origin.fixed.at("lora.rank") == "0")
    reject_input("--adapter does not apply: this run has no adapter");
  if (std::ranges::any_of(weights, [](const auto& entry) { return entry.second.saved != nullptr; })) {
    reject_input(
        "this adapter is for weights that only the run has, and no model.from; leave --adapter out to merge "
        "it into them");
  }
  if (!checkpoint.manifest.origin.config.empty()) {
    reject_input(
        "an adapter's folder has no place for the RoPE keys of this run's deck; leave --adapter out to merge "
        "it into a model that has them");
  }
  std::vector<TensorToWrite> tensors;
  const PeftFolder folder(checkpoint, has_vision);
  for (const auto& [name, matrix] : folder.tensors)
    tensors.push_back(trained({name, "F32", matrix.shape, {}}, matrix.read, 0));
  return {{adapter_weights_file, std::move(tensors)}};
}

NewTokens new_tokens_of(const RunOrigin& origin) {
  const auto recorded = origin.fixed.find("model.new_tokens");
  if (recorded == origin.fixed.end()) return {};
  const std::array<Index, 4> numbers = nlohmann::json::parse(recorded->second);
  return std::make_from_tuple<NewTokens>(numbers);
}

/// The source's tensors in the source's files, with the checkpoint's values where it has any.
Files like_source(const Checkpoint& checkpoint, const fs::path& source, const TensorNames& names, bool fp32,
                  const Log& log) {
  const RunOrigin& origin = checkpoint.manifest.origin;
  FolderTensors folder(source, names, origin.fixed.at("model.tie_word_embeddings") == "true",
                       new_tokens_of(origin));
  Files files;
  bool rounds = false;
  for (const auto& [name, weight] : weights_of(checkpoint)) {
    for (Index first = 0; const StoredTensor& stored : folder.take(name, weight.shape)) {
      files[stored.file.lexically_relative(source)].push_back(trained(
          {stored.name, fp32 ? "F32" : stored.dtype, stored.shape, {}},
          weight.values({names, name, weight.shape}, stored, first), first,
          weight.a != nullptr ? Random(checksum_of(name)) : chance_for(name, stored, checkpoint.manifest)));
      first = (first + elements_of(stored.shape)) % elements_of(weight.shape);  // a tied copy starts anew
      rounds = rounds || (!fp32 && stored.dtype.ends_with("F16"));
    }
  }
  for (const auto& [name, stored] : folder.rest())
    files[stored.file.lexically_relative(source)].push_back(unchanged(stored));
  for (auto& [file, tensors] : files) std::ranges::sort(tensors, {}, &TensorToWrite::name);
  if (rounds) log("the weights are rounded to the source's 16 bits; --fp32 keeps them exactly");
  if (!folder.rest().empty())
    log(fmt::format("{} tensors that the run did not train are copied unchanged", folder.rest().size()));
  return files;
}

/// Under the names that the family's published models have.
Files fresh(const Checkpoint& checkpoint, const TensorNames& names, bool has_vision) {
  std::vector<TensorToWrite> tensors;
  for (const auto& [name, weight] : weights_of(checkpoint)) {
    const ExpertOrder order(names, name, weight.shape);
    const auto parts = names.exports_parts ? names.parts(name, weight.shape)
                                           : std::vector{TensorPart{name, order.stored_shape()}};
    for (Index first = 0; const TensorPart& part : parts) {
      tensors.push_back(trained({names.stored(part.name, has_vision), "F32", part.shape, {}},
                                weight.values(order, {}, 0), first));
      first += elements_of(part.shape);
    }
  }
  const RunOrigin& origin = checkpoint.manifest.origin;
  if (origin.fixed.contains("model.ngram_size")) {
    for (const ModelSpec model = read_config(parse_value(origin.config, "the run's model"));
         const auto& constant : model.constants) {
      const std::vector<std::int64_t>& values = constant.second;
      tensors.push_back(
          {names.stored(constant.first, has_vision),
           "I64",
           {std::ssize(values)},
           [values](DurableFile& file) { file.append(bytes_of(values.data(), values.size())); }});
    }
  }
  return {{"model.safetensors", std::move(tensors)}};
}

/// The source's index, without what only quantized weights have, and with the size that is written.
std::string index_of(const Files& files, const fs::path& source_index) {
  const std::string text = read_file(source_index);
  const nlohmann::json before = parse_json_object(text, source_index, "index");
  nlohmann::json after = before;
  nlohmann::json& shards = after["weight_map"] = nlohmann::json::object();
  Index bytes = 0;
  for (const auto& [file, tensors] : files) {
    for (const TensorToWrite& tensor : tensors) {
      const nlohmann::json& listed = before.at("weight_map");
      const std::string name = listed.contains(tensor.name) ? tensor.name : tensor.name + "_blocks";
      if (!listed.contains(name)) continue;
      shards[tensor.name] = listed.at(name);
      bytes += elements_of(tensor.shape) * find_stored_type(tensor.dtype)->bytes;
    }
  }
  if (const auto size = "/metadata/total_size"_json_pointer; after.contains(size)) after[size] = bytes;
  return after == before ? text : after.dump(2) + '\n';
}

fs::path find_source(World& world, const RunOrigin& origin, const fs::path& given) {
  if (origin.source.empty()) {
    if (!given.empty()) reject_input("--source does not apply: this run started from fresh weights");
    return {};
  }
  fs::path source = given.empty() ? origin.source : fs::absolute(given);
  const auto expected = origin.fixed.find("model.from");
  const std::string found = digest_of_weights(source);
  const auto frozen = origin.fixed.find(base_key);
  if (found.empty() || (expected != origin.fixed.end() && found != expected->second) ||
      (frozen != origin.fixed.end() && BaseDigest(source, {}).finish(world) != frozen->second)) {
    reject_input("{} does not hold the model that the run started from; give that folder with --source",
                 source.string());
  }
  return source;
}

/// Takes away what others may not do with `model`, if that exists.
void narrow_to(const fs::path& model, fs::perms& allowed) {
  std::error_code absent;
  if (const fs::file_status status = fs::status(model, absent); fs::exists(status))
    allowed &= status.permissions() | fs::perms::owner_all | fs::perms::set_gid;
}

void write_folder(World& world, const Checkpoint& checkpoint, const ExportOptions& options,
                  const fs::path& folder, const Log& log) {
  const RunOrigin& origin = checkpoint.manifest.origin;
  const SavedTensors::ByName& weights = checkpoint.tensors.all(saved::weight);
  const fs::path source = find_source(world, origin, options.source);
  const bool has_vision =
      (origin.fixed.contains(base_key) && origin.fixed.contains("vision.freeze")) ||
      std::ranges::any_of(weights, [](const auto& entry) { return entry.first.starts_with(encoder_prefix); });
  fs::path tokenizer = options.tokenizer.empty() ? origin.tokenizer : options.tokenizer;
  if (!source.empty() && tokenizer == origin.source / "tokenizer.json") {
    tokenizer = source / "tokenizer.json";  // a run on ids needs none
  } else if (!tokenizer.empty() && !fs::exists(tokenizer)) {
    reject_input("the run's tokenizer is not at {}; give it with --tokenizer", tokenizer.string());
  }
  check_export_inputs(origin, source, tokenizer);

  // Nobody may read the export who may not read the weights that it is made of.
  fs::perms for_folder = fs::status(folder).permissions();
  for (const fs::path& model : {source, options.run, checkpoint.folder, options.target})
    narrow_to(model, for_folder);
  fs::permissions(folder, fs::perms::owner_all | (for_folder & fs::perms::set_gid));

  const TensorNames& names = family_of(origin.fixed.at("model.model_type")).names;
  Files files = options.adapter  ? adapter_alone(checkpoint, has_vision)
                : source.empty() ? fresh(checkpoint, names, has_vision)
                                 : like_source(checkpoint, source, names, options.fp32, log);
  const bool has_mtp = std::ranges::any_of(files, [](const auto& file) {
    return std::ranges::any_of(
        file.second, [](const auto& tensor) { return tensor.name.starts_with(multi_token_prefix); });
  });
  write_export_files({origin, source, tokenizer, has_vision, has_mtp, options.fp32, options.adapter}, folder,
                     log);
  constexpr const char* index = "model.safetensors.index.json";
  if (options.adapter) {
    write_durably(folder / "adapter_config.json", PeftFolder(checkpoint, has_vision).config);
  } else if (!files.contains("model.safetensors")) {
    write_durably(folder / index, index_of(files, source / index));
  }
  fs::perms for_files = fs::perms::all;
  for (const FileSum& file : checkpoint.manifest.files) narrow_to(checkpoint.folder / file.name, for_files);
  for (auto& [file, tensors] : files) {
    if (!source.empty()) narrow_to(source / file, for_files);
    make_folders((folder / file).parent_path());
    write_safetensors(folder / file, std::move(tensors));
  }
  for (const fs::directory_entry& file : fs::recursive_directory_iterator(folder)) {
    if (file.is_regular_file()) fs::permissions(file, file.status().permissions() & for_files);
  }
  fs::permissions(folder, for_folder);
  sync_path(folder);
}

}  // namespace

void export_model(World& world, const ExportOptions& options, const Log& log) {
  if (world.size() > 1) reject_input("sheaf export runs on one rank");
  // Without a final slash, and at the far end of a link.
  const fs::path target = (fs::weakly_canonical(fs::absolute(options.target)) / "").parent_path();
  if (fs::exists(target) && !(fs::is_directory(target) && fs::is_empty(target)))
    reject_input("{} exists already; give a new or an empty folder", target.string());
  const Checkpoint checkpoint = require_checkpoint(world, options.run, options.step, log);

  make_folders(target.parent_path());
  const fs::path draft = fmt::format("{}.{}.partial", target.string(), ::getpid());
  if (std::error_code error; !fs::create_directory(draft, error))
    report_unwritable(draft, error ? error : make_error_code(std::errc::file_exists));
  try {
    write_folder(world, checkpoint, options, draft, log);
    rename_durably(draft, target);
  } catch (const std::exception&) {
    std::error_code ignored;
    fs::remove_all(draft, ignored);
    throw;
  }
  log(fmt::format("exported step {} to {}", checkpoint.manifest.state.step(), target.string()));
}

}  // namespace sheaf
