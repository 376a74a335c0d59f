#pragma once

#include "data/corpus.hpp"

namespace sheaf {

/// A document as the model gets it. `targets[i]` is the label of the token after `tokens[i]`, or `no_target`.
struct DocumentTokens {
  std::vector<std::int32_t> tokens;
  std::vector<std::int32_t> targets;
  std::vector<ImageItem> images;
};

DocumentTokens read_document(const Corpus& corpus, Index document);

/// The first record that starts on `line` of `file`, or else the one that lies across it. A plain text file
/// is one record, and in a Megatron set `line` is the document's number, from 0. It uses no cache. Throws
/// `InputError` if there is no such record, or if it is bad or left out.
DocumentTokens find_record(const Deck& deck, const std::filesystem::path& file, Index line);

}  // namespace sheaf
