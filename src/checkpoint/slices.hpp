#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/weight_folder.hpp"
#include "core/tensor_block.hpp"

// A checkpoint stores each tensor as slices, in whichever files the ranks that owned them wrote.

namespace sheaf {

/// What is stored under a tensor's name, besides the state that the optimizer names.
namespace saved {
inline constexpr const char* weight = "weight";
inline constexpr const char* count = "count";  ///< int32; the others are fp32
}  // namespace saved

/// The name of a block in its file.
std::string slice_name(const std::string& kind, const std::string& tensor, const std::vector<Index>& shape,
                       Index first, Index stride);

/// Reads a tensor's elements from `first` on.
using TensorReader = std::function<void(Index first, std::span<float> values)>;
/// Reads a block's rows, one after the other. Several threads may call it.
using TensorBlockReader = std::function<void(const TensorBlock& block, float* values)>;

/// A whole tensor of 4-byte elements, which are read only on demand.
class SavedTensor {
 public:
  const std::vector<Index>& shape() const { return shape_; }
  void read_block(const TensorBlock& block, void* values) const;
  void read(Index first, Index count, void* values) const { read_block({first, 1, count, count}, values); }
  // The tensor must outlive these.
  TensorBlockReader block_reader() const { return std::bind_front(&SavedTensor::read_block, this); }
  TensorReader reader() const {
    return [this](Index first, std::span<float> values) { read(first, std::ssize(values), values.data()); };
  }

 private:
  friend class SavedTensors;

  struct Slice {
    TensorBlock block;
    StoredTensor stored;
    Index reach = 0;  ///< the end of this slice or an earlier one, whichever is greater
  };

  std::vector<Index> shape_;
  std::vector<Slice> slices_;  ///< by `first`
};

class SavedTensors {
 public:
  using ByName = std::map<std::string, SavedTensor>;

  /// Throws `InputError` unless the files hold whole tensors.
  explicit SavedTensors(const std::vector<std::map<std::string, StoredTensor>>& files);

  const ByName& all(const std::string& kind) const;
  bool has(const std::string& kind, const std::string& name) const { return all(kind).contains(name); }
  /// Throws `InputError` if it is missing or has another shape.
  const SavedTensor& at(const std::string& kind, const std::string& name,
                        const std::vector<Index>& shape) const;

 private:
  void add(const StoredTensor& stored);

  std::filesystem::path folder_;
  std::map<std::string, ByName> kinds_;
};

}  // namespace sheaf
