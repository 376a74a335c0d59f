#include "checkpoint/slices.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <sstream>

#include "checkpoint/stored_type.hpp"
#include "core/error.hpp"
#include "core/index_range.hpp"

namespace sheaf {
namespace {

constexpr Index element_bytes = 4;

/// Consecutive elements that two blocks share, by their places within each.
struct Run {
  Index stored;
  Index wanted;
  Index count;
};

/// The rows of `block` that may have elements from `first` to before `end`.
IndexRange rows_within(const TensorBlock& block, Index first, Index end) {
  const Index low = std::max<Index>(first - block.first, 0) / block.stride;
  const Index high = std::min(block.rows, ceil_div(std::max<Index>(end - block.first, 0), block.stride));
  return {low, high - low};
}

std::vector<Run> shared_runs(const TensorBlock& stored, const TensorBlock& wanted) {
  std::vector<Run> runs;
  const IndexRange rows = rows_within(stored, wanted.first, wanted.end());
  for (Index row = rows.first; row < rows.end(); ++row) {
    const Index start = stored.first + row * stored.stride;
    const IndexRange others = rows_within(wanted, start, start + stored.cols);
    for (Index other = others.first; other < others.end(); ++other) {
      const Index other_start = wanted.first + other * wanted.stride;
      const Index from = std::max(start, other_start);
      const Index count = std::min(start + stored.cols, other_start + wanted.cols) - from;
      if (count > 0)
        runs.push_back({row * stored.cols + from - start, other * wanted.cols + from - other_start, count});
    }
  }
  return runs;
}

/// With one read, which takes in what lies between the runs.
void read_runs(const StoredTensor::Place& slice, const std::vector<Run>& runs, char* values) {
  const Index first = runs.front().stored;
  const Index offset = slice.offset + first * element_bytes;
  const Index bytes = (runs.back().stored + runs.back().count - first) * element_bytes;
  if (runs.size() == 1)
    return slice.file->read(offset, std::span(values + runs.front().wanted * element_bytes, bytes));
  const std::string all = slice.file->read(offset, bytes);
  for (const auto& [stored, wanted, count] : runs)
    std::memcpy(values + wanted * element_bytes, &all[(stored - first) * element_bytes],
                count * element_bytes);
}

}  // namespace

std::string slice_name(const std::string& kind, const std::string& tensor, const std::vector<Index>& shape,
                       Index first, Index stride) {
  return fmt::format("{} {} {} {} {}", kind, tensor, first, stride, fmt::join(shape, " "));
}

void SavedTensor::read_block(const TensorBlock& block, void* values) const {
  if (block.rows * block.cols == 0) return;
  Index found = 0;
  for (auto slice = std::ranges::upper_bound(slices_, block.first, {}, &Slice::reach);
       slice != slices_.end() && slice->block.first < block.end(); ++slice) {
    const std::vector<Run> runs = shared_runs(slice->block.joined(), block.joined());
    if (!runs.empty()) read_runs(slice->stored.data, runs, static_cast<char*>(values));
    for (const Run& run : runs) found += run.count;
  }
  if (found == block.rows * block.cols) return;
  const StoredTensor& any = slices_.front().stored;
  reject_input("{}: the slices beside '{}' do not hold each of the elements {} to {} once", any.file.string(),
               any.name, block.first, block.end() - 1);
}

SavedTensors::SavedTensors(const std::vector<std::map<std::string, StoredTensor>>& files) {
  for (const auto& file : files) {
    for (const auto& [name, stored] : file) add(stored);
    if (!file.empty()) folder_ = file.begin()->second.file.parent_path();
  }
  for (auto& [kind, tensors] : kinds_) {
    for (auto& [name, tensor] : tensors) {
      std::ranges::sort(tensor.slices_, {}, [](const SavedTensor::Slice& it) { return it.block.first; });
      Index reach = 0;
      Index elements = 0;
      for (SavedTensor::Slice& slice : tensor.slices_) {
        slice.reach = reach = std::max(reach, slice.block.end());
        elements += elements_of(slice.stored.shape);
      }
      if (elements != elements_of(tensor.shape_) || reach != elements)
        reject_input("{}: the slices of {} {} do not make up the tensor", folder_.string(), kind, name);
    }
  }
}

void SavedTensors::add(const StoredTensor& stored) {
  constexpr Index most = Index{1} << 48;
  std::istringstream words(stored.name);
  std::string kind;
  std::string name;
  TensorBlock slice{.first = -1, .stride = -1};
  words >> kind >> name >> slice.first >> slice.stride;
  std::vector<Index> shape;
  Index elements = 1;
  for (Index extent = 0; words >> extent && extent > 0 && extent <= most / elements; elements *= extent)
    shape.push_back(extent);

  SavedTensor& tensor = kinds_[kind][name];
  if (tensor.slices_.empty()) tensor.shape_ = shape;
  const bool is_slice = stored.name == slice_name(kind, name, tensor.shape_, slice.first, slice.stride) &&
                        stored.dtype == (kind == saved::count ? "I32" : "F32") && stored.shape.size() == 2 &&
                        elements_of(stored.shape) > 0 && slice.first >= 0 && slice.first < most &&
                        slice.stride >= stored.shape[1] && slice.stride <= most / stored.shape[0];
  if (!is_slice) reject_input("{}: '{}' is not a slice of a tensor", stored.file.string(), stored.name);
  tensor.slices_.push_back({{slice.first, stored.shape[0], stored.shape[1], slice.stride}, stored});
}

const SavedTensors::ByName& SavedTensors::all(const std::string& kind) const {
  static const ByName none;
  const auto found = kinds_.find(kind);
  return found == kinds_.end() ? none : found->second;
}

const SavedTensor& SavedTensors::at(const std::string& kind, const std::string& name,
                                    const std::vector<Index>& shape) const {
  const auto found = all(kind).find(name);
  if (found == all(kind).end())
    reject_input("{}: it has no {} of {}, which the deck's model needs", folder_.string(), kind, name);
  if (found->second.shape() != shape) {
    reject_input("{}: tensor {} has shape [{}], but the deck's model needs [{}]", folder_.string(), name,
                 fmt::join(found->second.shape(), ", "), fmt::join(shape, ", "));
  }
  return found->second;
}

}  // namespace sheaf
