#include "checkpoint/safetensors_writer.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.hpp"
#include "deck/settings.hpp"
#include "io/file.hpp"

namespace sheaf {
namespace {

Index element_bytes(const TensorToWrite& tensor) {
  const StoredType* type = find_stored_type(tensor.dtype);
  if (type == nullptr) reject_input("cannot write tensor {}, which has type {}", tensor.name, tensor.dtype);
  return type->bytes;
}

}  // namespace

FileSum write_safetensors(const std::filesystem::path& path, std::vector<TensorToWrite> tensors) {
  // The format has no padding between tensors, so only this order aligns them all.
  std::ranges::stable_sort(tensors, std::greater<>(), element_bytes);
  std::string header = R"({"__metadata__":{"format":"pt"})";
  Index offset = 0;
  for (const TensorToWrite& tensor : tensors) {
    const Index end = offset + elements_of(tensor.shape) * element_bytes(tensor);
    header += fmt::format(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                          json_string(tensor.name), tensor.dtype, fmt::join(tensor.shape, ","), offset, end);
    offset = end;
  }
  header += '}';
  const Index length = round_up(std::ssize(header), 8);
  header.resize(length, ' ');

  DurableFile file(path);
  file.append(bytes_of(&length));
  file.append(header);
  for (const TensorToWrite& tensor : tensors) tensor.append_data(file);
  return file.close();
}

}  // namespace sheaf
