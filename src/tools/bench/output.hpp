#pragma once

#include <span>

#include "core/log.hpp"
#include "tools/bench/record.hpp"

namespace sheaf {

/// The files that `sheaf bench` writes; empty for none.
struct BenchFiles {
  std::filesystem::path json;
  std::filesystem::path chart;

  /// Makes their folders. Throws `InputError` if one exists and is anything but an earlier result of its own
  /// kind, which no input of the same command can be, or if the chart is named as another format.
  void prepare() const;
  void write_json(const std::string& text) const;
};

/// Prints the comparisons, writes the files, and only then throws if the runs disagree.
void report_bench(std::span<const BenchRecord> records, const BenchFiles& files, const Log& print);

/// The same for saved records.
void merge_bench_files(std::span<const std::string> paths, const std::filesystem::path& chart,
                       const Log& print);

}  // namespace sheaf
