#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>
#include <tuple>
#include <utility>

#include "checkpoint/stored_type.hpp"
#include "checkpoint/weight_folder.hpp"
#include "config/hub.hpp"
#include "core/error.hpp"
#include "io/file.hpp"
#include "io/json_object.hpp"

namespace sheaf {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr Index length_bytes = 8;
constexpr std::uint64_t max_json_bytes = 100'000'000;  // the format's own limit on a header
constexpr Index max_elements = std::numeric_limits<Index>::max() / 64;
constexpr std::string_view index_name = "model.safetensors.index.json";

struct Extent {
  Index begin;
  Index end;
  std::string name;
};

template <class... Args>
[[noreturn]] void reject_tensor(const StoredTensor& tensor, fmt::format_string<Args...> format,
                                Args&&... args) {
  reject_input("{}: tensor '{}' {}", tensor.file.string(), tensor.name,
               fmt::format(format, std::forward<Args>(args)...));
}

std::string_view text_of(const Mapping& mapping) {
  return {mapping.data(), static_cast<std::size_t>(mapping.size())};
}

void refuse_lfs_pointer(std::string_view bytes, const fs::path& file) {
  if (bytes.starts_with("version https://git-lfs")) {
    reject_input("{}: this is a Git LFS pointer and not the file; run 'git lfs pull' there", file.string());
  }
}

std::vector<Index> read_sizes(const json& entry, const char* field, const StoredTensor& tensor) {
  const auto list = entry.find(field);
  if (list == entry.end() || !list->is_array()) reject_tensor(tensor, "has no list '{}'", field);
  std::vector<Index> sizes;
  for (const json& item : *list) {
    if (!item.is_number_unsigned() || item.get<std::uint64_t>() > max_elements) {
      reject_tensor(tensor, "has an item in '{}' that is not an integer from 0 to {}", field, max_elements);
    }
    sizes.push_back(item.get<Index>());
  }
  return sizes;
}

Index count_elements(const StoredTensor& tensor) {
  Index count = 1;
  for (const Index extent : tensor.shape) {
    if (__builtin_mul_overflow(count, extent, &count) || count > max_elements) {
      reject_tensor(tensor, "has more than {} elements", max_elements);
    }
  }
  return count;
}

/// Fills in the tensor's type and shape, and returns where its bytes lie after the header.
Extent read_entry(const json& entry, StoredTensor& tensor) {
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) reject_tensor(tensor, "has no 'dtype'");
  tensor.dtype = dtype->get<std::string>();
  tensor.shape = read_sizes(entry, "shape", tensor);
  const std::vector<Index> offsets = read_sizes(entry, "data_offsets", tensor);
  if (offsets.size() != 2 || offsets[0] > offsets[1])
    reject_tensor(tensor, "needs two rising 'data_offsets'");

  const Index elements = count_elements(tensor);
  const StoredType* type = find_stored_type(tensor.dtype);
  if (type != nullptr && elements * type->bytes != offsets[1] - offsets[0]) {
    reject_tensor(tensor, "has {} bytes, but {} of shape [{}] needs {}", offsets[1] - offsets[0],
                  tensor.dtype, fmt::join(tensor.shape, ", "), elements * type->bytes);
  }
  return {offsets[0], offsets[1], tensor.name};
}

/// The format wants the tensors to cover the data exactly, which also shows up a repeated name.
void check_cover(std::vector<Extent>& extents, Index data_bytes, const fs::path& file) {
  std::ranges::sort(extents, {}, [](const Extent& it) { return std::tie(it.begin, it.end); });
  Index covered = 0;
  for (const Extent& extent : extents) {
    if (extent.begin != covered) {
      reject_input("{}: tensor '{}' starts at offset {}, but the tensors before it end at {}", file.string(),
                   extent.name, extent.begin, covered);
    }
    if (extent.end > data_bytes) {
      reject_input("{}: the file is cut short within tensor '{}', and lacks {} bytes; download it again",
                   file.string(), extent.name, extents.back().end - data_bytes);
    }
    covered = extent.end;
  }
  if (covered != data_bytes)
    reject_input("{}: {} bytes follow the last tensor", file.string(), data_bytes - covered);
}

/// The names of the tensors in each shard.
std::map<std::string, std::vector<std::string>> read_index(const fs::path& file) {
  const Mapping mapping(file);
  refuse_lfs_pointer(text_of(mapping), file);
  if (text_of(mapping).size() > max_json_bytes) {
    reject_input("{}: an index has at most {} bytes", file.string(), max_json_bytes);
  }
  const json index = parse_json_object(text_of(mapping), file, "index");
  const auto weights = index.find("weight_map");
  if (weights == index.end() || !weights->is_object())
    reject_input("{}: it has no 'weight_map'", file.string());

  std::map<std::string, std::vector<std::string>> shards;
  for (const auto& [name, shard] : weights->items()) {
    const fs::path path = shard.is_string() ? shard.get<std::string>() : "";
    if (path.empty() || path.is_absolute() || std::find(path.begin(), path.end(), "..") != path.end()) {
      reject_input("{}: tensor '{}' needs the name of a file inside the folder", file.string(), name);
    }
    shards[path.lexically_normal().string()].push_back(name);
  }
  return shards;
}

std::map<std::string, StoredTensor> open_shards(const fs::path& folder) {
  std::map<std::string, StoredTensor> all;
  for (const auto& [shard, names] : read_index(folder / index_name)) {
    if (std::error_code error; !download_advice(folder).empty() && !fs::exists(folder / shard, error))
      reject_input("{}: it has no {}{}", folder.string(), shard, download_advice(folder));
    auto tensors = open_safetensors(folder / shard);
    for (const std::string& name : names) {
      if (!tensors.contains(name)) {
        reject_input("{}: it lacks tensor '{}', which {} puts there", (folder / shard).string(), name,
                     index_name);
      }
    }
    all.merge(tensors);
    if (!tensors.empty()) {
      const StoredTensor& twin = tensors.begin()->second;
      reject_tensor(twin, "is also in {}", all.at(twin.name).file.string());
    }
  }
  return all;
}

std::set<fs::path> safetensors_in(const fs::path& folder) {
  std::set<fs::path> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (entry.path().extension() == ".safetensors" && entry.is_regular_file()) files.insert(entry);
  }
  return files;
}

}  // namespace

void StoredTensor::read(Index first, std::span<float> values) const {
  const StoredType* type = find_stored_type(dtype);
  if (type == nullptr || type->convert == nullptr) {
    reject_tensor(*this, "has type {}; weights are F64, F32, F16, BF16, F8_E4M3 or F8_E5M2", dtype);
  }
  const Index elements = count_elements(*this);
  if (first < 0 || std::ssize(values) > elements - first) {
    fail("{}: cannot read {} elements from {} on: tensor '{}' has {}", file.string(), values.size(), first,
         name, elements);
  }
  if (derived) return derived(first, values);
  thread_local std::vector<char> stored;
  const Index most = reading_bytes / type->bytes;
  for (Index done = 0; done < std::ssize(values); done += most) {
    const std::span<float> part = values.subspan(done, std::min(most, std::ssize(values) - done));
    const std::size_t count = part.size() * type->bytes;
    stored.resize(std::max(stored.size(), count));
    data.file->read(data.offset + (first + done) * type->bytes, {stored.data(), count});
    type->convert(stored.data(), part);
  }
}

std::string StoredTensor::bytes(Index first, Index count) const {
  const StoredType* type = find_stored_type(dtype);
  const Index all = type == nullptr ? 0 : elements_of(shape) * type->bytes;
  return data.file->read(data.offset + first, std::clamp<Index>(all - first, 0, count));
}

std::string read_header(const StoredFile& file) {
  const std::string name = file.path().string();
  const Index size = file.size();
  const std::string start = file.read(0, std::min<Index>(size, 64));
  refuse_lfs_pointer(start, name);
  if (size < length_bytes)
    reject_input("{}: {} bytes are too few for a safetensors file; download it again", name, size);
  const auto length = load<std::uint64_t>(start.data());
  if (length > max_json_bytes) {
    reject_input("{}: not a safetensors file: its header would have {} bytes, and the limit is {}", name,
                 length, max_json_bytes);
  }
  if (std::cmp_greater(length, size - length_bytes))
    reject_input("{}: the file is cut short within its header; download it again", name);
  return file.read(length_bytes, static_cast<Index>(length));
}

std::map<std::string, StoredTensor> open_safetensors(const fs::path& file) {
  const auto stored = std::make_shared<StoredFile>(file);
  return tensors_in(stored, stored->size(), read_header(*stored));
}

std::map<std::string, StoredTensor> tensors_in(const std::shared_ptr<StoredFile>& file, Index file_bytes,
                                               std::string_view header) {
  const json entries = parse_json_object(header, file->path(), "safetensors header");
  std::map<std::string, StoredTensor> tensors;
  std::vector<Extent> extents;
  for (const auto& [name, entry] : entries.items()) {
    if (name == "__metadata__") continue;
    StoredTensor& tensor = tensors[name];
    tensor.file = file->path();
    tensor.name = name;
    extents.push_back(read_entry(entry, tensor));
  }
  const Index data_start = length_bytes + std::ssize(header);
  check_cover(extents, file_bytes - data_start, file->path());
  for (const Extent& extent : extents) {
    tensors.at(extent.name).data = {file, data_start + extent.begin};
  }
  return tensors;
}

std::map<std::string, StoredTensor> open_weight_folder(const fs::path& folder) {
  std::error_code error;
  // A link to nothing counts, so that the error names it.
  const auto has = [&](std::string_view name) {
    return fs::exists(fs::symlink_status(folder / name, error));
  };
  if (!fs::is_directory(folder, error)) reject_input("{}: this is not a folder", folder.string());
  // In transformers' order, so that a stale index beside a new file means the same to both.
  if (has("model.safetensors")) return open_safetensors(folder / "model.safetensors");
  if (has(index_name)) return open_shards(folder);
  const bool is_pickled = has("pytorch_model.bin") || has("pytorch_model.bin.index.json");
  reject_input("{}: it has neither model.safetensors nor {}{}", folder.string(), index_name,
               is_pickled ? "; convert its PyTorch files with transformers' save_pretrained"
                          : download_advice(folder));
}

std::map<std::string, StoredTensor> open_weight_folder(const fs::path& folder, std::string_view prefix) {
  std::map<std::string, StoredTensor> all = open_weight_folder(folder);
  std::set<fs::path> others = safetensors_in(folder);
  for (const auto& [name, tensor] : all) others.erase(tensor.file);
  for (const fs::path& file : others) {
    try {
      auto tensors = open_safetensors(file);
      if (std::ranges::all_of(tensors, [&](const auto& entry) { return entry.first.starts_with(prefix); }))
        all.merge(tensors);
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the model does not name this file
    }
  }
  return all;
}

bool has_weight_files(const fs::path& folder) {
  constexpr std::uintmax_t longest_lfs_pointer = 1024;
  return std::ranges::any_of(safetensors_in(folder),
                             [](const fs::path& file) { return fs::file_size(file) > longest_lfs_pointer; });
}

}  // namespace sheaf
