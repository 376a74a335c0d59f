#include "tools/bench/tables.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "report/text.hpp"

namespace sheaf {
namespace {

using Cells = std::vector<std::string>;

/// The first row is the heading. The first `text_columns` are aligned left, and the others right.
void print_table(std::vector<Cells> rows, std::size_t text_columns, const Log& print) {
  std::vector<std::size_t> widths(rows.front().size(), 3);
  for (Cells& row : rows) {
    row.resize(widths.size());
    for (std::size_t i = 0; i < row.size(); ++i) {
      row[i] = table_text(row[i]);
      widths[i] = std::max(widths[i], terminal_columns(row[i]));
    }
  }
  Cells rule;
  for (std::size_t i = 0; i < widths.size(); ++i)
    rule.push_back(std::string(widths[i] - 1, '-') + (i < text_columns ? '-' : ':'));
  rows.insert(rows.begin() + 1, rule);
  for (Cells& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i)
      row[i].insert(i < text_columns ? row[i].size() : 0, widths[i] - terminal_columns(row[i]), ' ');
    print(fmt::format("| {} |", fmt::join(row, " | ")));
  }
}

void print_paragraph(const std::string& text, const Log& print) { print('\n' + table_text(text) + '\n'); }

Cells operator+(Cells first, const Cells& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

std::string milliseconds(double ms) { return fmt::format("{:.2f}", ms); }

Cells speed_heading() { return {"ms/step", "tokens/s", "TFLOP/s"}; }

Cells speed_of(const StepTime& step) {
  return {milliseconds(step.ms), fmt::format("{:.0f}", step.tokens_per_s),
          fmt::format("{:.4g}", step.tflops)};
}

void print_steps(const Comparison::Entry& entry, const Log& print) {
  const BenchRun& run = entry.run;
  print_paragraph(
      fmt::format(
          "{}: means over steps {} to {}, packs {:.1f}% full, {} of {} blocks recomputed{}", entry.name(),
          run.timed.first, run.timed.last, 100 * run.fill, run.recomputed_blocks, run.blocks,
          run.expert_load > 0 ? fmt::format(", busiest expert {:.2f} × the mean", run.expert_load) : ""),
      print);
  std::vector<Cells> rows{Cells{""} + speed_heading()};
  if (run.steps.size() > 1) rows.front() = rows.front() + Cells{"time vs eager", "loss vs eager"};
  const StepTime& base = run.steps.at(run.baseline);
  for (const StepTime& step : run.steps) {
    rows.push_back(Cells{step.name} + speed_of(step) +
                   Cells{fmt::format("{:+.1f}%", 100 * (step.ms / base.ms - 1)),
                         fmt::format("{:.1e}", difference(step, base, kept_losses).loss)});
  }
  print_table(rows, 1, print);
}

void print_parts(const BenchRun& run, const Log& print) {
  print_paragraph(
      fmt::format(
          "Parts of eager steps {} to {}. The floors assume {:.4g} TFLOP/s{} and {:.4g} GB/s, as just "
          "measured.",
          run.profiled.first, run.profiled.last, run.peak_tflops,
          run.peak_fp8_tflops > 0 ? fmt::format(" in bf16, {:.4g} in fp8,", run.peak_fp8_tflops) : "",
          run.copy_gb_per_s),
      print);
  std::vector<Cells> rows{{"", "ms/step", "share", "floor, ms", "bound by", "floor / time"}};
  for (std::size_t stage = 0; !run.parts.empty() && stage < run.parts.front().stage_ms.size(); ++stage)
    rows.front().push_back(fmt::format("stage {}, ms", stage));
  for (const PartTime& part : run.parts) {
    rows.push_back({part.name, milliseconds(part.ms), fmt::format("{:.1f}%", 100 * part.ms / run.parts_ms()),
                    milliseconds(part.floor_ms), part.bound_by,
                    fmt::format("{:.0f}%", 100 * part.floor_ms / part.ms)});
    for (const double ms : part.stage_ms) rows.back().push_back(milliseconds(ms));
  }
  print_table(rows, 1, print);
}

void print_all_steps(const Comparison& comparison, const Log& print) {
  const Comparison::Entry& reference = comparison.reference();
  print_paragraph(
      fmt::format("{}: means over steps {} to {}. The last three columns compare with {}.{}",
                  comparison.title, reference.run.timed.first, reference.run.timed.last, reference.name(),
                  comparison.distinction.empty() ? "" : ' ' + comparison.distinction + '.'),
      print);
  const double base_ms = reference.run.steps.at(reference.run.baseline).ms;
  std::vector<Cells> rows{Cells{"machine", "backend", "precision", "graphs"} + speed_heading() +
                          Cells{"speed", "loss", "grad norm"}};
  for (const auto& [record, run] : comparison.entries) {
    for (const StepTime& step : run.steps) {
      const Difference found = comparison.from_reference(step);
      rows.push_back(Cells{record.name, run.backend, run.precision, step.name} + speed_of(step) +
                     Cells{fmt::format("{:.2f} ×", base_ms / step.ms), fmt::format("{:.1e}", found.loss),
                           fmt::format("{:.1e}", found.grad_norm)});
    }
  }
  print_table(rows, 4, print);
}

void print_all_parts(const Comparison& comparison, const Log& print) {
  print_paragraph("Parts of an eager step, in ms.", print);
  std::vector<Cells> rows{{""}};
  for (const Comparison::Entry& entry : comparison.entries) {
    rows.front().push_back(entry.name());
    for (const PartTime& part : entry.run.parts) {
      auto row =
          std::find_if(rows.begin() + 1, rows.end(), [&](const Cells& it) { return it[0] == part.name; });
      if (row == rows.end()) row = rows.insert(row, Cells{part.name});
      row->resize(rows.front().size());
      row->back() = milliseconds(part.ms);
    }
  }
  print_table(rows, 1, print);
}

}  // namespace

void print_run(const Comparison::Entry& entry, const Log& print) {
  print_steps(entry, print);
  print_parts(entry.run, print);
}

void print_comparison(const Comparison& comparison, const Log& print) {
  print_all_steps(comparison, print);
  print_all_parts(comparison, print);
}

void print_machines(std::span<const BenchRecord> records, const Log& print) {
  std::vector<Cells> rows{{"machine", "device", "processor", "layout", "versions"}};
  for (const BenchRecord& record : records) {
    const Machine& machine = record.machine;
    Cells versions;
    for (const Version& version : machine.versions) versions.push_back(version.name + ": " + version.number);
    const Cells row{record.name, machine.device, machine.processor, record.layout,
                    fmt::format("{}", fmt::join(versions, ", "))};
    if (std::ranges::find(rows, row) == rows.end()) rows.push_back(row);
  }
  print("");
  print_table(rows, rows.front().size(), print);
}

}  // namespace sheaf
