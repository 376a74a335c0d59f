#include "deck/deck.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "deck/key_table.hpp"
#include "deck/model_section.hpp"
#include "deck/resolved.hpp"
#include "deck/yaml.hpp"

namespace sheaf {
namespace {

namespace fs = std::filesystem;
using enum Bound;

constexpr Index max_budget = Index{1} << 24;
constexpr Index max_packs = Index{1} << 20;
// The host stages a whole step, and the experts' loads in it are 32-bit counts.
constexpr Index max_step_rows = Index{1} << 28;
constexpr Index max_length = std::numeric_limits<std::int32_t>::max();

Type<std::vector<fs::path>> data_paths() {
  const auto paths = list_of(file_path());
  return {paths.name, [paths](const Value& value) {
            auto result = paths.read(value);
            if (result.empty()) reject_value(value, "the list is empty");
            return result;
          }};
}

SharedPaths read_shared_paths(const Value& value) {
  SharedPaths source;
  KeyTable keys;
  keys.add_optional("path", source.paths, data_paths(), "required", "The source's files.");
  keys.add_optional("share", source.share, number(open, 0), "required", "The source's share.");
  if (value.kind == Value::Kind::map) keys.read(value);
  if (source.paths.empty() || source.share == 0) {
    reject_value(value, "each source of a mix needs both keys, as in {{path: books/, share: 0.3}}");
  }
  return source;
}

void read_training_data(const Value& value, DataKeys& data) {
  const auto is_map = [](const Value& item) { return item.kind == Value::Kind::map; };
  if (!is_map(value) && std::ranges::none_of(value.items, is_map)) {
    data.train = data_paths().read(value);
    return;
  }
  data.mix = list_of(Type<SharedPaths>{"a source", read_shared_paths}).read(value);
  for (const SharedPaths& source : data.mix)
    data.train.insert(data.train.end(), source.paths.begin(), source.paths.end());
}

Type<fs::path> tokenizer_path() {
  return {"a path, or bytes",
          [](const Value& value) { return value.text == "bytes" ? fs::path() : file_path().read(value); }};
}

Type<Precision> precision() { return enumeration<Precision>({"auto", "fp32", "bf16", "fp8"}); }

Type<GraphKeys> graphs() {
  return {"auto, none, step, or any of attn, moe_router, moe_preprocess, mlp", [](const Value& value) {
            const auto names =
                list_of(one_of({"auto", "none", "step", "attn", "moe_router", "moe_preprocess", "mlp"}))
                    .read(value);
            const auto has = [&](const char* name) { return std::ranges::find(names, name) != names.end(); };
            if (names.size() > 1 && (has("auto") || has("none") || has("step"))) {
              reject_value(value, "auto, none and step stand alone; only the per-layer scopes combine");
            }
            return GraphKeys{has("auto"),       has("step"),           has("attn"),
                             has("moe_router"), has("moe_preprocess"), has("mlp")};
          }};
}

Type<std::array<double, 2>> betas() {
  return {"two numbers in [0, 1)", [](const Value& value) {
            if (value.kind != Value::Kind::list || value.items.size() != 2) {
              reject_value(value, "expected two numbers such as [0.9, 0.95], found {}", value.describe());
            }
            const auto beta = number(closed, 0, 1, open);
            return std::array{beta.read(value.items[0]), beta.read(value.items[1])};
          }};
}

void declare_data(KeyTable& keys, DataKeys& data, SyntheticKeys& synthetic) {
  keys.add({"data.train", "a path, or a list of paths or of `{path, share}`", "required, or `data.synthetic`",
            "Files, folders or globs to train on. Shares mix them by tokens.",
            [&data](const Value& value) { read_training_data(value, data); }});
  keys.add_optional("data.eval", data.eval, data_paths(), "none", "Held-out files, folders or globs.");
  keys.add_optional("data.held_out", data.held_out, number(open, 0, 0.5, closed), "none",
                    "In place of `data.eval`: the share of the training documents to evaluate on.");
  keys.add_optional("data.tokenizer", data.tokenizer, tokenizer_path(),
                    "the model folder's; `bytes` for fresh weights",
                    "A `tokenizer.json`, or the byte tokenizer.");
  keys.add_optional("data.text_field", data.text_fields, list_of(plain_text()), "`text`",
                    "The records' field to train on; of a list, the first that a record has.");
  keys.add_optional("data.chat_template", data.chat_template, file_path(), "the one beside the tokenizer",
                    "A Jinja file that renders chat records.");
  keys.add("data.overlong", data.overlong, enumeration<Overlong>({"error", "skip", "truncate"}), "error",
           "What becomes of a chat or a prompt with its completion that is longer than a pack.");
  keys.add("data.max_skipped", data.max_skipped, integer(0, 1'000'000), "0",
           "How many records that fail mid-run, such as by a truncated JPEG, the run may leave out.");
  keys.add_optional("data.cache", data.cache, file_path(),
                    "`sheaf/tokens` in `$XDG_CACHE_HOME` or `~/.cache`", "The folder for tokenized text.");
  keys.add("data.shuffle", data.shuffle, boolean(), "true", "Read the documents in a new order each epoch.");
  keys.add_optional("data.min_pixels", data.min_pixels, integer(1, max_length), "the processor's",
                    "Smaller images are scaled up to this area.");
  keys.add_optional("data.max_pixels", data.max_pixels, integer(1, max_length),
                    "the processor's, or half a pack if that is less",
                    "Larger images are scaled down to this area.");
  keys.add_optional("data.synthetic.mean", synthetic.mean, number(closed, 1), "required in `synthetic`",
                    "Random tokens in documents of lognormal length: the mean before clipping.");
  keys.add("data.synthetic.sigma", synthetic.sigma, number(closed, 0, 10, closed), "1.1",
           "The standard deviation of the length's logarithm.");
  keys.add("data.synthetic.min", synthetic.min, integer(1, max_length), "1",
           "Shorter lengths are raised to this.");
  keys.add_optional("data.synthetic.max", synthetic.max, integer(1, max_length), "the token budget",
                    "Longer lengths are cut to this.");
  keys.add("data.synthetic.images", synthetic.images, boolean(), "false",
           "Give four documents in five 1 to 3 random images, of up to 500 tokens in all.");
}

void declare_packing(KeyTable& keys, PackingKeys& packing) {
  keys.add("packing.policy", packing.policy, enumeration<PackingPolicy>({"best_fit", "greedy"}), "best_fit",
           "Best fit within a window of documents, or in order.");
  keys.add("packing.token_budget", packing.token_budget, integer(1, max_budget), "4096",
           "Rows in a pack. A longer document is split.");
  keys.add_optional("packing.max_sequences", packing.max_sequences, integer(1, max_budget),
                    "budget / 16, at least 64", "The most documents in a pack. Memory grows with it.");
  keys.add("packing.alignment", packing.alignment, integer(1, max_budget), "1",
           "Pad each document to a multiple of this, which must divide the budget.");
  keys.add("packing.static", packing.is_static, boolean(), "true",
           "If false, run only the rows in use, without graphs.");
}

void declare_parallel(KeyTable& keys, ParallelKeys& parallel) {
  const auto size = integer(1, 65536);
  keys.add("parallel.context", parallel.context, size, "1", "Ranks that share each pack's rows.");
  keys.add("parallel.expert", parallel.expert, size, "1",
           "Ranks that share the experts; it divides data × context.");
  keys.add("parallel.pipeline", parallel.pipeline, size, "1", "Stages that share the layers.");
  keys.add("parallel.tensor", parallel.tensor, size, "1", "Ranks that share each layer's heads and widths.");
  keys.add_optional("parallel.stage_layers", parallel.stage_layers, list_of(size), "an even split",
                    "The layers in each pipeline stage.");
  keys.add(
      "parallel.expert_capacity", parallel.expert_capacity, number(open, 0, 65536, closed), "1.5",
      "The buffers between the experts' ranks, over an even load. A step that overflows them is redone.");
  keys.add(
      "parallel.timeout", parallel.timeout, number(closed, 1), "600",
      "Seconds that a rank waits for others before it ends the job. Tokenizing and loading do not count.");
}

void declare_vision(KeyTable& keys, Deck& deck) {
  VisionKeys& vision = deck.vision;
  keys.add("mdp", deck.mdp, boolean(), "true",
           "Spread the images over the ranks by their cost. If false, encode each where its rows are.");
  keys.add("vision.balance", vision.balance, enumeration<ImageBalance>({"all", "replica"}), "all",
           "The ranks that MDP spreads an image over: all, or those of its data-parallel replica.");
  keys.add(
      "vision.locality_slack", vision.locality_slack, integer(0, 1'000'000), "10",
      "An image stays with its rows if that rank's extra load is within so many thousandths of its cost.");
  keys.add("vision.freeze", vision.freeze, boolean(), "false", "Leave the encoder's weights as they are.");
  keys.add_optional("vision.lr", vision.lr, number(closed, 0), "`optimizer.lr`",
                    "The encoder's peak learning rate.");
  keys.add("vision.recompute", vision.recompute, boolean(), "false",
           "Keep only each encoder layer's input, and compute the rest again in the backward pass.");
  keys.add_optional("vision.chunk_patches", vision.chunk_patches, integer(1, 1 << 24), "from the memory",
                    "The most patches that are encoded together. It is raised to the largest image.");
}

void declare_device(KeyTable& keys, Deck& deck) {
  keys.add("backend", deck.backend, one_of({"auto", "cuda", "cpu", "portable"}), "auto",
           "What computes the large operations; `auto` is the fastest in this build.");
  keys.add("precision", deck.precision, precision(), "auto", "`auto` is bf16 where the hardware has it.");
  keys.add("graphs", deck.graphs, graphs(), "auto",
           "What to capture in graphs; `auto` is `step` where possible.");
}

void declare_optimizer(KeyTable& keys, OptimizerKeys& optimizer) {
  keys.add("optimizer.lr", optimizer.lr, number(closed, 0), "3e-4",
           "AdamW's peak learning rate. With `model.from` it must be given.");
  keys.add("optimizer.betas", optimizer.betas, betas(), "[0.9, 0.95]", "The decay of the two moments.");
  keys.add("optimizer.eps", optimizer.eps, number(open, 0), "1e-8",
           "Added to the root of the second moment.");
  keys.add("optimizer.weight_decay", optimizer.weight_decay, number(closed, 0), "0.1",
           "Decoupled. It spares norms, `A_log` and `dt_bias`.");
  keys.add("optimizer.clip", optimizer.clip, number(closed, 0), "1",
           "The largest gradient norm; 0 for no clipping.");
  keys.add("optimizer.schedule", optimizer.schedule, enumeration<Schedule>({"cosine", "constant", "linear"}),
           "cosine", "How the rate falls after the warm-up.");
  keys.add("optimizer.warmup_steps", optimizer.warmup_steps, integer(0), "0",
           "Steps over which the rate rises.");
  keys.add("optimizer.min_lr", optimizer.min_lr, number(closed, 0), "0",
           "The rate at which the schedule ends.");
}

void declare_run(KeyTable& keys, TrainKeys& train, OutputKeys& output) {
  keys.add_optional("train.steps", train.steps, integer(1), "none", "End after this many steps.");
  keys.add_optional("train.epochs", train.epochs, integer(1), "none",
                    "End after this many passes over the data.");
  keys.add_optional("train.tokens", train.tokens, integer(1), "none", "End after this many real tokens.");
  keys.add("train.packs_per_step", train.packs_per_step, integer(1, max_packs), "1",
           "Packs in one update, of at most 2^28 rows in all.");
  keys.add_optional("train.packs_per_pass", train.packs_per_pass, integer(1, max_packs),
                    "chosen for the device", "Packs that go through the layers together.");
  keys.add("train.seed", train.seed, integer(0), "0", "Seeds fresh weights, the shuffle and synthetic data.");
  keys.add("train.recompute", train.recompute, boolean(), "false",
           "Save memory by running each layer again in the backward pass.");
  keys.add("train.mtp_weight", train.mtp_weight, number(closed, 0), "0",
           "The weight of Qwen3.5's multi-token loss, such as 0.1; 0 leaves that layer out.");
  keys.add("train.eval_every", train.eval_every, integer(0), "0",
           "Steps between evaluations, besides those at the start and the end; 0 for none.");
  keys.add("train.max_bad_steps", train.max_bad_steps, integer(1), "3",
           "Steps in a row with a non-finite gradient that stop the run.");
  keys.add_optional("train.stop_after", train.stop_after, integer(1), "none",
                    "Save and stop after this step. The schedule stays that of the whole run.");
  keys.add_optional("train.max_minutes", train.max_minutes, number(open, 0), "none",
                    "Save and stop within this time from the program's start.");
  keys.add_optional("train.init_from", train.init_from, file_path(), "none",
                    "Another run's folder, or one of its checkpoints, whose weights start this run.");
  keys.add_optional("output.dir", output.dir, file_path(),
                    "`runs/<deck name>`; none on synthetic data that saves nothing",
                    "The folder for metrics and [checkpoints](checkpoints.md).");
  keys.add_optional("output.checkpoint_every", output.checkpoint_every, integer(0),
                    "`500`; `0` on synthetic data, unless another key asks for saves",
                    "Steps between checkpoints, besides the one at the end; 0 saves nothing.");
  keys.add_optional("output.checkpoint_minutes", output.checkpoint_minutes, number(closed, 0),
                    "`30`; `0` if `checkpoint_every` is",
                    "Also save this long after the last save; 0 for never.");
  keys.add("output.milestone_every", output.milestone_every, integer(0), "0",
           "Steps between checkpoints that are never removed; 0 for none.");
  keys.add("output.keep_checkpoints", output.keep_checkpoints, integer(1), "2",
           "How many of the newest checkpoints stay.");
}

KeyTable declare_keys(Deck& deck, SyntheticKeys& synthetic) {
  KeyTable keys;
  keys.add({"model", "a map", "required", "See [The model](#the-model).",
            [&deck](const Value& value) { read_model_section(value, deck); }});
  declare_data(keys, deck.data, synthetic);
  declare_packing(keys, deck.packing);
  declare_parallel(keys, deck.parallel);
  declare_device(keys, deck);
  declare_optimizer(keys, deck.optimizer);
  declare_vision(keys, deck);
  declare_run(keys, deck.train, deck.output);
  return keys;
}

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
    packing.max_sequences = std::max<Index>(packing.token_budget / 16, 64);
  // A slot costs memory and time even if no document can ever take it.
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
  VisionConfig& vision = *deck.model.vision;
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
  if (deck.optimizer.min_lr > deck.optimizer.lr) {
    reject_value(root.nearest("optimizer.min_lr"), "{} is above optimizer.lr, {}", deck.optimizer.min_lr,
                 deck.optimizer.lr);
  }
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
  const KeyTable keys = declare_keys(deck, synthetic);
  keys.read(root);
  if (root.find("model") == nullptr) reject_value(root, "no model; give model.from or model.model_type");

  Settings of_config = std::exchange(deck.values, {});
  add_settings(root, "", deck.values);
  deck.values.merge(of_config);
  finish_packing(root, deck);
  if (const Value* section = root.find("data.synthetic")) finish_synthetic(*section, synthetic, deck);
  if (const Value* share = root.find("data.held_out")) check_held_out(*share, deck.data);
  finish_vision(root, deck);
  deck.model.has_mtp = deck.train.mtp_weight > 0;
  if (deck.model.has_mtp && !deck.model.model_type.starts_with("qwen3_5")) {
    reject_value(root.nearest("train.mtp_weight"), "only Qwen3.5 models have a multi-token layer");
  }
  finish_saving(root, deck);
  finish_paths(root, file, deck);
  if (use == DeckUse::train || use == DeckUse::measure) check_steps(root, deck);
  if (use == DeckUse::train) check_run(root, deck);
  if (use == DeckUse::eval && !deck.data.has_evaluation()) {
    reject_value(root.nearest("data"), "nothing to evaluate; give data.eval or data.held_out");
  }
  deck.resolved = resolved_text(root, keys, deck);
  return deck;
}

std::string deck_key_reference() {
  Deck deck;
  SyntheticKeys synthetic;
  return declare_keys(deck, synthetic).reference();
}

}  // namespace sheaf
