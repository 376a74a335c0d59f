#include "checkpoint/hf/derived_tensors.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <mutex>

#include "checkpoint/hf/expert_order.hpp"
#include "checkpoint/stored_type.hpp"
#include "config/yaml.hpp"
#include "families/quantization.hpp"

namespace sheaf {
namespace {

bool is_fp8(const StoredTensor& tensor) { return tensor.dtype.starts_with("F8_"); }

/// Those of activations and of the KV cache serve only inference in fp8.
bool is_scale_of_inputs(std::string_view name) {
  return std::ranges::any_of(std::array{"input_scale", "input_scale_ub", "output_scale", "activation_scale",
                                        ".k_scale", ".v_scale", ".kv_scale"},
                             [&](const char* ending) { return name.ends_with(ending); });
}

/// How many of a weight's elements share a scale, along each of its dimensions.
std::vector<Index> sharing(const StoredTensor& weight, const StoredTensor& scales,
                           std::optional<ScaleBlock> block) {
  const std::size_t rank = weight.shape.size();
  std::vector<Index> grid = scales.shape;
  if (elements_of(grid) == 1) grid.clear();
  grid.resize(std::max(grid.size(), rank), 1);
  std::vector<Index> sizes;
  for (std::size_t i = 0; i < rank && grid.size() == rank; ++i) {
    const Index extent = weight.shape[i];
    const Index of_block = block && i + 2 >= rank ? block->at(i + 2 - rank) : 1;
    for (const Index size : {extent, of_block, Index{1}}) {
      if (sizes.size() == i && size > 0 && ceil_div(extent, size) == grid[i]) sizes.push_back(size);
    }
  }
  if (rank >= 2 && sizes.size() == rank) return sizes;
  reject_input(
      "{}: tensor {} has shape [{}], which is not one scale for {} of [{}], one for each row, or one for "
      "each block of the size that config.json gives",
      scales.file.string(), scales.name, fmt::join(scales.shape, ", "), weight.name,
      fmt::join(weight.shape, ", "));
}

StoredTensor widened(const StoredTensor& weight, const StoredTensor& scales,
                     std::optional<ScaleBlock> block) {
  if (!is_fp8(weight)) {
    reject_input(
        "{}: tensor {} is quantized as {}, which is not supported; use the model's bf16 or fp8 release",
        weight.file.string(), weight.name, weight.dtype == "U8" ? "U8, as in NVFP4" : weight.dtype);
  }
  scales.read(0, {});  // refuses a type such as MXFP8's exponents
  auto read = [weight, scales, sizes = sharing(weight, scales, block)](Index first, std::span<float> values) {
    weight.read(first, values);
    const Index cols = weight.shape.back();
    // Some scales from `window_first` on, since a read for each would be slow.
    std::vector<float> window;
    Index window_first = 0;
    for (Index done = 0, count = 0; done < std::ssize(values); done += count) {
      Index place = 0;
      for (Index i = std::ssize(sizes) - 1, rest = first + done, stride = 1; i >= 0; --i) {
        place += rest % weight.shape[i] / sizes[i] * stride;
        rest /= weight.shape[i];
        stride *= ceil_div(weight.shape[i], sizes[i]);
      }
      const Index col = (first + done) % cols;
      count = std::min({sizes.back() - col % sizes.back(), cols - col, std::ssize(values) - done});
      if (place < window_first || place >= window_first + std::ssize(window)) {
        window_first = place;
        window.resize(std::min<Index>(elements_of(scales.shape) - place, 1024));
        scales.read(place, window);
      }
      const float scale = window[place - window_first];
      for (float& value : values.subspan(done, count)) value = static_cast<float>(Bf16(value * scale));
    }
  };
  return {weight.file, weight.shape, weight.name, "BF16", {}, std::move(read)};
}

constexpr Index mxfp4_block = 32;

/// OCP's Microscaling Formats (Rouhani et al., arXiv:2310.10537): E2M1 values, two to a byte and the low one
/// first, in blocks that share a power of two.
void read_mxfp4(const StoredTensor& blocks, const StoredTensor& scales, Index first,
                std::span<float> values) {
  constexpr std::array<float, 16> e2m1{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  const Index begin = first / mxfp4_block;
  const Index count = ceil_div(first + std::ssize(values), mxfp4_block) - begin;
  const std::string codes = blocks.bytes(begin * mxfp4_block / 2, count * mxfp4_block / 2);
  std::vector<float> factors;
  for (const unsigned char exponent : scales.bytes(begin, count))
    factors.push_back(exponent == 255 ? NAN : std::ldexp(1.0F, exponent - 127));
  for (std::size_t i = first % mxfp4_block; float& value : values) {
    value = e2m1[static_cast<unsigned char>(codes[i / 2]) >> i % 2 * 4 & 15U] * factors[i / mxfp4_block];
    ++i;
  }
}

/// Of the first `rows`, rounded to the matrix's type.
std::vector<float> mean_row(const StoredTensor& matrix, Index rows) {
  std::vector<float> row(matrix.shape.back());
  std::vector<double> sum(row.size());
  for (Index i = 0; i < rows; ++i) {
    matrix.read(i * std::ssize(row), row);
    std::ranges::transform(sum, row, sum.begin(), std::plus());
  }
  for (std::size_t i = 0; i < row.size(); ++i)
    row[i] = static_cast<float>(sum[i] / static_cast<double>(rows));
  if (const StoredType& type = *find_stored_type(matrix.dtype); type.store != nullptr) {
    std::string bytes(row.size() * type.bytes, 0);
    type.store(row, bytes.data());
    type.convert(bytes.data(), row);
  }
  return row;
}

}  // namespace

void widen_fp8(const std::filesystem::path& folder, std::map<std::string, StoredTensor>& tensors) {
  const Value config = read_yaml_file(folder / "config.json");
  const Value* declared = config.find("quantization_config");
  if (declared == nullptr) declared = config.find("text_config.quantization_config");
  // Weights that have been dequantized often keep their config.
  const bool has_fp8 = std::ranges::any_of(tensors, [](const auto& entry) { return is_fp8(entry.second); });
  const std::optional<ScaleBlock> block =
      has_fp8 && declared != nullptr ? read_fp8_config(*declared) : std::nullopt;

  bool has_scales = declared != nullptr;
  // A scale's name follows its weight's. Despite its name, an `_inv` multiplies too.
  for (auto& [name, tensor] : tensors) {
    for (const char* ending : {"_scale_inv", "_scale"}) {
      const auto scales = tensors.extract(name + ending);
      if (scales) tensor = widened(tensor, scales.mapped(), block);
      has_scales = has_scales || scales;
    }
  }
  if (!has_scales) return;
  std::erase_if(tensors, [](const auto& entry) { return is_scale_of_inputs(entry.first); });
  for (const auto& [name, tensor] : tensors) {
    if (is_fp8(tensor))
      reject_input("{}: tensor {} is fp8, and its scales are missing", tensor.file.string(), name);
  }
}

void widen_mxfp4(const TensorNames& names, std::map<std::string, StoredTensor>& tensors) {
  constexpr std::string_view suffix = "_blocks";
  std::vector<std::string> packed;
  for (const auto& [name, tensor] : tensors) {
    if (names.interleaves_experts && name.ends_with(suffix))
      packed.push_back(name.substr(0, name.size() - suffix.size()));
  }
  for (const std::string& name : packed) {
    const StoredTensor blocks = tensors.extract(name + std::string(suffix)).mapped();
    const auto found = tensors.extract(name + "_scales");
    const StoredTensor scales = found ? found.mapped() : StoredTensor{};
    std::vector<Index> shape = scales.shape;
    shape.push_back(mxfp4_block / 2);
    if (blocks.dtype != "U8" || scales.dtype != "U8" || shape.size() != 4 || blocks.shape != shape) {
      reject_input(
          "{}: tensor {} is not MXFP4, which is U8 of [experts, outputs, blocks, 16] with a U8 in {}_scales "
          "for each block",
          blocks.file.string(), blocks.name, name);
    }
    // The outputs alternate already, so only the transposition is left.
    const ExpertOrder order(names, "", {shape[0], shape[1], shape[2] * mxfp4_block});
    const StoredTensor wide{blocks.file, order.stored_shape(),
                            name,        "BF16",
                            {},          order.to_stored(std::bind_front(read_mxfp4, blocks, scales))};
    if (!tensors.emplace(name, wide).second)
      reject_input("{}: tensors {} and {} are the same weight", blocks.file.string(), blocks.name, name);
  }
}

StoredTensor with_new_rows(const StoredTensor& stored, const NewTokens& tokens) {
  struct Mean {
    std::once_flag once;
    std::vector<float> row;
  };
  const Index cols = stored.shape.back();
  auto read = [stored, tokens, cols, mean = std::make_shared<Mean>()](Index first, std::span<float> values) {
    for (Index done = 0, count = 0; done < std::ssize(values); done += count) {
      const Index row = (first + done) / cols;
      const Index col = (first + done) % cols;
      count = std::min(cols - col, std::ssize(values) - done);
      if (row < tokens.stored_rows && (row < tokens.first || row >= tokens.first + tokens.count)) {
        stored.read(first + done, values.subspan(done, count));
        continue;
      }
      std::call_once(mean->once,
                     [&] { mean->row = mean_row(stored, std::min(tokens.first, tokens.stored_rows)); });
      std::copy_n(mean->row.begin() + col, count, values.begin() + done);
    }
  };
  return {stored.file, {tokens.rows, cols}, stored.name, stored.dtype, {}, std::move(read)};
}

}  // namespace sheaf
