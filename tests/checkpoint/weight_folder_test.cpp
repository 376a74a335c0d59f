#include "checkpoint/weight_folder.hpp"

#include <fmt/core.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <limits>
#include <sheaf/error.hpp>

#include "support/paths.hpp"

namespace sheaf::test {
namespace {

using Floats = std::vector<float>;

template <class T>
std::string bytes(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::string file_of(const std::string& header, const std::string& data) {
  return bytes<std::uint64_t>({header.size()}) + header + data;
}

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  const std::string& offsets) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{}]}})", name, dtype, shape,
                     offsets);
}

template <class T>
std::string one_tensor(const std::string& name, const std::string& dtype, const std::vector<T>& values) {
  const std::string data = bytes(values);
  return file_of(
      '{' + entry(name, dtype, std::to_string(values.size()), fmt::format("0,{}", data.size())) + '}', data);
}

Floats read(const StoredTensor& tensor, std::size_t count, Index first = 0) {
  Floats values(count);
  tensor.read(first, values);
  return values;
}

template <class Action>
void check_refusal(const Action& action, const std::vector<std::string>& words) {
  std::string message = "(no error)";
  try {
    action();
  } catch (const InputError& error) {
    message = error.what();
  }
  for (const std::string& word : words) CHECK_THAT(message, Catch::Matchers::ContainsSubstring(word));
}

/// A small float by its definition. Without infinities, only the largest pattern is NaN.
float decode(unsigned code, int exponent_bits, int fraction_bits, bool has_infinity) {
  const int top = (1 << exponent_bits) - 1;
  const int one = 1 << fraction_bits;
  const int fraction = static_cast<int>(code) % one;
  const int exponent = static_cast<int>(code) / one % (top + 1);
  const float sign = code >> (exponent_bits + fraction_bits) != 0 ? -1 : 1;
  if (exponent == top && has_infinity && fraction == 0) return sign * std::numeric_limits<float>::infinity();
  if (exponent == top && (has_infinity || fraction == one - 1))
    return std::numeric_limits<float>::quiet_NaN();
  return sign * std::ldexp(static_cast<float>(exponent == 0 ? fraction : one + fraction),
                           std::max(exponent, 1) - top / 2 - fraction_bits);
}

template <class Code>
void check_every_code(const std::string& dtype, int exponent_bits, int fraction_bits, bool has_infinity) {
  std::vector<Code> codes(std::size_t{1} << 8 * sizeof(Code));
  for (std::size_t i = 0; i < codes.size(); ++i) codes[i] = static_cast<Code>(i);
  const TempDir dir;
  const Floats values =
      read(open_safetensors(dir.write("w", one_tensor("w", dtype, codes))).at("w"), codes.size());
  int wrong = 0;
  for (const Code code : codes) {
    const float expected = decode(code, exponent_bits, fraction_bits, has_infinity);
    const bool same = std::isnan(expected)
                          ? std::isnan(values[code])
                          : bits_as<std::uint32_t>(values[code]) == bits_as<std::uint32_t>(expected);
    wrong += same ? 0 : 1;
  }
  CAPTURE(dtype);
  CHECK(wrong == 0);
}

TEST_CASE("Every value of the small float types converts exactly") {
  check_every_code<std::uint16_t>("F16", 5, 10, true);
  check_every_code<std::uint16_t>("BF16", 8, 7, true);
  check_every_code<std::uint8_t>("F8_E5M2", 5, 2, true);
  check_every_code<std::uint8_t>("F8_E4M3", 4, 3, false);
}

TEST_CASE("Tensors of any rank and alignment are read in parts, and outlive their map") {
  const TempDir dir;
  const std::string header = fmt::format(
      R"({{"__metadata__":{{"format":"pt"}},{},{},{},{},{}}}   )", entry("matrix", "F32", "2,2", "1,17"),
      entry("flag", "U8", "1", "0,1"), entry("scalar", "F64", "", "17,25"),
      entry("empty", "F16", "0,3", "17,17"), entry("new", "F4", "2", "25,26"));
  auto tensors = open_safetensors(
      dir.write("w", file_of(header, "x" + bytes<float>({1, 2, 3, 4}) + bytes<double>({0.1}) + "y")));
  CHECK(tensors.size() == 5);
  CHECK(read(tensors.at("scalar"), 1) == Floats{0.1F});
  CHECK(read(tensors.at("empty"), 0).empty());
  check_refusal([&] { read(tensors.at("flag"), 1); }, {"/w: tensor 'flag'", "U8"});
  check_refusal([&] { read(tensors.at("new"), 1); }, {"'new'", "F4"});

  const StoredTensor matrix = tensors.at("matrix");
  tensors.clear();
  CHECK(matrix.shape == std::vector<Index>{2, 2});
  CHECK(read(matrix, 3, 1) == Floats{2, 3, 4});
  CHECK_THROWS_AS(read(matrix, 3, 2), Error);
  CHECK_THROWS_AS(read(matrix, 1, -1), Error);
}

TEST_CASE("A damaged file is refused with its cause") {
  const auto with = [](const std::string& entries) { return file_of('{' + entries + '}', "12345678"); };
  const std::string first = entry("a", "F32", "1", "0,4") + ',';
  const std::vector<std::pair<std::string, std::string>> cases{
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"},
      {"<!DOCTYPE html>", "not a safetensors file"},
      {file_of("{", ""), "not JSON"},
      {file_of(std::string(33, '['), ""), "limits of 32 levels"},
      {file_of('[' + std::string(4'000'000, ','), ""), "4000000 values"},
      {file_of("[]", ""), "not a JSON object"},
      {with(R"("a":3)"), "'a' has no 'dtype'"},
      {with(R"("a":{"dtype":"F32","shape":2})"), "'a' has no list 'shape'"},
      {with(entry("a", "F32", "-2", "0,8")), "'shape'"},
      {with(entry("a", "F32", "2.5", "0,8")), "'shape'"},
      {with(entry("a", "F32", "4294967296,4294967296", "0,0")), "more than"},
      {with(entry("a", "F32", "2", "0,18446744073709551615")), "'data_offsets'"},
      {with(entry("a", "F32", "2", "8,0")), "rising"},
      {with(entry("a", "F32", "2", "8")), "rising"},
      {with(entry("a", "F32", "3", "0,8")), "needs 12"},
      {with(entry("a", "F32", "1", "0,4")), "4 bytes follow"},
      {with(first + entry("b", "F32", "1", "2,6")), "'b' starts at offset 2"},
      {with(first + entry("a", "F32", "1", "4,8")), "'a' starts at offset 4"},
      {with(first + entry("b", "F32", "2", "4,12")), "cut short within tensor 'b'"}};
  const TempDir dir;
  for (const auto& sample : cases) {
    check_refusal([&] { open_safetensors(dir.write("bad.st", sample.first)); }, {"bad.st", sample.second});
  }
  const std::string whole = one_tensor<float>("a", "F32", {1, 2});
  for (std::size_t size = 0; size < whole.size(); ++size) {
    check_refusal([&] { open_safetensors(dir.write("cut.st", whole.substr(0, size))); },
                  {"cut.st", "download it"});
  }
}

TEST_CASE("A folder holds one file, or shards and their index") {
  const TempDir dir;
  const auto refuses = [&](const std::vector<std::string>& words) {
    check_refusal([&] { open_weight_folder(dir.path()); }, words);
  };
  const auto write_index = [&](const std::string& map) {
    dir.write("model.safetensors.index.json", R"({"metadata":{},"weight_map":{)" + map + "}}");
  };
  refuses({"neither model.safetensors"});
  dir.write("pytorch_model.bin", "");
  refuses({"save_pretrained"});

  dir.write("1.st", one_tensor<float>("a", "F32", {1}));
  dir.write("2.st", one_tensor<float>("b", "F32", {2}));
  dir.write("3.st", one_tensor<float>("a", "F32", {3}));
  write_index(R"("a":"1.st","b":"2.st")");
  const auto tensors = open_weight_folder(dir.path());
  CHECK(tensors.size() == 2);
  CHECK(read(tensors.at("a"), 1) == Floats{1});
  CHECK(tensors.at("b").file == dir / "2.st");

  write_index(R"("a":".")");
  refuses({"it is a folder"});
  write_index(R"("a":"1.st","b":"1.st")");
  refuses({"1.st", "lacks tensor 'b'"});
  write_index(R"("a":"1.st","b":"4.st")");
  refuses({"4.st"});
  write_index(R"("a":"../1.st")");
  refuses({"index.json", "'a'", "inside the folder"});
  dir.write("4.st",
            file_of('{' + entry("a", "U8", "1", "0,1") + ',' + entry("b", "U8", "1", "1,2") + '}', "xy"));
  write_index(R"("a":"1.st","b":"4.st")");
  refuses({"4.st: tensor 'a' is also in", "1.st"});

  std::filesystem::rename(dir / "3.st", dir / "model.safetensors");
  CHECK(read(open_weight_folder(dir.path()).at("a"), 1) == Floats{3});
}

}  // namespace
}  // namespace sheaf::test
