#pragma once

#include <deque>
#include <functional>
#include <span>

#include "data/jsonl.hpp"

namespace sheaf {

/// Reads JSONL and plain text files into tokens, on all cores.
class Ingest {
 public:
  /// Gets each batch in file order, on the calling thread, with the number of input bytes behind it.
  using Sink = std::function<void(const RecordBatch& batch, Index bytes)>;

  explicit Ingest(const Deck& deck);

  void run(std::span<const Source> files, const Sink& sink);

 private:
  struct Worker {
    explicit Worker(LazyTokenizer& tokenizer) : text(tokenizer), jsonl(tokenizer.deck(), text) {}

    std::optional<InputBlock> next_block(BlockReader& reader);
    void append(InputBlock& block, RecordBatch& batch);

    TextEncoder text;
    JsonlParser jsonl;
  };

  LazyTokenizer tokenizer_;
  std::deque<Worker> workers_;
};

}  // namespace sheaf
