#include "tools/bench/comparison.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/error.hpp"
#include "deck/settings.hpp"
#include "report/text.hpp"

namespace sheaf {
namespace {

/// Three losses cover the forward pass and two updates. Later, rounding alone makes runs diverge.
constexpr Index checked_steps = 3;

Difference tolerance(const std::string& precision) {
  if (precision == "fp32") return {1e-4, 1e-3};
  return precision == "bf16" ? Difference{1e-2, 5e-2} : Difference{3e-2, 1e-1};
}

double relative(double value, double reference) {
  if (value == reference || (std::isnan(value) && std::isnan(reference))) return 0;
  const double result = std::abs(value / reference - 1);
  return std::isnan(result) ? std::numeric_limits<double>::infinity() : result;
}

/// A model's key that one deck lacks is for a kind of block that neither has, or else `layer_types` differs.
std::vector<std::string> differences(const Settings& a, const Settings& b) {
  std::vector<std::string> keys = differing_keys(a, b);
  std::erase_if(keys, [&](const std::string& key) {
    return key.starts_with("model.") && a.contains(key) != b.contains(key);
  });
  return keys;
}

std::string distinction(const Settings& deck, const Settings& first) {
  constexpr std::size_t most_keys = 3;
  std::vector<std::string> keys = differences(deck, first);
  const std::size_t count = keys.size();
  keys.resize(std::min(count, most_keys));
  for (std::string& key : keys) key += ": " + (deck.contains(key) ? shortened(deck.at(key), 40) : "not set");
  if (count > most_keys) keys.push_back(fmt::format("and {} more keys", count - most_keys));
  return fmt::format("Another deck than the first, with {}", fmt::join(keys, ", "));
}

}  // namespace

Difference difference(const StepTime& step, const StepTime& reference, Index steps) {
  Difference result{.grad_norm = relative(step.grad_norm, reference.grad_norm)};
  if (step.losses.size() != reference.losses.size()) result.loss = std::numeric_limits<double>::infinity();
  for (Index i = 0; i < std::min({steps, std::ssize(step.losses), std::ssize(reference.losses)}); ++i)
    result.loss = std::max(result.loss, relative(step.losses[i], reference.losses[i]));
  return result;
}

std::string Comparison::Entry::name() const {
  return fmt::format("{} in {} on {}", run.backend, run.precision, record.name);
}

const Comparison::Entry& Comparison::reference() const {
  return *std::ranges::min_element(entries, {}, [](const Entry& entry) {
    return std::pair(tolerance(entry.run.precision).loss, entry.run.backend != "portable");
  });
}

Difference Comparison::from_reference(const StepTime& step) const {
  const BenchRun& run = reference().run;
  return difference(step, run.steps.at(run.baseline), checked_steps);
}

std::vector<std::string> Comparison::disagreements() const {
  std::vector<std::string> sentences;
  for (const Entry& entry : entries) {
    const Difference allowed = tolerance(entry.run.precision);
    for (const StepTime& step : entry.run.steps) {
      const Difference found = from_reference(step);
      if (found.loss <= allowed.loss && found.grad_norm <= allowed.grad_norm) continue;
      sentences.push_back(fmt::format(
          "{} ({}) differs from {} by {:.1e} in a loss and by {:.1e} in the first gradient norm; {} allows "
          "{:.0e} and {:.0e}",
          entry.name(), step.name, reference().name(), found.loss, found.grad_norm, entry.run.precision,
          allowed.loss, allowed.grad_norm));
    }
  }
  return sentences;
}

std::vector<Comparison> compare(std::span<const BenchRecord> records) {
  std::vector<Comparison> comparisons;
  for (const BenchRecord& record : records) {
    auto found = std::ranges::find_if(comparisons, [&](const Comparison& other) {
      return differences(other.entries.front().record.deck, record.deck).empty();
    });
    if (found == comparisons.end()) {
      comparisons.push_back(
          {.title = record.deck_name,
           .distinction = comparisons.empty() ? "" : distinction(record.deck, records.front().deck)});
      found = comparisons.end() - 1;
    }
    for (const BenchRun& run : record.runs) found->entries.push_back({record, run});
  }
  return comparisons;
}

void check_agreement(std::span<const Comparison> comparisons) {
  std::string lines;
  for (const Comparison& comparison : comparisons) {
    for (const std::string& sentence : comparison.disagreements()) lines += "\n  " + shortened(sentence, 400);
  }
  if (lines.empty()) return;
  fail("the runs disagree:{}\nIf only the losses differ, the deck may be unstable: try a lower optimizer.lr.",
       lines);
}

}  // namespace sheaf
