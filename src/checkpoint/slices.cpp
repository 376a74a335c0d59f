#include "checkpoint/slices.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <sstream>

#include "checkpoint/stored_type.hpp"
#include "core/error.hpp"

namespace sheaf {
namespace {

constexpr Index element_bytes = 4;

}  // namespace

std::string slice_name(const std::string& kind, const std::string& tensor, const std::vector<Index>& shape,
                       Index first, Index stride) {
  return fmt::format("{} {} {} {} {}", kind, tensor, first, stride, fmt::join(shape, " "));
}

void SavedTensor::read(Index first, Index count, void* values) const {
  const Index end = first + count;
  Index found = 0;
  for (auto slice = std::ranges::upper_bound(slices_, first, {}, &Slice::reach);
       slice != slices_.end() && slice->first < end; ++slice) {
    const Index rows = slice->stored.shape[0];
    const Index cols = slice->stored.shape[1];
    for (Index row = std::max<Index>(first - slice->first, 0) / slice->stride; row < rows; ++row) {
      const Index start = slice->first + row * slice->stride;
      if (start >= end) break;
      const Index from = std::max(start, first);
      const Index length = std::min(start + cols, end) - from;
      if (length <= 0) continue;
      std::memcpy(static_cast<char*>(values) + (from - first) * element_bytes,
                  slice->stored.data.get() + (row * cols + from - start) * element_bytes,
                  length * element_bytes);
      found += length;
    }
  }
  if (found == count) return;
  const StoredTensor& any = slices_.front().stored;
  reject_input("{}: the slices beside '{}' do not hold each of the elements {} to {} once", any.file.string(),
               any.name, first, end - 1);
}

SavedTensors::SavedTensors(const std::vector<std::filesystem::path>& files) {
  for (const std::filesystem::path& file : files) {
    folder_ = file.parent_path();
    for (const auto& [name, stored] : open_safetensors(file)) add(stored);
  }
  for (auto& [kind, tensors] : kinds_) {
    for (auto& [name, tensor] : tensors) {
      std::ranges::sort(tensor.slices_, {}, &SavedTensor::Slice::first);
      Index reach = 0;
      Index elements = 0;
      for (SavedTensor::Slice& slice : tensor.slices_) {
        const std::vector<Index>& extents = slice.stored.shape;
        slice.reach = reach = std::max(reach, slice.first + (extents[0] - 1) * slice.stride + extents[1]);
        elements += elements_of(extents);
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
  SavedTensor::Slice slice{-1, -1, stored};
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
  tensor.slices_.push_back(std::move(slice));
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
