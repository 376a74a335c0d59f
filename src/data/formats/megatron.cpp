#include "data/formats/megatron.hpp"

#include <algorithm>
#include <array>
#include <mutex>

#include "core/error.hpp"
#include "data/record_error.hpp"
#include "data/sources.hpp"
#include "io/file.hpp"
#include "io/index_warmer.hpp"
#include "io/lost_pages.hpp"

namespace sheaf {
namespace {

constexpr std::string_view magic{"MMIDIDX\0\0", 9};
constexpr Index header_bytes = 34;

/// Converts ids up to the first that is not in the vocabulary, and returns their number.
template <class Id>
Index convert_ids(const char* ids, Index vocabulary, std::span<std::int32_t> out) {
  for (Index i = 0; i < std::ssize(out); ++i) {
    const auto id = static_cast<double>(load<Id>(ids, i));
    if (!(id >= 0 && id < static_cast<double>(vocabulary))) return i;
    out[i] = static_cast<std::int32_t>(id);
    if (std::is_floating_point_v<Id> && out[i] != id) return i;
  }
  return std::ssize(out);
}

struct IdType {
  Index bytes;
  Index (*convert)(const char*, Index, std::span<std::int32_t>);
  std::string (*show)(const char*);
};

template <class Id>
constexpr IdType id_type{sizeof(Id), convert_ids<Id>,
                         [](const char* id) { return fmt::format("{}", +load<Id>(id)); }};

/// By the index's code, from 1.
constexpr std::array id_types{id_type<std::uint8_t>, id_type<std::int8_t>,  id_type<std::int16_t>,
                              id_type<std::int32_t>, id_type<std::int64_t>, id_type<double>,
                              id_type<float>,        id_type<std::uint16_t>};

/// The two mapped files of a set, which another program may change while they are read.
class SetFiles {
 public:
  explicit SetFiles(const std::filesystem::path& index)
      : sources_{Source{index, state_of(index)},
                 Source{megatron_ids_of(index), state_of(megatron_ids_of(index))}},
        mappings_{Mapping(sources_[0].path), Mapping(sources_[1].path)} {}

  const Mapping& index() const { return mappings_[0]; }
  const Mapping& ids() const { return mappings_[1]; }

  /// Every access to the mappings goes through this. A fault that a change has caused is reported as that.
  template <class Read>
  void reading(const Read& read) const {
    try {
      const LostPageGuard guard(mappings_, is_lost_);
      read();
    } catch (const InputError&) {
      compare_states();
      throw;
    }
    if (is_lost_) compare_states();
    if (!is_read_) is_read_ = true;
  }

  /// Asking the file system after each document would cost more than reading it.
  void check_unchanged() const {
    const std::lock_guard lock(mutex_);
    if (!is_read_.exchange(false) && !is_lost_) return;
    try {
      compare_states();
    } catch (const InputError&) {
      is_lost_ = true;
      throw;
    }
  }

 private:
  void compare_states() const {
    for (const Source& file : sources_) {
      std::error_code ignored;
      if (std::filesystem::exists(file.path, ignored) && state_of(file.path) == file.state) continue;
      reject_input("{} has changed while it was in use; restore it to continue the run", file.path.string());
    }
    if (is_lost_) reject_input("{} or its .bin can no longer be read", sources_[0].path.string());
  }

  std::array<Source, 2> sources_;
  std::array<Mapping, 2> mappings_;
  mutable std::mutex mutex_;
  mutable std::atomic<bool> is_read_ = false;  ///< since the last check
  mutable std::atomic<bool> is_lost_ = false;
};

class MegatronCorpus final : public Corpus {
 public:
  MegatronCorpus(const std::filesystem::path& index, Index vocabulary)
      : index_path_(index), ids_path_(megatron_ids_of(index)), files_(index), vocabulary_(vocabulary) {
    files_.reading([this] {
      read_header();
      if (boundary(0) != 0 || boundary(documents_) != sequences_) {
        reject_index(fmt::format("its documents span sequences {} to {}, not 0 to {}", boundary(0),
                                 boundary(documents_), sequences_));
      }
      if (start_of(0) != 0) reject_index("its first sequence does not start at byte 0");
      const Index end = sequences_ == 0 ? 0 : end_of(sequences_ - 1);
      if (end != ids_.size()) reject_size(end);
    });
  }

  Index documents() const override { return documents_; }
  Index tokens() const { return ids_.size() / type_.bytes; }
  Index bytes() const { return index_.size() + ids_.size(); }

  void release() const {
    index_.release();
    ids_.release();
  }

  void check_unchanged() const override { files_.check_unchanged(); }

  Index length(Index document) const override {
    Index length = 0;
    files_.reading([&] { length = locate(document).length; });
    return length;
  }

  void read(Index document, Index offset, std::span<std::int32_t> tokens,
            std::span<std::int32_t> targets) const override {
    files_.reading([&] {
      const Extent extent = locate(document);
      if (offset == 0) check_sequences(document);
      if (tokens.empty()) return;
      const Index count = std::ssize(tokens);
      if (offset + count > extent.length)
        reject_index(fmt::format("document {} has become shorter", document));
      read_ids(document, extent, offset, tokens);
      std::copy(tokens.begin() + 1, tokens.end(), targets.begin());
      targets[count - 1] = no_target;
      if (offset + count < extent.length)
        read_ids(document, extent, offset + count, targets.subspan(count - 1, 1));
    });
  }

  /// Checks a document's entries in the index, and its first ids up to `most`.
  void check(Index document, Index most) const {
    files_.reading([&] {
      const Extent extent = locate(document);
      check_sequences(document);
      std::array<std::int32_t, 1024> ids;
      const Index end = std::min(extent.length, most);
      for (Index at = 0; at < end; at += std::ssize(ids)) {
        read_ids(document, extent, at, std::span(ids).first(std::min(end - at, std::ssize(ids))));
      }
    });
  }

 private:
  struct Extent {
    Index start;  ///< in bytes
    Index length;
  };

  [[noreturn]] void reject_index(std::string_view why) const {
    reject_input("{} is not a valid Megatron index: {}", index_path_.string(), why);
  }

  [[noreturn]] void reject_size(Index needed) const {
    reject_input("{} has {} bytes, but {} describes {}; one is cut short, or they do not belong together",
                 ids_path_.string(), ids_.size(), index_path_.filename().string(), needed);
  }

  void read_header() {
    const char* header = index_.data();
    if (index_.size() < header_bytes) reject_index("it is shorter than a header");
    if (std::string_view(header, magic.size()) != magic) reject_index("it does not start with MMIDIDX");
    const auto version = load<std::uint64_t>(header + 9);
    if (version != 1) reject_index(fmt::format("its version is {}, not 1", version));
    const std::size_t code = load<std::uint8_t>(header + 17);
    if (code < 1 || code > id_types.size()) reject_index(fmt::format("its type code {} is not 1 to 8", code));
    type_ = id_types[code - 1];

    const auto sequences = load<std::uint64_t>(header + 18);
    const auto boundaries = load<std::uint64_t>(header + 26);
    const auto size = static_cast<std::uint64_t>(index_.size());
    const std::uint64_t plain_size = header_bytes + 12 * sequences + 8 * boundaries;
    if (sequences > size || boundaries > size || boundaries == 0 ||
        (size != plain_size && size != plain_size + sequences)) {
      reject_index(fmt::format("its {} bytes do not fit {} sequences and {} document boundaries", size,
                               sequences, boundaries));
    }
    sequences_ = static_cast<Index>(sequences);
    documents_ = static_cast<Index>(boundaries) - 1;
    lengths_ = header + header_bytes;
    starts_ = lengths_ + 4 * sequences_;
    boundaries_ = starts_ + 8 * sequences_;
    if (size != plain_size) modes_ = header + plain_size;
  }

  Index boundary(Index document) const { return load<Index>(boundaries_, document); }

  /// In bytes. One past the last sequence, the file ends.
  Index start_of(Index sequence) const {
    if (sequence == sequences_) return sequence == 0 ? 0 : ids_.size();
    const auto start = load<Index>(starts_, sequence);
    if (start < 0 || start % type_.bytes != 0) {
      reject_index(fmt::format("sequence {} starts at byte {}", sequence, start));
    }
    if (start > ids_.size()) reject_size(start);
    return start;
  }

  Index end_of(Index sequence) const {
    const Index length = load<std::int32_t>(lengths_, sequence);
    if (length < 0) reject_index(fmt::format("sequence {} has length {}", sequence, length));
    return start_of(sequence) + length * type_.bytes;
  }

  Extent locate(Index document) const {
    warmer_.count_lookup();
    const Index first = boundary(document);
    const Index last = boundary(document + 1);
    if (first < 0 || first > last || last > sequences_) {
      reject_index(
          fmt::format("document {} spans sequences {} to {} of {}", document, first, last, sequences_));
    }
    const Index start = start_of(first);
    const Index end = start_of(last);
    if (end < start) reject_index(fmt::format("document {} ends before it starts", document));
    return {start, (end - start) / type_.bytes};
  }

  /// Apart from `locate`, so that reading a long document in parts stays linear.
  void check_sequences(Index document) const {
    for (Index sequence = boundary(document); sequence < boundary(document + 1); ++sequence) {
      if (end_of(sequence) != start_of(sequence + 1)) {
        reject_index(fmt::format("sequence {} does not end where the next starts", sequence));
      }
      if (modes_ != nullptr && modes_[sequence] != 0) {
        throw RecordError(
            fmt::format("{}: document {} holds a sequence that is not text (mode {}), which is not supported",
                        index_path_.string(), document, +modes_[sequence]));
      }
    }
  }

  void read_ids(Index document, const Extent& extent, Index offset, std::span<std::int32_t> out) const {
    const char* ids = ids_.data() + extent.start + offset * type_.bytes;
    const Index good = type_.convert(ids, vocabulary_, out);
    if (good == std::ssize(out)) return;
    throw RecordError(fmt::format(
        "{}: document {}: token id {} at position {} is outside the model's vocabulary of {}; was it made "
        "with another tokenizer?",
        ids_path_.string(), document, type_.show(ids + good * type_.bytes), offset + good, vocabulary_));
  }

  std::filesystem::path index_path_;
  std::filesystem::path ids_path_;
  SetFiles files_;
  const Mapping& index_ = files_.index();
  const Mapping& ids_ = files_.ids();
  IndexWarmer warmer_{index_path_, 0, index_.size()};
  Index vocabulary_;
  IdType type_{};
  Index sequences_ = 0;
  Index documents_ = 0;
  const char* lengths_ = nullptr;
  const char* starts_ = nullptr;
  const char* boundaries_ = nullptr;
  const char* modes_ = nullptr;
};

}  // namespace

std::unique_ptr<Corpus> map_megatron(const std::filesystem::path& index, Index vocabulary) {
  return std::make_unique<MegatronCorpus>(index, vocabulary);
}

Shard open_megatron(const std::filesystem::path& index, Index vocabulary, CheckBudget& budget) {
  auto corpus = std::make_unique<MegatronCorpus>(index, vocabulary);
  const Index documents = corpus->documents();
  if (budget.spend(corpus->bytes())) {
    for (Index document = 0; document < documents; ++document) corpus->check(document, corpus->tokens());
  } else if (documents > 0) {
    corpus->check(0, 1024);  // enough to show most data made for another model
  }
  Shard shard;
  shard.tally.documents = documents;
  shard.tally.tokens = corpus->tokens();
  for (Index document = 0; document < documents && !shard.has_target; ++document) {
    shard.has_target = corpus->length(document) > 1;
  }
  corpus->release();
  shard.corpus = std::move(corpus);
  return shard;
}

}  // namespace sheaf
