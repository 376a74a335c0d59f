#include "config/types.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <optional>

namespace sheaf {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void reject_type(const Value& value, const std::string& type) {
  reject_value(value, "expected {}, found {}", type, value.describe());
}

char fold(char c) { return c == '-' ? '_' : static_cast<char>(std::tolower(static_cast<unsigned char>(c))); }

/// The whole text as a `T`, less a plus sign and underscores between digits.
template <class T>
std::optional<T> parse_decimal(std::string_view text) {
  const auto is_digit = [&](std::size_t i) { return i < text.size() && text[i] >= '0' && text[i] <= '9'; };
  std::string digits;
  for (std::size_t i = text.starts_with('+') ? 1 : 0; i < text.size(); ++i) {
    if (text[i] != '_' || !is_digit(i - 1) || !is_digit(i + 1)) digits += text[i];
  }
  T result{};
  const char* const end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, result);
  return error == std::errc{} && stop == end ? std::optional(result) : std::nullopt;
}

std::optional<Index> parse_integer(const Value& value) {
  if (const auto exact = parse_decimal<Index>(value.text)) return exact;
  const auto real = parse_decimal<double>(value.text);
  if (!real || *real != std::floor(*real) || std::abs(*real) >= 0x1p53) return std::nullopt;
  if (value.text.ends_with(".000")) {
    reject_value(value, "{} is ambiguous, since the point may separate thousands; leave the point out",
                 value.describe());
  }
  return static_cast<Index>(*real);
}

Type<double> number_in(const std::string& name, Bound lower, double min, double max, Bound upper) {
  return {name, [=](const Value& value) {
            const auto result = parse_decimal<double>(value.text);
            if (!result || std::isnan(*result)) reject_type(value, name);
            const auto is_inside = [&](double x) {
              return (lower == Bound::closed || x > min) && (upper == Bound::closed || x < max);
            };
            if (*result < min || *result > max || !is_inside(*result)) reject_type(value, name);
            // The kernels get a float, which must not have rounded onto an open bound.
            if (const auto rounded = static_cast<float>(*result); !is_inside(rounded)) {
              reject_value(value, "expected {}, found {}, which as a 32-bit float is {}", name,
                           value.describe(), rounded);
            }
            return *result;
          }};
}

std::string read_text(const Value& value, const std::string& type) {
  const bool has_control = std::ranges::any_of(value.text, [](unsigned char c) { return c < ' '; });
  if (value.text.empty()) reject_type(value, type);
  if (has_control) {
    reject_value(value, "expected {}, found a control character; in double quotes a backslash starts one",
                 type);
  }
  return value.text;
}

}  // namespace

Type<Index> integer(Index min, Index max) {
  const std::string name = max == std::numeric_limits<Index>::max()
                               ? fmt::format("an integer >= {}", min)
                               : fmt::format("an integer from {} to {}", min, max);
  return {name, [=](const Value& value) {
            const auto result = parse_integer(value);
            if (!result || *result < min || *result > max) reject_type(value, name);
            return *result;
          }};
}

Type<double> number(Bound lower, double min) {
  return number_in(fmt::format("a number {} {}", lower == Bound::open ? ">" : ">=", min), lower, min,
                   std::numeric_limits<float>::max(), Bound::closed);
}

Type<double> number(Bound lower, double min, double max, Bound upper) {
  return number_in(fmt::format("a number in {}{}, {}{}", lower == Bound::open ? '(' : '[', min, max,
                               upper == Bound::open ? ')' : ']'),
                   lower, min, max, upper);
}

Type<bool> boolean() {
  const std::string name = "true or false";
  return {name, [=](const Value& value) {
            std::string word = value.text;
            std::ranges::transform(word, word.begin(), fold);
            if (word == "true" || word == "yes" || word == "on") return true;
            if (word == "false" || word == "no" || word == "off") return false;
            reject_type(value, name);
          }};
}

Type<std::string> plain_text() {
  return {"a name", [](const Value& value) { return read_text(value, "a name"); }};
}

Type<std::string> one_of(const std::vector<std::string>& names) {
  return {fmt::format("one of {}", fmt::join(names, ", ")),
          [=](const Value& value) { return names[read_choice(value, names)]; }};
}

Type<fs::path> file_path() {
  return {"a path", [](const Value& value) {
            fs::path path = read_text(value, "a path");
            // A shell leaves the tilde in `data.train=~/text` alone.
            const char* const home = std::getenv("HOME");  // NOLINT(concurrency-mt-unsafe)
            if (value.text.starts_with("~/") && home != nullptr) path = fs::path(home) / value.text.substr(2);
            // `folder` is canonical, so a leading `..` can be resolved by name; a later one may follow a
            // link.
            fs::path result = value.folder;
            bool leading = true;
            for (const fs::path& part : path) {
              if (part == "." || part.empty()) continue;
              leading = leading && part == "..";
              result = leading ? result.parent_path() : result / part;
            }
            return result;
          }};
}

std::size_t read_choice(const Value& value, const std::vector<std::string>& names) {
  const auto found = std::ranges::find(names, value.text);
  if (found != names.end()) return static_cast<std::size_t>(found - names.begin());
  const auto distance = [&](const std::string& name) {
    return edit_distance(name, value.text.substr(0, 64));
  };
  const std::string& nearest = *std::ranges::min_element(names, {}, distance);
  const bool is_close = 3 * distance(nearest) <= nearest.size();
  reject_value(value, "expected {}, found {}{}", one_of(names).name, value.describe(),
               is_close ? fmt::format("; did you mean '{}'?", nearest) : "");
}

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::vector<std::size_t>> cost(a.size() + 1, std::vector<std::size_t>(b.size() + 1));
  const auto same = [&](std::size_t i, std::size_t j) { return fold(a[i - 1]) == fold(b[j - 1]); };
  for (std::size_t i = 0; i <= a.size(); ++i) {
    for (std::size_t j = 0; j <= b.size(); ++j) {
      std::size_t& best = cost[i][j];
      best = i + j;
      if (i == 0 || j == 0) continue;
      best = std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1, cost[i - 1][j - 1] + (same(i, j) ? 0 : 1)});
      if (i > 1 && j > 1 && same(i, j - 1) && same(i - 1, j)) best = std::min(best, cost[i - 2][j - 2] + 1);
    }
  }
  return cost[a.size()][b.size()];
}

}  // namespace sheaf
