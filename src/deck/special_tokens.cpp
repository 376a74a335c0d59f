#include "deck/deck_keys.hpp"
#include "io/unicode.hpp"
#include "tokenizer/tokenizer.hpp"

namespace sheaf {

void add_special_tokens(const Value& list, Deck& deck) {
  const std::filesystem::path& file = deck.data.tokenizer;
  if (file.empty()) reject_value(list, "the byte tokenizer takes no more tokens; give data.tokenizer");
  for (const std::string& token : deck.data.special_tokens) {
    if (find_invalid_utf8(token) != std::string_view::npos) reject_value(list, "a token is not UTF-8");
  }
  ModelSpec& model = deck.model;
  // Growing the embedding must not hide that the tokenizer is another model's.
  if (const Index size = load_tokenizer(file)->size(); size > model.vocabulary) {
    reject_value(list, "without these, {} needs a vocabulary of {}, but the model has {}", file.string(),
                 size, model.vocabulary);
  }
  const auto [first, count] = new_token_ids(file, deck.data.special_tokens);
  if (count == 0) return;
  const Index stored_rows = model.vocabulary;
  if (first + count > stored_rows && model.ngram_heads() > 0)
    reject_value(list,
                 "the embedding has {} spare rows, and cannot grow: the n-gram hashes depend on its size",
                 stored_rows - first);
  // A size that tensor ranks can share and that GEMMs like.
  if (first + count > stored_rows) model.vocabulary = round_up(first + count, 128);
  model.new_tokens = {first, count, stored_rows, model.vocabulary};
}

}  // namespace sheaf
