#include <algorithm>
#include <ranges>

#include "core/error.hpp"
#include "report/text.hpp"
#include "tools/plan/report.hpp"

namespace sheaf {
namespace {

using Row = std::vector<std::string>;

/// The cells are ASCII, and stand to the right.
void print_table(const std::vector<Row>& rows, const Log& out) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const Row& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) line += fmt::format("  {:>{}}", row[i], widths[i]);
    out(line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

std::string percent(double share) { return fmt::format("{:.1f}%", 100 * share); }

Index rows_in(std::span<const Stretch> stretches) {
  Index rows = 0;
  for (const Stretch& stretch : stretches) rows += stretch.rows;
  return rows;
}

void print_sources(const PlanReport& report, const Log& out) {
  if (report.sources.empty()) return;
  out("\nSources");
  for (const PlanReport::Source& source : report.sources) {
    out(fmt::format("  {}: {} tokens in {} document{}, {} of an epoch", printable(source.name), source.tokens,
                    source.documents, source.documents == 1 ? "" : "s", percent(source.share)));
    out("    " + in_quotes(source.sample));
  }
}

void print_length(const PlanReport& report, const Log& out) {
  if (!report.length) {
    out(fmt::format("\nLength: known once the run has its checkpoint of step {}", report.phase_after));
    return;
  }
  const auto& [steps, tokens, targets, counted] = *report.length;
  out(fmt::format("\nLength: {} step{}{}, with {} tokens and {} targets{}", steps, steps == 1 ? "" : "s",
                  report.phase_after > 0 ? fmt::format(" after step {}", report.phase_after) : "", tokens,
                  targets, counted < steps ? fmt::format(", as estimated from the first {}", counted) : ""));
}

void print_packs(const PlanReport& report, const Log& out) {
  constexpr Index columns = 64;
  constexpr std::size_t most_shards = 16;
  out(fmt::format("\nPacks: {} full, over the first {}", percent(report.fill), report.fill_packs));
  for (Index number = 0; const PlacedPack& pack : report.packs) {
    out(fmt::format("  {:<12} |{}| {} tokens in {} document{}", fmt::format("pack {}", ++number),
                    draw_stretches(pack.documents, report.pack_rows, columns, '.'), rows_in(pack.documents),
                    pack.documents.size(), pack.documents.size() == 1 ? "" : "s"));
    if (pack.shards.size() == 1) continue;
    for (std::size_t rank = 0; rank < std::min(pack.shards.size(), most_shards); ++rank) {
      out(fmt::format("    context {:<2} |{}| {}", rank,
                      draw_stretches(pack.shards[rank], report.pack_rows, columns, ' '),
                      rows_in(pack.shards[rank])));
    }
    if (pack.shards.size() > most_shards)
      out(fmt::format("    and {} more", pack.shards.size() - most_shards));
  }
}

void print_memory(const PlanReport& report, const Log& out) {
  out(report.stages.size() > 1 ? "\nMemory of each stage's first rank" : "\nMemory of a rank");
  std::vector<Row> rows{{"rank"}};
  rows.front().insert(rows.front().end(), owner_names.begin(), owner_names.end());
  if (report.runtime_bytes > 0) rows.front().emplace_back("runtime");
  if (report.nccl_bytes > 0) rows.front().emplace_back("NCCL");
  rows.front().emplace_back("peak");
  for (const PlanReport::Stage& stage : report.stages) {
    Row& row = rows.emplace_back(Row{std::to_string(stage.rank)});
    for (const Index bytes : stage.memory) row.push_back(format_bytes(bytes));
    if (report.runtime_bytes > 0) row.push_back(format_bytes(report.runtime_bytes));
    if (report.nccl_bytes > 0) row.push_back(format_bytes(report.nccl_bytes));
    row.push_back(format_bytes(stage.peak_bytes));
  }
  print_table(rows, out);
  const PlanReport::Stage& fullest =
      *std::ranges::max_element(report.stages, {}, &PlanReport::Stage::peak_bytes);
  if (!report.misfit.empty()) {
    out(fmt::format("  The run does not fit: {}.", report.misfit));
  } else if (report.device_bytes > 0) {
    out(fmt::format("  The run fits: rank {} takes {} of {}.", fullest.rank, format_bytes(fullest.peak_bytes),
                    format_bytes(report.device_bytes)));
  }
  const Index host = std::ranges::max(report.stages | std::views::transform(&PlanReport::Stage::host_bytes));
  if (host > 0)
    out(fmt::format("  For checkpoints, each rank takes up to {} of host memory.", format_bytes(host)));
}

void print_traffic(const PlanReport& report, const Log& out) {
  if (report.ranks == 1) return;
  out("\nSent to other ranks in the first step");
  std::vector<Row> rows{{"rank"}};
  for (const PlanReport::Stage& stage : report.stages) rows.push_back({std::to_string(stage.rank)});
  const auto add_column = [&](const char* name, const auto& bytes_of) {
    if (std::ranges::max(report.stages | std::views::transform(bytes_of)) == 0) return;
    rows.front().emplace_back(name);
    for (std::size_t i = 0; i < report.stages.size(); ++i)
      rows[i + 1].push_back(format_bytes(bytes_of(report.stages[i])));
  };
  for (std::size_t kind = 0; kind < Traffic::names.size(); ++kind)
    add_column(Traffic::names.at(kind),
               [&](const PlanReport::Stage& stage) { return stage.traffic.bytes.at(kind); });
  add_column("all", [](const PlanReport::Stage& stage) { return stage.traffic.total(); });
  print_table(rows, out);
}

void print_layouts(const PlanReport& report, const Log& out) {
  if (!report.layouts) return;
  const auto ranks = [](Index count) { return fmt::format("{} rank{}", count, count == 1 ? "" : "s"); };
  out(report.fewest_ranks
          ? fmt::format("\nThe fewest that fit: {}{}{}", ranks(*report.fewest_ranks),
                        report.fewest_overrides.empty() ? "" : ", with ", report.fewest_overrides)
          : "\nNo number of ranks fits. Try another --gpu, or a lower packing.token_budget.");
  if (report.layouts->empty()) return out(fmt::format("No layout of {} fits.", ranks(report.layout_ranks)));
  out(fmt::format("Layouts of {} that fit, the fastest first by a rough estimate",
                  ranks(report.layout_ranks)));
  std::vector<Row> rows{{"s a step", "peak", "sent", "idle", "packs_per_pass", "recompute", "overrides"}};
  std::size_t widest = 0;
  for (const FittingLayout& layout : *report.layouts) {
    rows.push_back({fmt::format("{:.3g}", layout.seconds),
                    format_bytes(layout.memory_bytes + report.runtime_bytes), format_bytes(layout.sent_bytes),
                    percent(layout.idle), std::to_string(layout.packs_per_pass),
                    layout.recompute ? "yes" : "no", layout.overrides});
    widest = std::max(widest, layout.overrides.size());
  }
  for (Row& row : rows) row.back().resize(widest, ' ');
  print_table(rows, out);
}

}  // namespace

void print_plan(const PlanReport& report, const Log& out) {
  out("A projection: nothing has run, and each rank has a device to itself.");
  for (const std::string& line : report.description) out(printable(line));
  print_sources(report, out);
  print_length(report, out);
  print_packs(report, out);
  print_memory(report, out);
  print_traffic(report, out);
  print_layouts(report, out);
}

}  // namespace sheaf
