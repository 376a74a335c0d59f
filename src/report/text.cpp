#include "report/text.hpp"

#include <fmt/core.h>
#include <utf8proc.h>

#include <algorithm>
#include <cctype>
#include <vector>

namespace sheaf {
namespace {

std::vector<std::string_view> printable_characters(std::string_view text) {
  std::vector<std::string_view> characters;
  while (!text.empty()) {
    utf8proc_int32_t code = 0;
    const auto bytes =
        utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &code);
    const auto taken = static_cast<std::size_t>(std::max<utf8proc_ssize_t>(bytes, 1));
    if (bytes < 0 || code == 0xfffe || code == 0xffff) {  // XML forbids those two
      characters.emplace_back("\ufffd");
    } else {
      characters.push_back(utf8proc_category(code) == UTF8PROC_CATEGORY_CC ? " " : text.substr(0, taken));
    }
    text.remove_prefix(taken);
  }
  return characters;
}

bool is_among(std::string_view character, std::string_view marks) {
  return marks.find(character.front()) != std::string_view::npos;
}

}  // namespace

std::string xml_text(std::string_view text) {
  std::string result;
  for (const std::string_view character : printable_characters(text)) {
    result += is_among(character, "<>&\"'") ? fmt::format("&#{};", int{character.front()}) : character;
  }
  return result;
}

std::string table_text(std::string_view text) {
  std::string result;
  const std::vector<std::string_view> characters = printable_characters(text);
  const auto is_in_word = [&](std::size_t i) {
    return i < characters.size() && std::isalnum(static_cast<unsigned char>(characters[i].front())) != 0;
  };
  for (std::size_t i = 0; i < characters.size(); ++i) {
    // Within a word, as in a key's name, an underscore means nothing.
    const bool is_stress = characters[i] == "_" && !(i > 0 && is_in_word(i - 1) && is_in_word(i + 1));
    if (is_stress || is_among(characters[i], "\\|`*[]<>&~$#")) result += '\\';
    result += characters[i];
  }
  return result;
}

std::string shortened(std::string_view text, std::size_t length) {
  std::vector<std::string_view> characters = printable_characters(text);
  if (characters.size() > length) {
    const auto tail = static_cast<std::ptrdiff_t>(length / 2);
    const auto head = static_cast<std::ptrdiff_t>(length) - tail;
    characters.erase(characters.begin() + head, characters.end() - tail);
    characters.at(head - 1) = "…";
  }
  std::string result;
  for (const std::string_view character : characters) result += character;
  return result;
}

std::size_t character_count(std::string_view text) { return printable_characters(text).size(); }

}  // namespace sheaf
