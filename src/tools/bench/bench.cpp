#include "tools/bench/bench.hpp"

#include <fmt/ranges.h>

#include "backend/registry.hpp"
#include "checkpoint/provenance.hpp"
#include "config/choices.hpp"
#include "config/types.hpp"
#include "config/yaml.hpp"
#include "core/error.hpp"
#include "tools/bench/bench_run.hpp"
#include "tools/bench/tables.hpp"
#include "train/inputs.hpp"
#include "train/origin.hpp"

namespace sheaf {
namespace {

std::vector<Precision> precisions_of(const Deck& deck, const BenchOptions& options) {
  if (options.precisions.empty()) return {deck.precision};
  std::vector<Precision> precisions;
  for (const std::string& name : options.precisions)
    precisions.push_back(enumeration<Precision>(precision_names).read(parse_value(name, "--precisions")));
  return precisions;
}

/// What a checkpoint fixes, and what else decides the losses. Saved files hold these, so a key's text must
/// stay as it is.
Settings identity_of(World& world, const Deck& deck, const Corpus& corpus) {
  Settings settings = origin_of(world, deck, corpus).fixed;
  settings.erase(tokenizer_key);  // the digest of the tokens covers it
  const auto add = [&](const char* key, const auto&... values) {
    settings[key] = fmt::format("{}", fmt::join(std::array{fmt::format("{}", values)...}, ", "));
  };
  const auto* routed = deck.model.find<MoeSpec>();
  const MoeSpec moe = routed != nullptr ? *routed : MoeSpec{};
  const OptimizerKeys& optimizer = deck.optimizer;
  add("model.initializer_range", deck.model.init_std);
  add("model.router_balance_loss", name_among(balance_loss_names, moe.balance));
  add("model.router_aux_loss_coef", moe.balance_coefficient);
  add("model.router_z_loss_coef", moe.z_coefficient);
  add("optimizer.lr", optimizer.lr);
  add("optimizer.betas", optimizer.betas[0], optimizer.betas[1]);
  add("optimizer.eps", optimizer.eps);
  add("optimizer.weight_decay", optimizer.weight_decay);
  add("optimizer.clip", optimizer.clip);
  add("optimizer.schedule", name_among(schedule_names, optimizer.schedule));
  add("optimizer.warmup_steps", optimizer.warmup_steps);
  add("optimizer.min_lr", optimizer.min_lr);
  add("train.mtp_weight", deck.train.mtp_weight);
  add("train.packs_per_step", deck.train.packs_per_step);
  add("train.steps", deck.train.steps.value_or(0));
  if (deck.vision.lr) add("vision.lr", *deck.vision.lr);
  return settings;
}

/// Empty for one rank with no recomputation.
std::string layout_of(const Deck& deck, const Mesh& mesh) {
  std::vector<std::string> words;
  for (const auto& [name, group] : {std::pair{"data", Group::data},
                                    {"context", Group::context},
                                    {"pipeline", Group::pipeline},
                                    {"tensor", Group::tensor},
                                    {"expert", Group::expert}}) {
    if (mesh.size(group) > 1) words.push_back(fmt::format("{} {}", name, mesh.size(group)));
  }
  if (deck.train.recompute == Recompute::always) words.emplace_back("recompute");
  if (deck.vision.recompute) words.emplace_back("vision recompute");
  if (!deck.mdp) words.emplace_back("no MDP");
  return fmt::format("{}", fmt::join(words, ", "));
}

std::string default_name(const BenchRecord& record) {
  const Machine& machine = record.machine;
  return fmt::format("{}{}{}{}", machine.ranks > 1 ? fmt::format("{} × ", machine.ranks) : "", machine.device,
                     Device::is_host() ? ", " + machine.processor : "",
                     record.layout.empty() ? "" : " (" + record.layout + ')');
}

}  // namespace

void bench_deck(World& world, const Device& device, const Deck& given, const BenchOptions& options,
                const Log& print, const Log& log) {
  check_same_deck(world, given);
  const Mesh mesh(world, device, given.parallel, given.model.layout_needs());
  const std::vector<Precision> precisions = precisions_of(given, options);
  std::vector<std::unique_ptr<Backend>> backends;
  for (const std::string& name : options.backends.empty() ? std::vector{given.backend} : options.backends)
    backends.push_back(make_backend(name, device));
  if (world.rank() == 0) options.files.prepare();

  Deck deck = given;
  deck.train.steps = options.steps.value_or(20);
  deck.train.epochs = deck.train.tokens = std::nullopt;
  const std::unique_ptr<Corpus> corpus = open_training_data(world, deck, log).corpus;

  // All are planned first, so that one that cannot run costs no time.
  const bool any_has_fp8 = std::ranges::any_of(backends, [](const auto& it) { return it->hardware().fp8; });
  std::vector<BenchRunner> runners;
  for (const std::unique_ptr<Backend>& backend : backends) {
    for (const Precision precision : precisions) {
      deck.precision = precision;
      if (precision == Precision::fp8 && any_has_fp8 && !backend->hardware().fp8) {
        log(fmt::format("left out: {} has no fp8", backend->name()));
      } else {
        runners.emplace_back(deck, *corpus, *backend, mesh, log);
      }
    }
  }

  Roofline roofline(device);
  BenchRecord record{.time = current_time(),
                     .machine = machine_of(*backends.front(), world.size()),
                     .layout = layout_of(deck, mesh),
                     .deck_name = options.deck_name,
                     .deck = identity_of(world, deck, *corpus)};
  record.name = options.machine_name.empty() ? default_name(record) : options.machine_name;
  for (const BenchRunner& runner : runners)
    print_run({record, record.runs.emplace_back(runner.measure(options.deck_only, roofline))}, print);
  // One rank alone, since another's error would end the job before the files are written.
  if (world.rank() == 0)
    report_bench({&record, 1}, options.files, runners.size() > 1 ? print : [](std::string_view) {});
}

}  // namespace sheaf
