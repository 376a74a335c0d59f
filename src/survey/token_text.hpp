#pragma once

#include "core/log.hpp"
#include "data/find_record.hpp"
#include "data/tokenizer.hpp"

// Shows users' data on a terminal.

namespace sheaf {

/// Escapes what a terminal would act on, such as control characters, and bytes that are not UTF-8.
std::string printable(std::string_view text);

/// Printable and in quotes, within which a quote or a backslash is escaped too.
std::string in_quotes(std::string_view text);

class TokenText {
 public:
  /// Records of ids need no tokenizer, so it does without one that cannot be loaded, and says so.
  TokenText(const Deck& deck, const Log& log);

  /// A token without text stands as its id in angle brackets.
  std::string decode(std::span<const std::int32_t> tokens) const;

  /// A line for each token, or image, with a mark on those that the model learns to predict.
  void list(const DocumentTokens& document, const Log& out) const;

 private:
  std::unique_ptr<Tokenizer> tokenizer_;
  Index image_token_patches_;
};

}  // namespace sheaf
