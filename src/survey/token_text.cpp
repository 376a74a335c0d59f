#include "survey/token_text.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "data/unicode.hpp"

namespace sheaf {
namespace {

/// C0, DEL and C1; and what breaks a line or turns its direction.
bool is_control(char32_t c) {
  return c < 0x20 || (c >= 0x7F && c < 0xA0) || c == 0x61C || c == 0x200E || c == 0x200F ||
         (c >= 0x2028 && c <= 0x202E) || (c >= 0x2066 && c <= 0x2069);
}

void append_valid(std::string& out, std::string_view text) {
  for (std::size_t at = 0; at < text.size();) {
    const std::size_t start = at;
    const char32_t c = next_character(text, at);
    if (!is_control(c)) {
      out += text.substr(start, at - start);
    } else {
      out += c == '\n'   ? "\\n"
             : c == '\r' ? "\\r"
             : c == '\t' ? "\\t"
                         : fmt::format("\\u{:04x}", std::uint32_t{c});
    }
  }
}

}  // namespace

std::string printable(std::string_view text) {
  std::string out;
  while (true) {
    const std::size_t invalid = find_invalid_utf8(text);
    append_valid(out, text.substr(0, invalid));
    if (invalid == std::string_view::npos) return out;
    out += fmt::format("\\x{:02x}", static_cast<std::uint8_t>(text[invalid]));
    text.remove_prefix(invalid + 1);
  }
}

std::string in_quotes(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    if (c == '"' || c == '\\') escaped += '\\';
    escaped += c;
  }
  return '"' + printable(escaped) + '"';
}

TokenText::TokenText(const Deck& deck, const Log& log)
    : image_token_patches_(deck.model.vision ? deck.model.vision->token_patches() : 1) {
  try {
    tokenizer_ = load_tokenizer(deck.data.tokenizer);
  } catch (const InputError& error) {
    log(fmt::format("tokens are shown as ids, since the tokenizer does not load: {}", error.what()));
  }
}

std::string TokenText::decode(std::span<const std::int32_t> tokens) const {
  std::string text;
  for (const std::int32_t& token : tokens) {
    const std::string piece = tokenizer_ ? tokenizer_->decode({&token, 1}) : "";
    text += piece.empty() ? fmt::format("<{}>", token) : piece;
  }
  return text;
}

void TokenText::list(const DocumentTokens& document, const Log& out) const {
  const auto& [tokens, targets, images] = document;
  out(fmt::format("{} tokens, of which {} are targets (*)", tokens.size(),
                  std::ssize(targets) - std::ranges::count(targets, no_target)));
  out(fmt::format("{:>8}   {:>7}  text", "position", "id"));
  auto image = images.begin();
  for (Index at = 0; at < std::ssize(tokens); ++at) {
    const std::int32_t label = at > 0 ? targets[at - 1] : no_target;
    std::string text = in_quotes(decode({&tokens[at], 1}));
    if (label != no_target && label != tokens[at]) text += fmt::format(", with the label {}", label);
    Index more = 0;
    if (image != images.end() && image->offset == at) {
      more = image->patches() / image_token_patches_ - 1;
      text = fmt::format("an image of {} × {} patches, in {} tokens", image->columns, image->rows, more + 1);
      ++image;
    }
    out(fmt::format("{:>8} {} {:>7}  {}", at, label != no_target ? '*' : ' ', tokens[at], text));
    at += more;
  }
}

}  // namespace sheaf
