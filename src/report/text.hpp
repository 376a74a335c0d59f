#pragma once

#include <string>
#include <string_view>

// Keeps users' text from acting as markup. Control characters become spaces, and bytes that are not UTF-8
// become U+FFFD.

namespace sheaf {

/// For an element's content or a quoted attribute.
std::string xml_text(std::string_view text);

/// For a cell or a line of Markdown.
std::string table_text(std::string_view text);

/// At most `length` characters, with an ellipsis for any that were cut from the middle.
std::string shortened(std::string_view text, std::size_t length);

std::size_t character_count(std::string_view text);

}  // namespace sheaf
