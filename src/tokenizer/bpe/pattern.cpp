#include "tokenizer/bpe/pattern.hpp"

#include <algorithm>
#include <cctype>
#include <cstdint>

#include "core/error.hpp"
#include "tokenizer/bpe/characters.hpp"

namespace sheaf::bpe {
namespace {

std::string spell(const CharacterRange& range) {
  return fmt::format("\\x{{{:X}}}-\\x{{{:X}}}", std::uint32_t{range.first}, std::uint32_t{range.last});
}

class Translation {
 public:
  Translation(std::string_view pattern, bool recent) : pattern_(pattern), rest_(pattern), recent_(recent) {}

  std::string run() {
    while (!rest_.empty()) {
      if (rest_.front() == '\\') {
        escape();
      } else if (in_class_) {
        class_member();
      } else {
        plain();
      }
    }
    return out_;
  }

 private:
  [[noreturn]] void refuse(std::size_t size) const {
    reject_input("`{}` in the pattern {} is not supported", rest_.substr(0, size), pattern_);
  }

  void copy(std::size_t size) {
    out_ += rest_.substr(0, size);
    rest_.remove_prefix(std::min(size, rest_.size()));
  }

  void plain() {
    const char c = rest_.front();
    if (c == '^' || c == '$') refuse(1);  // they mean any line's ends in Oniguruma
    if (rest_.starts_with("(*")) refuse(2);
    if (rest_.starts_with("(?") && !opens_known_group()) refuse(4);
    if (c == '{') {
      // For Oniguruma {,n} is a count, and {n,m}+ and {n}? are two repeats.
      const std::size_t end = rest_.find('}');
      const std::string_view after = end == std::string_view::npos ? "" : rest_.substr(end + 1, 1);
      if (rest_.starts_with("{,") || after == "+" || after == "?") refuse(end + 2);
    }
    in_class_ = c == '[';
    copy(rest_.starts_with("[^") ? 2 : 1);
    if (in_class_ && rest_.starts_with(']')) copy(1);
  }

  bool opens_known_group() const {
    const auto openings = {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"};
    return std::ranges::any_of(openings, [&](const char* opening) { return rest_.starts_with(opening); });
  }

  void class_member() {
    if (rest_.starts_with('[') || rest_.starts_with("&&")) refuse(2);  // set operations in Oniguruma
    in_class_ = !rest_.starts_with(']');
    copy(1);
  }

  void escape() {
    const char c = rest_.size() > 1 ? rest_[1] : '?';
    if (c == 's' || c == 'S') {
      std::string members;
      for (const CharacterRange& range : white_space()) members += spell(range);
      set(members, c == 'S', 2);
    } else if (c == 'd' || c == 'D') {
      set(category("Nd"), c == 'D', 2);
    } else if (c == 'p' || c == 'P') {
      property(c == 'P');
    } else if (std::isalnum(static_cast<unsigned char>(c)) == 0 || std::string_view("rntf").find(c) < 4 ||
               rest_.starts_with("\\x{")) {
      copy(c == 'x' ? rest_.find('}') : 2);
    } else {
      refuse(2);
    }
  }

  // Only general categories: for PCRE2 a script's name takes in its extensions.
  void property(bool negated) {
    const std::size_t end = rest_.find('}');
    if (end == std::string_view::npos || rest_[2] != '{') refuse(3);
    const std::string_view name = rest_.substr(3, end - 3);
    if (name.empty() || name.size() > 2 ||
        std::string_view("LMNPSZ").find(name[0]) == std::string_view::npos) {
      refuse(end + 1);
    }
    set(category(name), negated, end + 1);
  }

  std::string category(std::string_view name) const {
    std::string members = fmt::format("\\p{{{}}}", name);
    for (const CharacterRange& range : recent_characters()) {
      if (recent_ && range.category.starts_with(name)) members += spell(range);
    }
    return members;
  }

  void set(const std::string& members, bool negated, std::size_t size) {
    if (in_class_ && negated) refuse(size);
    out_ += in_class_ ? members : fmt::format("[{}{}]", negated ? "^" : "", members);
    rest_.remove_prefix(size);
  }

  std::string_view pattern_;
  std::string_view rest_;
  bool recent_;
  bool in_class_ = false;
  std::string out_;
};

}  // namespace

std::string to_pcre2(std::string_view pattern, bool recent) { return Translation(pattern, recent).run(); }

std::string literal_pattern(std::string_view text) {
  std::string pattern;
  for (const char c : text) {
    if (std::string_view("\\^$.|?*+()[]{}").find(c) != std::string_view::npos) pattern += '\\';
    pattern += c;
  }
  return pattern;
}

}  // namespace sheaf::bpe
