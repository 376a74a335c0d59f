#include "train/metrics.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "deck/settings.hpp"

namespace sheaf {
namespace {

std::string number(double value) { return std::isfinite(value) ? fmt::format("{}", value) : "null"; }

std::string format_duration(double seconds) {
  const auto whole = static_cast<Index>(std::clamp(seconds + 0.5, 0.0, 1e12));
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

double median(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace

double StepMetrics::expert_load() const { return expert_loads.empty() ? 0 : std::ranges::max(expert_loads); }

std::string to_json(const StepMetrics& m) {
  std::string line = fmt::format(
      R"({{"step": {}, "loss": {}, "aux_loss": {}, "grad_norm": {}, "lr": {}, "tokens": {}, "targets": {}, )"
      R"("fill": {}, "step_ms": {}, "tokens_per_s": {}, "tflops": {}, "epoch": {}, "total_tokens": {})",
      m.step, number(m.loss), number(m.aux_loss), number(m.grad_norm), number(m.lr), m.tokens, m.targets,
      number(m.fill), number(m.milliseconds()), number(m.tokens_per_second()), number(m.teraflops()), m.epoch,
      m.total_tokens);
  if (m.mtp_loss) line += R"(, "mtp_loss": )" + number(*m.mtp_loss);
  if (m.expert_load() > 0)
    line +=
        fmt::format(R"(, "expert_load": {}, "dead_experts": {})", number(m.expert_load()), m.dead_experts);
  if (m.redone) line += R"(, "redone": true)";
  return line + (m.skipped ? R"(, "skipped": true})" : "}");
}

std::string to_json(const EvalMetrics& m, std::optional<std::uint64_t> digest) {
  std::string line =
      fmt::format(R"({{"step": {}, "loss": {}, "targets": {})", m.step, number(m.loss), m.targets);
  std::vector<std::string> sets;
  for (const auto& [name, loss, targets] : m.sets)
    sets.push_back(
        fmt::format(R"({}: {{"loss": {}, "targets": {}}})", json_string(name), number(loss), targets));
  if (!sets.empty()) line += fmt::format(R"(, "sets": {{{}}})", fmt::join(sets, ", "));
  if (digest) line += fmt::format(R"(, "digest": "{:016x}")", *digest);
  return line + '}';
}

void SpikeLines::add(const StepMetrics& m) {
  constexpr std::size_t fewest_steps = 16;
  constexpr std::size_t most_steps = 64;
  constexpr double deviations = 9;  // median absolute ones; six standard deviations of normal noise
  constexpr double least_rise = 0.1;
  if (!std::isfinite(m.loss)) return;
  if (losses_.size() >= fewest_steps) {
    std::vector<double> values(losses_.begin(), losses_.end());
    const double usual = median(values);
    for (double& value : values) value = std::abs(value - usual);
    const double rise = m.loss - usual;
    if (rise <= std::max(least_rise, deviations * median(values))) {
      reported_ = 0;
    } else if (rise > 2 * reported_) {
      reported_ = rise;
      log_(
          fmt::format("step {:>6}       loss spike: {:.4f} against a median of {:.4f} in the last {} steps, "
                      "with grad norm {:.3g}; `sheaf plan --step {}` lists its records",
                      m.step, m.loss, usual, losses_.size(), m.grad_norm, m.step));
    }
  }
  losses_.push_back(m.loss);
  if (losses_.size() > most_steps) losses_.pop_front();
}

void ProgressLines::add(const StepMetrics& m) {
  elapsed_ += m.seconds;
  redone_ += m.redone ? 1 : 0;
  in_rounds_ += m.in_rounds ? 1 : 0;
  window_.seconds += m.seconds;
  window_.tokens += static_cast<double>(m.tokens);
  window_.flops += m.flops;
  if (std::isfinite(m.loss)) {
    window_.loss += m.loss * static_cast<double>(m.targets);
    window_.targets += static_cast<double>(m.targets);
  }
  if (++steps_ > 1 && m.progress < 1 && window_.seconds < std::clamp(elapsed_ / 20, 3.0, 60.0)) return;

  const auto percent = [&](Index count) {
    return 100 * static_cast<double>(count) / static_cast<double>(steps_);
  };
  const double left = (1 - m.progress) / (m.progress - logged_progress_) * window_.seconds;
  log_(fmt::format(
      "step {:>6} {:3.0f}%  loss {}  grad norm {:<7.3g}  lr {:.2e}  {:.0f} tokens/s  {:.3g} TFLOP/s  {} "
      "left{}",
      m.step, std::floor(100 * m.progress),
      window_.targets > 0 ? fmt::format("{:.4f}", window_.loss / window_.targets) : "none", m.grad_norm, m.lr,
      window_.tokens / window_.seconds, window_.flops / window_.seconds * 1e-12, format_duration(left),
      in_rounds_ > 0
          ? fmt::format("  {:.1f}% of steps redone, {:.1f}% in rounds", percent(redone_), percent(in_rounds_))
          : ""));
  window_ = {};
  logged_progress_ = m.progress;
}

}  // namespace sheaf
