#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "io/stored_file.hpp"

namespace sheaf {

/// A tensor in a safetensors file.
struct StoredTensor {
  struct Place {
    std::shared_ptr<StoredFile> file;
    Index offset = 0;
  };

  std::filesystem::path file;
  std::vector<Index> shape;
  std::string name;
  std::string dtype;  ///< as the file spells it, such as "BF16"
  Place data;
  /// In place of `data`, for a tensor that is computed from stored ones. Its values are exact in `dtype`.
  std::function<void(Index first, std::span<float> values)> derived;

  /// Converts the elements from `first` on. Throws `InputError` if the tensor is not of a float type.
  /// Safe to call from several threads.
  void read(Index first, std::span<float> values) const;
  /// As they are stored; fewer than `count` at the tensor's end, and none of an unknown type.
  std::string bytes(Index first, Index count) const;
};

/// Every tensor of one safetensors file, by name.
std::map<std::string, StoredTensor> open_safetensors(const std::filesystem::path& file);

// The same in two steps, of which only the first reads. So one rank can take it for all.
std::string read_header(const StoredFile& file);
std::map<std::string, StoredTensor> tensors_in(const std::shared_ptr<StoredFile>& file, Index file_bytes,
                                               std::string_view header);

/// Every tensor of a Hugging Face folder, from one file or from those that its index names.
std::map<std::string, StoredTensor> open_weight_folder(const std::filesystem::path& folder);

/// The same, and the tensors of each other safetensors file in which every name starts with `prefix`. Tools
/// that load a model through transformers, which lacks the multi-token layer, put that into such a file.
std::map<std::string, StoredTensor> open_weight_folder(const std::filesystem::path& folder,
                                                       std::string_view prefix);

/// False if only the folder's small files have been downloaded.
bool has_weight_files(const std::filesystem::path& folder);

}  // namespace sheaf
