#include "data/ingest.hpp"

#include "data/pipeline.hpp"

namespace sheaf {
namespace {

/// A compressed file may unpack to any size.
bool is_small(const Source& file) { return file.state.size <= block_bytes && !is_compressed(file.path); }

/// How many of the first `files` make one job together; 0 if the first needs several jobs.
std::size_t small_files(std::span<const Source> files) {
  constexpr Index cost_of_opening = 4096;
  std::size_t count = 0;
  for (Index cost = 0; count < files.size() && is_small(files[count]) && cost < block_bytes;) {
    cost += files[count++].state.size + cost_of_opening;
  }
  return count;
}

Delivery deliver(RecordBatch batch, Index bytes, const Ingest::Sink& sink) {
  return [batch = std::move(batch), bytes, &sink] { sink(batch, bytes); };
}

}  // namespace

std::optional<InputBlock> Ingest::Worker::next_block(BlockReader& reader) {
  return reader.next([this](std::string_view block, std::size_t from) { return text.find_cut(block, from); });
}

void Ingest::Worker::append(InputBlock& block, RecordBatch& batch) {
  if (block.first && block.last && block.text.empty()) {
    ++batch.tally.empty_files;
  } else if (block.format != Format::text) {
    (block.format == Format::jsonl ? batch.tally.jsonl_files : batch.tally.array_files) +=
        block.first ? 1 : 0;
    jsonl.append(block, batch);
  } else {
    batch.tally.text_files += block.first ? 1 : 0;
    text.append_plain(block, batch);
  }
}

Ingest::Ingest(const Deck& deck) : tokenizer_(deck) {
  for (int cores = usable_cores(); cores > 0; --cores) workers_.emplace_back(tokenizer_);
}

// A large or compressed file is read by one thread at a time. Small files are
// opened inside the jobs, so that their latencies overlap.
void Ingest::run(std::span<const Source> files, const Sink& sink) {
  const auto whole_files = [&](std::span<const Source> some) -> Job {
    return [this, some, &sink](int thread) {
      Worker& worker = workers_[thread];
      RecordBatch batch;
      Index bytes = 0;
      for (const Source& file : some) {
        BlockReader reader(file);
        while (auto block = worker.next_block(reader)) worker.append(*block, batch);
        bytes += file.state.size;
      }
      return deliver(std::move(batch), bytes, sink);
    };
  };
  const auto one_block = [&](InputBlock block, Index bytes) -> Job {
    return [this, block = std::move(block), bytes, &sink](int thread) mutable {
      RecordBatch batch;
      workers_[thread].append(block, batch);
      return deliver(std::move(batch), bytes, sink);
    };
  };

  std::optional<BlockReader> large;
  run_in_order(static_cast<int>(workers_.size()), [&](int thread) -> Job {
    while (true) {
      if (large) {
        const Index before = large->bytes_read();
        if (auto block = workers_[thread].next_block(*large)) {
          return one_block(std::move(*block), large->bytes_read() - before);
        }
        large.reset();
      }
      if (files.empty()) return {};
      const std::span<const Source> small = files.first(small_files(files));
      if (small.empty()) large.emplace(files.front());
      files = files.subspan(std::max<std::size_t>(small.size(), 1));
      if (!small.empty()) return whole_files(small);
    }
  });
}

}  // namespace sheaf
