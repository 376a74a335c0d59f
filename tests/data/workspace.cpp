#include "workspace.hpp"

#include <sheaf/error.hpp>

namespace sheaf::test {
namespace {

Documents read_all(const Corpus& corpus, bool want_targets) {
  Documents documents;
  for (Index document = 0; document < corpus.documents(); ++document) {
    Ids tokens(corpus.length(document));
    Ids targets(tokens.size());
    corpus.read(document, 0, tokens, targets);
    documents.push_back(want_targets ? targets : tokens);
  }
  return documents;
}

}  // namespace

Workspace::Workspace() {
  deck.model.vocabulary = 1000;
  deck.data.cache = path() / "cache";
}

std::unique_ptr<Corpus> Workspace::open(const Paths& sources) {
  Paths absolute;
  for (const auto& source : sources) absolute.push_back(path() / source);
  log.clear();
  return open_corpus(absolute, deck, [this](std::string_view line) { log.append(line).append("\n"); });
}

Documents Workspace::tokens(const Paths& sources) { return tokens_in(*open(sources)); }

std::string Workspace::refusal(const Paths& sources) {
  return input_error_of([&] { open(sources); });
}

Documents Workspace::tokens_of(const std::filesystem::path& name, std::string_view content) {
  return tokens({write(name, content)});
}

std::string Workspace::refusal_of(const std::filesystem::path& name, std::string_view content) {
  return refusal({write(name, content)});
}

Paths Workspace::cache_files() const {
  return {std::filesystem::directory_iterator(deck.data.cache), std::filesystem::directory_iterator()};
}

Documents tokens_in(const Corpus& corpus) { return read_all(corpus, false); }

Documents targets_in(const Corpus& corpus) { return read_all(corpus, true); }

Documents as_bytes(const std::vector<std::string>& texts) {
  Documents documents;
  for (const std::string& text : texts) {
    Ids& ids = documents.emplace_back();
    for (const char byte : text) ids.push_back(static_cast<std::uint8_t>(byte));
    ids.push_back(256);
  }
  return documents;
}

std::string input_error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const InputError& error) {
    return error.what();
  }
  return "nothing was refused";
}

std::filesystem::path tokenizer_fixture(const std::string& name) {
  return source_dir() / "tests/fixtures/tokenizers" / (name + ".json");
}

}  // namespace sheaf::test
