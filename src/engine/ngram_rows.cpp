#include "engine/ngram_rows.hpp"

#include <cstring>

#include "io/ordered_workers.hpp"
#include "kernels/rows.hpp"

namespace sheaf {

StagedNgrams::StagedNgrams(const RankState& rank)
    : rank_(rank),
      block_(rank.mesh().device().allocate_staging(
          "Ngrams::staging",
          rank.shape.microbatches * bytes_of(rank.buffers.in_flight.front().ngram_values))) {}

Matrix StagedNgrams::rows_of(Index microbatch) const {
  Matrix rows = rank_.buffers.in_flight.front().ngram_values;
  rows.data = static_cast<std::byte*>(block_.get()) + microbatch * bytes_of(rows);
  return rows;
}

void StagedNgrams::read_head(const HostMicrobatch& mb, const NgramSpec& table, Index head,
                             const TensorBlockReader& read, const Matrix& rows) const {
  const Index size = table.head_size;
  const std::int32_t* const ids =
      &mb.rows[(HostMicrobatch::first_ngram(rank_.shape.microbatch) + 2 * (table.first_head + head)) *
               mb.length];
  std::vector<float> values(size);
  // In the table's order, so that an n-gram that repeats is read once.
  for (Index last = -1; const Index row : std::span(ids + mb.length, mb.length)) {
    if (row < 0) break;
    if (std::exchange(last, ids[row]) != ids[row]) read({last * size, 1, size, size}, values.data());
    void* const to = rows.row_range(row, 1).col_range((table.first_head + head) * size, size).data;
    with_scalar(rows.type, [&]<class T>(T) {
      std::ranges::transform(values, static_cast<T*>(to), [](float value) { return T(value); });
    });
  }
}

void StagedNgrams::fill(const Batch& batch) const {
  if (rank_.tables_in_files.empty()) return;
  std::vector<Job> jobs;
  for (Index index = 0; const HostMicrobatch& mb : batch.microbatches) {
    const Matrix rows = rows_of(index++);
    std::memset(rows.data, 0, bytes_of(rows));
    for (const auto& entry : rank_.tables_in_files) {
      const auto& table = std::get<NgramSpec>(rank_.model.context.spec.layer(entry.first).front());
      for (Index head = 0; head < std::ssize(table.heads); ++head) {
        jobs.emplace_back([&, head, rows](int /*thread*/) -> Delivery {
          read_head(mb, table, head, entry.second.read, rows);
          return [] {};
        });
      }
    }
  }
  std::size_t next = 0;
  run_in_order(reading_threads, [&](int /*thread*/) { return next < jobs.size() ? jobs[next++] : Job(); });
  for (const auto& [layer, table] : rank_.tables_in_files) table.require_unchanged();
}

void StagedNgrams::enqueue(const Microbatch& mb, Index index) const {
  const IndexRange layers = rank_.mesh().layers_of(mb.stage);
  if (std::ranges::any_of(rank_.tables_in_files,
                          [&](const auto& entry) { return layers.contains(entry.first); }))
    rank_.mesh().device().copy_staged(mb.ngram_values.data, rows_of(index).data, bytes_of(mb.ngram_values));
}

}  // namespace sheaf
