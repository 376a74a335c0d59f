#pragma once

#include <memory>

#include "data/batch.hpp"
#include "data/block_reader.hpp"
#include "data/text_encoder.hpp"

namespace sheaf {

/// Turns the records of JSONL and of JSON arrays into documents. Each thread needs its own.
class JsonlParser {
 public:
  JsonlParser(const Deck& deck, TextEncoder& encoder);
  ~JsonlParser();

  void append(InputBlock& block, RecordBatch& batch);

 private:
  class Records;
  std::unique_ptr<Records> records_;
};

}  // namespace sheaf
