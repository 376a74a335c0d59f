#include <fmt/core.h>

#include "checkpoint/slices.hpp"
#include "checkpoint/stored_type.hpp"
#include "io/file.hpp"
#include "target.hpp"

// An input is a header, a zero byte and the data, so that a change to the header keeps its length right.
// Without a zero byte it is a folder's index. One that starts with a zero byte is a file as it stands.

namespace sheaf::fuzz {
namespace {

std::string entry(const std::string& name, const char* type, const char* shape, int begin, int end) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name, type, shape, begin,
                     end);
}

std::string file_of(std::string_view header, std::string_view data) {
  const std::uint64_t length = header.size();
  return std::string(bytes_of(&length)).append(header).append(data);
}

std::vector<std::string> seeds(const test::TempDir& /*scratch*/) {
  const std::string data(32, '<');
  const std::string types = fmt::format(
      R"({{"__metadata__":{{"format":"pt"}},{},{},{},{},{},{},{}}})", entry("a", "F64", "", 0, 8),
      entry("b", "F32", "1,2", 8, 16), entry("c", "BF16", "2", 16, 20), entry("d", "F16", "2", 20, 24),
      entry("e", "F8_E4M3", "4", 24, 28), entry("f", "F8_E5M2", "4", 28, 32), entry("g", "I64", "0", 32, 32));
  const std::string slices = fmt::format("{{{},{},{}}}", entry("weight w 0 3 2 3", "F32", "2,2", 0, 16),
                                         entry("weight w 2 3 2 3", "F32", "2,1", 16, 24),
                                         entry("count n 0 2 2", "I32", "1,2", 24, 32));
  return {types + '\0' + data, slices + '\0' + data, '\0' + file_of(types, data),
          R"({"metadata":{"total_size":4},"weight_map":{"a":"1.safetensors","b":"2.safetensors"}})"};
}

void read_all(const std::map<std::string, StoredTensor>& tensors) {
  for (const auto& [name, tensor] : tensors) {
    const StoredType* type = find_stored_type(tensor.dtype);
    if (type == nullptr || type->convert == nullptr) continue;
    std::vector<float> values(elements_of(tensor.shape));
    tensor.read(0, values);
  }
}

void read_as_checkpoint(const std::filesystem::path& file) {
  const SavedTensors saved({open_safetensors(file)});
  for (const char* kind : {saved::weight, saved::count}) {
    for (const auto& [name, tensor] : saved.all(kind)) {
      const Index count = elements_of(tensor.shape());
      for (const Index first : {count / 2, Index{0}}) {
        std::vector<float> values(count - first);
        tensor.read(first, count - first, values.data());
      }
    }
  }
}

void read_as_index(std::string_view index, const test::TempDir& scratch) {
  scratch.write("shards/1.safetensors", file_of('{' + entry("a", "F16", "1", 0, 2) + '}', "<<"));
  scratch.write("shards/2.safetensors", file_of('{' + entry("b", "F16", "1", 0, 2) + '}', "<<"));
  read_all(open_weight_folder(scratch.write("shards/model.safetensors.index.json", index).parent_path()));
}

void run(std::string_view input, const test::TempDir& scratch) {
  const std::size_t zero = input.find('\0');
  if (zero == std::string_view::npos) return read_as_index(input, scratch);
  const std::string_view rest = input.substr(zero + 1);
  const std::filesystem::path file =
      scratch.write("a.safetensors", zero == 0 ? std::string(rest) : file_of(input.substr(0, zero), rest));
  const std::map<std::string, StoredTensor> tensors = open_safetensors(file);
  read_all(tensors);
  if (!tensors.contains("a")) read_as_checkpoint(file);
}

}  // namespace

const Target safetensors{seeds, run};

}  // namespace sheaf::fuzz
