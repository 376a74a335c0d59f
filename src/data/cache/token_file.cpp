#include "data/cache/token_file.hpp"

#include <xxhash.h>

#include <algorithm>
#include <limits>
#include <new>

#include "core/error.hpp"
#include "data/image/reference.hpp"
#include "io/index_warmer.hpp"

namespace sheaf {
namespace {

constexpr Index bound_bytes = sizeof(std::uint64_t);
constexpr Index spool_bytes = 1 << 20;

struct Summary {
  std::uint64_t stamp = 0;
  Index value_bytes = 0;
  Index values = 0;
  Index embedded_bytes = 0;
  Index image_bytes = 0;
  Index measured_bytes = 0;
  Tally tally;
  ContentDigest content;

  Index bounds_start() const { return values * value_bytes; }
  Index embedded_start() const { return bounds_start() + (tally.documents + 1) * bound_bytes; }
};

template <class Value>
void widen(const char* values, std::span<std::int32_t> out) {
  for (Index i = 0; i < std::ssize(out); ++i) {
    const auto value = load<Value>(values, i);
    out[i] = value == std::numeric_limits<Value>::max() ? no_target : static_cast<std::int32_t>(value);
  }
}

class TokenFile final : public Corpus {
 public:
  TokenFile(std::filesystem::path path, CheckedFile file, const Summary& summary)
      : path_(std::move(path)), file_(std::move(file)), summary_(summary) {}

  Index documents() const override { return summary_.tally.documents; }

  ContentDigest content() const override { return summary_.content; }
  Index length(Index document) const override { return locate(document).length; }

  void read(Index document, Index offset, std::span<std::int32_t> tokens,
            std::span<std::int32_t> targets) const override {
    if (tokens.empty()) return;
    const Extent extent = locate(document);
    read_values(extent.tokens + offset, tokens);
    const Index known = std::min(std::ssize(tokens), extent.length - offset - 1);
    read_values(extent.labels + offset + 1, targets.first(known));
    if (known < std::ssize(tokens)) targets[known] = no_target;
  }

  std::string_view embedded(Index at, Index size) const {
    return {bytes(summary_.embedded_start() + at, size), static_cast<std::size_t>(size)};
  }

 private:
  struct Extent {
    Index tokens;
    Index labels;  ///< the tokens themselves, if the document has no labels
    Index length;
  };

  Extent locate(Index document) const {
    warmer_.count_lookup();
    const char* bounds = bytes(summary_.bounds_start() + document * bound_bytes, 2 * bound_bytes);
    const Index first = load<Index>(bounds, 0) / 2;
    const Index count = load<Index>(bounds, 1) / 2 - first;
    const bool labelled = load<Index>(bounds, 1) % 2 == 1;
    return labelled ? Extent{first, first + count / 2, count / 2} : Extent{first, first, count};
  }

  void read_values(Index first, std::span<std::int32_t> out) const {
    const char* values = bytes(first * summary_.value_bytes, std::ssize(out) * summary_.value_bytes);
    if (summary_.value_bytes == 2) {
      widen<std::uint16_t>(values, out);
    } else {
      widen<std::uint32_t>(values, out);
    }
  }

  const char* bytes(Index offset, Index count) const {
    if (const char* data = file_.read(offset, count)) return data;
    std::error_code error;
    std::filesystem::remove(path_, error);
    fail("the cache entry {} is damaged; {} run again to tokenize its files afresh", path_.string(),
         error ? "remove it, and" : "it has been removed, so");
  }

  std::filesystem::path path_;
  CheckedFile file_;
  Summary summary_;
  IndexWarmer warmer_{path_, summary_.bounds_start(), summary_.embedded_start() - summary_.bounds_start()};
};

}  // namespace

void Spool::append(std::string_view bytes) {
  buffer_ += bytes;
  if (std::ssize(buffer_) < spool_bytes) return;
  file_.write(written_, buffer_);
  written_ += std::ssize(buffer_);
  buffer_.clear();
}

void Spool::copy_to(CheckedWriter& out) const {
  std::string piece;
  for (Index at = 0; at < written_; at += spool_bytes) {
    piece.resize(spool_bytes);
    piece.resize(file_.read(at, piece));
    out.append(piece);
  }
  out.append(buffer_);
}

TokenFileWriter::TokenFileWriter(const File& file, Index vocabulary)
    : out_(file),
      value_bytes_(vocabulary <= std::numeric_limits<std::uint16_t>::max() ? 2 : 4),
      document_hash_(XXH3_createState(), XXH3_freeState),
      bounds_(file.path()),
      embedded_(file.path()) {
  bounds_.append(std::string(bound_bytes, '\0'));
  if (!document_hash_) throw std::bad_alloc();
  XXH3_64bits_reset(document_hash_.get());
}

// A document may span batches, so its hash stays open until its end.
void TokenFileWriter::digest(const RecordBatch& batch) {
  Index first = 0;
  const auto hash_up_to = [&](Index end) {
    XXH3_64bits_update(document_hash_.get(), batch.values.data() + first,
                       (end - first) * sizeof(std::int32_t));
    first = end;
  };
  for (const RecordBatch::End& end : batch.ends) {
    hash_up_to(end.values);
    const std::uint64_t hash = XXH3_64bits_digest(document_hash_.get());
    content_.add_document(end.labelled ? ~hash : hash);
    XXH3_64bits_reset(document_hash_.get());
  }
  hash_up_to(std::ssize(batch.values));
}

void TokenFileWriter::append(const RecordBatch& batch) {
  digest(batch);
  if (value_bytes_ == 2) {
    narrowed_.assign(batch.values.begin(), batch.values.end());
    out_.append(bytes_of(narrowed_.data(), narrowed_.size()));
  } else {
    out_.append(bytes_of(batch.values.data(), batch.values.size()));
  }
  for (const RecordBatch::End& end : batch.ends) {
    const Index bound = 2 * (values_ + end.values) + (end.labelled ? 1 : 0);
    bounds_.append(bytes_of(&bound));
  }
  for (ImageReference reference : parse_references(batch.images)) {
    reference.numbers.document += tally_.documents;
    reference.numbers.embedded_at += embedded_.size();
    append_reference(reference, images_);
  }
  embedded_.append(batch.embedded);
  measured_ += batch.measured;
  values_ += std::ssize(batch.values);
  tally_ += batch.tally;
}

void TokenFileWriter::finish(std::uint64_t stamp) {
  bounds_.copy_to(out_);
  embedded_.copy_to(out_);
  out_.append(images_);
  out_.append(measured_);
  const Summary summary{
      stamp,  value_bytes_, values_, embedded_.size(), std::ssize(images_), std::ssize(measured_),
      tally_, content_};
  out_.append(bytes_of(&summary));
  out_.finish();
}

std::optional<Shard> open_token_file(const std::filesystem::path& path, std::uint64_t stamp,
                                     CheckBudget& budget) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return std::nullopt;
  CheckedFile file(path);
  const Index body = file.size() - static_cast<Index>(sizeof(Summary));
  const char* tail = file.read(body, sizeof(Summary));
  if (tail == nullptr) return std::nullopt;
  const auto summary = load<Summary>(tail);
  if (summary.stamp != stamp) return std::nullopt;
  const Index images_start = summary.embedded_start() + summary.embedded_bytes;
  if (body != images_start + summary.image_bytes + summary.measured_bytes) return std::nullopt;
  const char* images = file.read(images_start, body - images_start);
  if (images == nullptr) return std::nullopt;
  // A damaged entry must not use up the budget: it is opened again before it is replaced.
  if (CheckBudget rest = budget; rest.spend(body)) {
    if (file.read(0, body) == nullptr) return std::nullopt;
    budget = rest;
  }
  file.release();
  auto tokens = std::make_unique<TokenFile>(path, std::move(file), summary);
  EmbeddedBytes embedded = std::bind_front(&TokenFile::embedded, tokens.get());
  return Shard{std::move(tokens),
               summary.tally,
               summary.tally.targets > 0,
               std::string_view(images, summary.image_bytes),
               std::string_view(images + summary.image_bytes, summary.measured_bytes),
               std::move(embedded)};
}

}  // namespace sheaf
