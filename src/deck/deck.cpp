#include "deck/deck.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "config/hub.hpp"
#include "config/yaml.hpp"
#include "deck/deck_keys.hpp"

namespace sheaf {
namespace {

namespace fs = std::filesystem;

// The host stages a whole step, and the experts' loads in it are 32-bit counts.
constexpr Index max_step_rows = Index{1} << 28;

/// Users delete this folder, so it is not `sheaf` itself, where scripts/setup keeps libraries.
fs::path default_cache() {
  for (const auto& [variable, folder] :
       {std::pair{"XDG_CACHE_HOME", "sheaf/tokens"}, {"HOME", ".cache/sheaf/tokens"}}) {
    const char* const base = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
    if (base != nullptr && fs::path(base).is_absolute()) return fs::path(base) / folder;
  }
  return fs::absolute(".cache/sheaf/tokens");
}

void finish_packing(const Value& root, Deck& deck) {
  PackingKeys& packing = deck.packing;
  if (packing.token_budget % packing.alignment != 0) {
    reject_value(root.nearest("packing.alignment"), "{} does not divide packing.token_budget, {}",
                 packing.alignment, packing.token_budget);
  }
  if (root.find("packing.max_sequences") == nullptr)
    packing.max_sequences = default_max_sequences(packing.token_budget);
  // An entry of the piece table costs memory and time even if no document can ever fill it.
  packing.max_sequences = std::min(packing.max_sequences, packing.token_budget / packing.alignment);
  const GraphKeys& asked = deck.graphs;
  if (!packing.is_static &&
      (asked.step || asked.attn || asked.moe_router || asked.moe_preprocess || asked.mlp)) {
    reject_value(root.nearest("graphs"),
                 "graphs need fixed shapes, but packing.static is false ({}); set graphs to none or "
                 "packing.static to true",
                 root.nearest("packing.static").place);
  }
  if (deck.train.packs_per_step * packing.token_budget > max_step_rows) {
    reject_value(root.nearest("train.packs_per_step"),
                 "this counts packs of {} rows, and a step holds at most {} rows", packing.token_budget,
                 max_step_rows);
  }
}

void finish_synthetic(const Value& section, SyntheticKeys synthetic, Deck& deck) {
  if (!deck.data.train.empty()) {
    reject_value(section, "data.train is given too; unset one, as in data.synthetic=null");
  }
  if (section.find("mean") == nullptr) reject_value(section, "give the documents' mean length in 'mean'");
  if (section.find("max") == nullptr) synthetic.max = std::max(deck.packing.token_budget, synthetic.min);
  if (synthetic.min > synthetic.max) {
    reject_value(section.nearest("min"), "{} is above data.synthetic.max, {}", synthetic.min, synthetic.max);
  }
  if (synthetic.images && !deck.model.vision) {
    reject_value(section.nearest("images"), "{}", deck.model.why_no_vision);
  }
  if (synthetic.images && synthetic.max > deck.packing.token_budget) {
    reject_value(section.nearest("max"),
                 "a document with images is never split, so {} must fit packing.token_budget, {}",
                 synthetic.max, deck.packing.token_budget);
  }
  deck.data.synthetic = synthetic;
}

void finish_vision(const Value& root, Deck& deck) {
  if (!deck.model.vision) {
    for (const char* name : {"vision", "data.min_pixels", "data.max_pixels"}) {
      if (const Value* value = root.find(name)) reject_value(*value, "{}", deck.model.why_no_vision);
    }
    return;
  }
  if (deck.vision.freeze && deck.vision.lr) {
    reject_value(root.nearest("vision.lr"), "vision.freeze is true, so this has no effect; keep one of them");
  }
  if (deck.vision.lr && deck.optimizer.lr == 0) {
    reject_value(root.nearest("vision.lr"),
                 "this follows the schedule of optimizer.lr, which must be above 0");
  }
  VisionSpec& vision = *deck.model.vision;
  const Index half_pack = ceil_div(deck.packing.token_budget, 2) * vision.token_side() * vision.token_side();
  vision.max_pixels = deck.data.max_pixels.value_or(std::min(vision.max_pixels, half_pack));
  vision.min_pixels = deck.data.min_pixels.value_or(std::min(vision.min_pixels, vision.max_pixels));
  if (vision.min_pixels > vision.max_pixels) {
    reject_value(root.nearest("data.min_pixels"), "this is above data.max_pixels, {}", vision.max_pixels);
  }
}

void finish_saving(const Value& root, Deck& deck) {
  OutputKeys& output = deck.output;
  const bool is_wanted = !deck.data.synthetic || output.saves() || deck.train.stop_after ||
                         deck.train.max_minutes || root.find("output.keep_checkpoints") != nullptr;
  if (is_wanted && root.find("output.checkpoint_every") == nullptr) output.checkpoint_every = 500;
  if (output.checkpoint_every > 0 && root.find("output.checkpoint_minutes") == nullptr)
    output.checkpoint_minutes = 30;
}

void finish_paths(const Value& root, const fs::path& file, Deck& deck) {
  // Even if the folder lacks the file: text must then fail, and not be read as bytes.
  if (root.find("data.tokenizer") == nullptr && !deck.model_folder.empty()) {
    deck.data.tokenizer = deck.model_folder / "tokenizer.json";
  }
  if (deck.data.cache.empty()) deck.data.cache = default_cache();
  if (deck.output.dir.empty() && (!deck.data.synthetic || deck.output.saves()))
    deck.output.dir = fs::current_path() / "runs" / file.stem();
}

void check_held_out(const Value& value, const DataKeys& data) {
  if (!data.eval.empty()) reject_value(value, "data.eval is given too; unset one, as in data.held_out=null");
  if (data.train.empty()) reject_value(value, "this is a share of data.train, which is not given");
}

void check_steps(const Value& root, const Deck& deck) {
  if (deck.data.train.empty() && !deck.data.synthetic) {
    reject_value(root.nearest("data"), "nothing to train on; give data.train or data.synthetic");
  }
  if (deck.train.packs_per_pass.value_or(1) > deck.train.packs_per_step) {
    reject_value(root.nearest("train.packs_per_pass"), "this is above train.packs_per_step, {}",
                 deck.train.packs_per_step);
  }
}

void check_schedule(const Value& root, const OptimizerKeys& optimizer) {
  if (optimizer.min_lr > optimizer.lr) {
    reject_value(root.nearest("optimizer.min_lr"), "{} is above optimizer.lr, {}", optimizer.min_lr,
                 optimizer.lr);
  }
  if (optimizer.warmup_ratio && optimizer.warmup_steps > 0) {
    reject_value(root.nearest("optimizer.warmup_ratio"),
                 "optimizer.warmup_steps is given too; unset one, as in optimizer.warmup_steps=null");
  }
  if (optimizer.decay_steps && optimizer.schedule == Schedule::constant) {
    reject_value(root.nearest("optimizer.decay_steps"),
                 "a constant rate never falls; set optimizer.schedule to linear or cosine");
  }
}

void check_phase(const Value& root, const TrainKeys& train) {
  if (train.epochs) {
    reject_value(root.nearest("train.epochs"),
                 "epochs differ between phases, so end a later phase by train.steps or train.tokens");
  }
  if (train.steps && *train.steps <= train.phase_after) {
    reject_value(root.nearest("train.steps"),
                 "this counts from the start of the run, so it must be above train.phase_after, {}",
                 train.phase_after);
  }
}

void check_run(const Value& root, const Deck& deck) {
  const TrainKeys& train = deck.train;
  if (!train.steps && !train.tokens) {
    if (!train.epochs) {
      reject_value(root.nearest("train"),
                   "the run has no length; give train.steps, train.epochs or train.tokens");
    }
    if (deck.data.synthetic) {
      reject_value(root.nearest("train.epochs"),
                   "data.synthetic never ends; give train.steps or train.tokens");
    }
  }
  if (!train.init_from.empty() && !deck.output.dir.empty() &&
      (train.init_from == deck.output.dir ||
       train.init_from.parent_path().parent_path() == deck.output.dir)) {
    reject_value(root.nearest("train.init_from"), "this is the run's own folder; give another output.dir");
  }
  if ((!deck.model_folder.empty() || !train.init_from.empty()) && root.find("optimizer.lr") == nullptr) {
    reject_value(root.nearest(train.init_from.empty() ? "model.from" : "train.init_from"),
                 "give optimizer.lr, such as 1e-5: the default for fresh weights would harm trained ones");
  }
  check_schedule(root, deck.optimizer);
  if (train.phase_after > 0) check_phase(root, train);
  if (train.eval_every > 0 && !deck.data.has_evaluation()) {
    reject_value(root.nearest("train.eval_every"), "nothing to evaluate; give data.eval or data.held_out");
  }
}

}  // namespace

Deck load_deck(const fs::path& file, const std::vector<std::string>& overrides, DeckUse use) {
  Value root = read_yaml_file(file);
  apply_overrides(root, overrides);

  Deck deck;
  SyntheticKeys synthetic;
  const KeyTable keys = declare_deck_keys(deck, synthetic);
  keys.read(root);
  if (root.find("model") == nullptr) reject_value(root, "no model; give model.from or model.model_type");

  Settings of_config = std::exchange(deck.values, {});
  add_settings(root, "", deck.values);
  deck.values.merge(of_config);
  for (const char* key : hub_keys) {
    if (const Value* value = root.find(key)) deck.values[key] = with_hub_commit(*value);
  }
  finish_packing(root, deck);
  if (const Value* section = root.find("data.synthetic")) finish_synthetic(*section, synthetic, deck);
  if (const Value* share = root.find("data.held_out")) check_held_out(*share, deck.data);
  finish_vision(root, deck);
  finish_lora(root, use, deck);
  deck.model.document_length = static_cast<double>(deck.packing.token_budget) / 2;
  deck.model.has_mtp = deck.train.mtp_weight > 0;
  if (deck.model.has_mtp && !deck.model.mtp_layer) {
    reject_value(root.nearest("train.mtp_weight"), "a {} model has no multi-token layer",
                 deck.model.model_type);
  }
  finish_saving(root, deck);
  finish_paths(root, file, deck);
  if (!deck.data.special_tokens.empty()) add_special_tokens(root.nearest("data.special_tokens"), deck);
  if (use == DeckUse::train || use == DeckUse::measure) check_steps(root, deck);
  if (use == DeckUse::train) check_run(root, deck);
  if (use == DeckUse::eval && !deck.data.has_evaluation()) {
    reject_value(root.nearest("data"), "nothing to evaluate; give data.eval or data.held_out");
  }
  deck.resolved = resolved_text(root, keys, deck);
  return deck;
}

}  // namespace sheaf
