#include "train/bench.hpp"

#include <cmath>

#include "backend/registry.hpp"
#include "core/error.hpp"
#include "model/flops.hpp"
#include "train/inputs.hpp"
#include "train/loop.hpp"
#include "train/part_profile.hpp"

namespace sheaf {
namespace {

struct Variant {
  const char* name;
  bool is_static;
  GraphKeys graphs;
};

constexpr GraphKeys eager{.automatic = false};
constexpr std::size_t baseline = 1;

std::vector<Variant> variants(const Deck& deck, bool can_capture) {
  std::vector<Variant> all{{"eager, no static pad", false, eager},
                           {"eager, static pad (baseline)", true, eager}};
  if (!can_capture) return all;
  all.push_back({"graph attn", true, {.automatic = false, .attn = true}});
  if (std::ranges::any_of(deck.model.layers, &LayerKind::routed)) {
    all.push_back({"graph moe_router", true, {.automatic = false, .moe_router = true}});
    all.push_back({"graph attn + moe_router", true, {.automatic = false, .attn = true, .moe_router = true}});
    all.push_back({"graph attn + moe_router + moe_preprocess",
                   true,
                   {.automatic = false, .attn = true, .moe_router = true, .moe_preprocess = true}});
  }
  if (!std::ranges::all_of(deck.model.layers, &LayerKind::routed)) {
    all.push_back({"graph attn + mlp", true, {.automatic = false, .attn = true, .mlp = true}});
  }
  all.push_back({"graph step", true, {.automatic = false, .step = true}});
  return all;
}

/// A run's losses, and its means over the timed steps.
struct Timing {
  std::vector<double> losses;
  double seconds = 0;
  double tokens = 0;
  double flops = 0;
  double encoder_flops = 0;
  double fill = 0;
  double imbalance = 0;  ///< of the last step
};

class Bench {
 public:
  Bench(const Deck& deck, const BenchOptions& options, const Corpus& corpus, Backend& backend,
        const Mesh& mesh, const Log& print, const Log& log)
      : deck_(deck), corpus_(corpus), backend_(backend), mesh_(mesh), print_(print), log_(log) {
    deck_.train.steps = options.steps;
    deck_.train.epochs = deck_.train.tokens = std::nullopt;
    const std::unique_ptr<Plan> plan =
        plan_run(deck_, DeckUse::train, backend_, mesh_, corpus_.largest_image());
    plan->describe(log_);
    for (const Operations::Choice& choice : plan->decoder.operations().choices()) {
      if (choice.declined.empty()) continue;
      reject_input("the {} backend declines {} for this deck: {}", backend_.name(), choice.operation,
                   choice.declined);
    }
    type_ = plan->type;
    precision_ = plan->precision();
    for (std::size_t part = 0; part < part_count; ++part) {
      fp8_shares_.at(part) = plan->decoder.operations().fp8_share(static_cast<Part>(part));
    }
    deck_.train.packs_per_pass = plan->shape.packs;
    steps_ = options.steps;
  }

  void print_steps(bool deck_only) const {
    const std::vector<Variant> rows =
        deck_only ? std::vector<Variant>{{"as in the deck", deck_.packing.is_static, deck_.graphs}}
                  : variants(deck_, backend_.can_capture() && mesh_.world().can_capture());
    std::vector<Timing> timings;
    timings.reserve(rows.size());
    for (const Variant& variant : rows) timings.push_back(run(variant, steps_, nullptr));

    const Timing& base = timings.at(deck_only ? 0 : baseline);
    print_(fmt::format(
        "\n{} in {} on {}: means over steps {} to {}, packs {:.1f}% full{}\n", backend_.name(), precision_,
        backend_.hardware().name, untimed(steps_) + 1, steps_, 100 * base.fill,
        base.imbalance > 0 ? fmt::format(", busiest expert {:.2f} × the mean", base.imbalance) : ""));
    print_(fmt::format("| {:<40} |  ms/step |  tokens/s | TFLOP/s | time vs eager | loss vs eager |", ""));
    print_("|---|--:|--:|--:|--:|--:|");
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const Timing& timing = timings[i];
      const std::string against =
          deck_only ? fmt::format("{0:13} | {0:13}", "")
                    : fmt::format("{:>+12.1f}% | {:>13.1e}", 100 * (timing.seconds / base.seconds - 1),
                                  largest_difference(timing.losses, base.losses));
      print_(fmt::format("| {:<40} | {:8.2f} | {:9.0f} | {:7.4g} | {} |", rows[i].name, 1e3 * timing.seconds,
                         timing.tokens / timing.seconds, 1e-12 * timing.flops / timing.seconds, against));
    }
  }

  void print_parts() const {
    constexpr std::array<const char*, part_count> names{
        "dense products", "attention", "delta mixer", "experts",        "head and loss", "norms and RoPE",
        "gates",          "routing",   "embedding",   "vision encoder", "exchanges",     "optimizer"};
    const Index steps = std::min<Index>(steps_, 8);
    PartProfile profile(backend_);
    const Timing timing = run({"", deck_.packing.is_static, eager}, steps, &profile);
    const auto costs = profile.costs(untimed(steps));
    const auto timed = static_cast<double>(steps - untimed(steps));
    const bool fp8 = deck_.precision == Precision::fp8;
    const PeakRates peak = measure_peak_rates(backend_, type_, fp8);
    // Attention alone grows with the squares of the lengths.
    ModelFlops flops(deck_.model, timing.tokens / static_cast<double>(mesh_.size(Group::world)), 0);
    flops.parts.at(static_cast<std::size_t>(Part::vision)) = timing.encoder_flops;
    flops.parts.at(static_cast<std::size_t>(Part::attention)) = timing.flops - flops.total();

    print_(fmt::format(
        "\nParts of eager steps {} to {}. The floors assume {:.4g} TFLOP/s{} and {:.4g} GB/s, as "
        "just measured.\n",
        untimed(steps) + 1, steps, 1e-12 * peak.flops,
        fp8 ? fmt::format(" in bf16, {:.4g} in fp8,", 1e-12 * peak.fp8_flops) : "", 1e-9 * peak.bytes));
    print_("|                |  ms/step | share | floor, ms | bound by | floor / time |");
    print_("|---|--:|--:|--:|---|--:|");
    for (std::size_t part = 0; part < part_count; ++part) {
      const double seconds = costs.at(part).seconds / timed;
      if (seconds == 0) continue;
      const double in_fp8 = fp8_shares_.at(part) * flops.parts.at(part);
      const double by_flops =
          (flops.parts.at(part) - in_fp8) / peak.flops + (fp8 ? in_fp8 / peak.fp8_flops : 0);
      const double by_bytes = costs.at(part).bytes / timed / peak.bytes;
      const double floor = std::max(by_flops, by_bytes);
      print_(fmt::format("| {:<14} | {:8.2f} | {:4.1f}% | {:9.2f} | {:<8} | {:11.0f}% |", names.at(part),
                         1e3 * seconds, 100 * seconds / timing.seconds, 1e3 * floor,
                         by_flops > by_bytes ? "FLOPs" : "bytes", 100 * floor / seconds));
    }
  }

 private:
  static Index untimed(Index steps) { return std::max<Index>(1, steps / 4); }

  static double largest_difference(const std::vector<double>& losses, const std::vector<double>& reference) {
    double largest = 0;
    for (std::size_t i = 0; i < losses.size(); ++i)
      largest = std::max(largest, std::abs(losses[i] / reference.at(i) - 1));
    return largest;
  }

  Timing run(const Variant& variant, Index steps, PartListener* listener) const {
    Deck deck = deck_;
    deck.packing.is_static = variant.is_static;
    deck.graphs = variant.graphs;
    deck.train.steps = steps;
    Engine engine(
        plan_run(deck, DeckUse::train, backend_, mesh_, corpus_.largest_image()),
        listener == nullptr ? log_ : [](std::string_view) {});
    Timing timing;
    const double weight = 1 / static_cast<double>(steps - untimed(steps));
    const auto on_step = [&](const StepMetrics& metrics) {
      if (metrics.skipped)
        fail("step {} has a non-finite gradient, so its time would mean nothing", metrics.step);
      timing.losses.push_back(metrics.loss);
      if (metrics.step <= untimed(steps)) return;
      timing.seconds += weight * metrics.seconds;
      timing.tokens += weight * static_cast<double>(metrics.tokens);
      timing.flops += weight * metrics.flops;
      timing.encoder_flops += weight * metrics.encoder_flops;
      timing.fill += weight * metrics.fill;
    };
    run_steps(engine, corpus_, {.on_step = on_step, .listener = listener}, log_);
    timing.imbalance = engine.expert_imbalance();
    return timing;
  }

  Deck deck_;
  const Corpus& corpus_;
  Backend& backend_;
  const Mesh& mesh_;
  const Log& print_;
  const Log& log_;
  DType type_ = DType::f32;
  const char* precision_ = "";
  std::array<double, part_count> fp8_shares_{};
  Index steps_ = 0;
};

}  // namespace

void bench_deck(World& world, const Device& device, const Deck& deck, const BenchOptions& options,
                const Log& print, const Log& log) {
  check_same_deck(world, deck);
  const Mesh mesh(world, device, deck);
  std::vector<std::unique_ptr<Backend>> backends;  // all first, so that a wrong name costs no time
  for (const std::string& name : options.backends.empty() ? std::vector{deck.backend} : options.backends) {
    backends.push_back(make_backend(name, device));
  }
  const std::unique_ptr<Corpus> corpus = open_training_data(world, deck, log);
  for (const std::unique_ptr<Backend>& backend : backends) {
    const Bench bench(deck, options, *corpus, *backend, mesh, print, log);
    bench.print_steps(options.deck_only);
    bench.print_parts();
  }
}

}  // namespace sheaf
