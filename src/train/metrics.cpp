#include "train/metrics.hpp"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <system_error>

#include "checkpoint/durable.hpp"
#include "core/error.hpp"

namespace sheaf {
namespace {

std::string number(double value) { return std::isfinite(value) ? fmt::format("{}", value) : "null"; }

std::string format_duration(double seconds) {
  const auto whole = static_cast<Index>(std::clamp(seconds + 0.5, 0.0, 1e12));
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

struct Lines {
  std::uintmax_t bytes = 0;
  Index last_step = -1;
};

/// The whole lines at the start of a file, up to that of `step`.
Lines lines_up_to(const std::filesystem::path& path, Index step) {
  constexpr std::string_view start = R"({"step": )";
  Lines lines;
  if (std::error_code error; !std::filesystem::is_regular_file(path, error)) return lines;
  std::ifstream stream(path);
  for (std::string line; std::getline(stream, line) && !stream.eof(); lines.bytes += line.size() + 1) {
    if (!line.starts_with(start)) continue;
    const Index found = std::strtoll(line.c_str() + start.size(), nullptr, 10);
    if (found > step) break;
    lines.last_step = found;
  }
  if (stream.bad() || !stream.is_open())
    fail("cannot read {}: {}", path.string(), std::generic_category().message(errno));
  return lines;
}

}  // namespace

double StepMetrics::expert_load() const { return expert_loads.empty() ? 0 : std::ranges::max(expert_loads); }

std::string to_json(const StepMetrics& m) {
  return fmt::format(
      R"({{"step": {}, "loss": {}, "aux_loss": {}, "grad_norm": {}, "lr": {}, "tokens": {}, "targets": {}, )"
      R"("fill": {}, "step_ms": {}, "tokens_per_s": {}, "tflops": {}{}{}}})",
      m.step, number(m.loss), number(m.aux_loss), number(m.grad_norm), number(m.lr), m.tokens, m.targets,
      number(m.fill), number(m.milliseconds()), number(m.tokens_per_second()), number(m.teraflops()),
      m.mtp_loss ? R"(, "mtp_loss": )" + number(*m.mtp_loss) : "", m.skipped ? R"(, "skipped": true)" : "");
}

std::string to_json(const EvalMetrics& m) {
  return fmt::format(R"({{"loss": {}, "targets": {}}})", number(m.loss), m.targets);
}

std::string to_json(const EvalMetrics& metrics, Index step) {
  return fmt::format(R"({{"step": {}, {})", step, to_json(metrics).substr(1));
}

void keep_earlier(const std::filesystem::path& path, const Log& log) {
  std::filesystem::path kept;
  for (int n = 1; kept.empty() || std::filesystem::exists(kept); ++n)
    kept = std::filesystem::path(path).replace_extension(fmt::format(".{}{}", n, path.extension().string()));
  rename_durably(path, kept);
  log(fmt::format("an earlier run's {} is now {}", path.filename().string(), kept.string()));
}

LineFile::LineFile(std::filesystem::path path, Index step, const Log& log) : path_(std::move(path)) {
  try {
    const bool has_lines = std::filesystem::is_regular_file(path_) && !std::filesystem::is_empty(path_);
    if (has_lines && step > 0) {
      std::filesystem::resize_file(path_, lines_up_to(path_, step).bytes);
    } else if (has_lines) {
      keep_earlier(path_, log);
    }
  } catch (const std::filesystem::filesystem_error& error) {
    report_unwritable(path_, error.code());
  }
  stream_.open(path_, std::ios::app);
  if (!stream_) report_unwritable(path_);
}

bool LineFile::has_line(const std::filesystem::path& path, Index step) {
  return lines_up_to(path, step).last_step == step;
}

void LineFile::append(const std::string& line) {
  if (!(stream_ << line << '\n' << std::flush)) report_unwritable(path_);
}

void ProgressLines::add(const StepMetrics& m) {
  elapsed_ += m.seconds;
  redone_ += m.redone ? 1 : 0;
  window_.seconds += m.seconds;
  window_.tokens += static_cast<double>(m.tokens);
  window_.flops += m.flops;
  if (std::isfinite(m.loss)) {
    window_.loss += m.loss * static_cast<double>(m.targets);
    window_.targets += static_cast<double>(m.targets);
  }
  if (++steps_ > 1 && m.progress < 1 && window_.seconds < std::clamp(elapsed_ / 20, 3.0, 60.0)) return;

  const double left = (1 - m.progress) / (m.progress - logged_progress_) * window_.seconds;
  log_(fmt::format(
      "step {:>6} {:3.0f}%  loss {}  grad norm {:<7.3g}  lr {:.2e}  {:.0f} tokens/s  {:.3g} TFLOP/s  {} "
      "left{}",
      m.step, std::floor(100 * m.progress),
      window_.targets > 0 ? fmt::format("{:.4f}", window_.loss / window_.targets) : "none", m.grad_norm, m.lr,
      window_.tokens / window_.seconds, window_.flops / window_.seconds * 1e-12, format_duration(left),
      redone_ > 0 ? fmt::format("  {:.1f}% of steps redone",
                                100 * static_cast<double>(redone_) / static_cast<double>(steps_))
                  : ""));
  window_ = {};
  logged_progress_ = m.progress;
}

}  // namespace sheaf
