#include "tools/bench/output.hpp"

#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "core/error.hpp"
#include "io/durable.hpp"
#include "tools/bench/chart.hpp"
#include "tools/bench/projection.hpp"
#include "tools/bench/tables.hpp"

namespace sheaf {
namespace {

namespace fs = std::filesystem;

bool is_chart(const fs::path& path) {
  std::string start(chart_start.size(), '\0');
  std::ifstream(path).read(start.data(), std::ssize(start));
  return start == chart_start;
}

void prepare_file(const char* option, const fs::path& path, bool (*is_own)(const fs::path&)) {
  if (path.empty()) return;
  if (!path.has_filename() ||
      (fs::exists(path) && !(fs::is_regular_file(path) && (fs::is_empty(path) || is_own(path))))) {
    reject_input("{} {}: this is not an earlier result of that option, and stays as it is; name a new file",
                 option, path.string());
  }
  const fs::path folder = fs::absolute(path).parent_path();
  make_folders(folder);
  if (::access(folder.c_str(), W_OK) != 0) report_unwritable(path);
}

/// An earlier result stays whole until the new one is.
void replace(const fs::path& path, const std::string& content) {
  const fs::path target = fs::weakly_canonical(fs::absolute(path));
  const fs::path draft = fmt::format("{}.{}.partial", target.string(), ::getpid());
  write_durably(draft, content);
  rename_durably(draft, target);
}

/// Whether their rows would look alike, as do those from before and after a change.
bool are_alike(const BenchRecord& a, const BenchRecord& b) {
  const auto is_same = [](const BenchRun& x, const BenchRun& y) {
    return x.backend == y.backend && x.precision == y.precision;
  };
  return a.name == b.name && a.deck == b.deck &&
         std::ranges::find_first_of(a.runs, b.runs, is_same) != a.runs.end();
}

}  // namespace

void BenchFiles::prepare() const {
  if (!json.empty() && !chart.empty() &&
      fs::weakly_canonical(fs::absolute(json)) == fs::weakly_canonical(fs::absolute(chart)))
    reject_input("--json and --chart both name {}; give each its own file", json.string());
  if (chart.has_extension() && ::strcasecmp(chart.extension().c_str(), ".svg") != 0)
    reject_input("--chart {}: the chart is SVG, so give it a name that ends in .svg", chart.string());
  prepare_file("--json", json,
               [](const fs::path& it) { return is_bench_file(it) || is_projection_file(it); });
  prepare_file("--chart", chart, is_chart);
}

void BenchFiles::write_json(const std::string& text) const {
  if (!json.empty()) replace(json, text);
}

void report_bench(std::span<const BenchRecord> records, const BenchFiles& files, const Log& print) {
  const std::vector<Comparison> comparisons = compare(records);
  if (!files.json.empty()) replace(files.json, bench_json(records.front()));
  if (!files.chart.empty()) replace(files.chart, bench_chart(comparisons));
  for (const Comparison& comparison : comparisons) print_comparison(comparison, print);
  check_agreement(comparisons);
}

void merge_bench_files(std::span<const std::string> paths, const fs::path& chart, const Log& print) {
  const BenchFiles files{.chart = chart};
  std::vector<BenchRecord> records;
  for (const std::string& path : paths) records.push_back(read_bench_file(path));
  const std::vector<BenchRecord> as_saved = records;
  for (std::size_t i = 0; i < records.size(); ++i) {
    const auto is_alike = [&](const BenchRecord& other) { return are_alike(as_saved[i], other); };
    if (std::ranges::count_if(as_saved, is_alike) > 1) records[i].name = paths[i] + ": " + records[i].name;
  }
  files.prepare();
  print_machines(records, print);
  report_bench(records, files, print);
}

}  // namespace sheaf
