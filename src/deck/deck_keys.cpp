#include "deck/deck_keys.hpp"

#include <algorithm>
#include <cctype>

#include "config/choices.hpp"
#include "config/hub.hpp"

namespace sheaf {
namespace {

namespace fs = std::filesystem;
using enum Bound;

constexpr Index max_budget = Index{1} << 24;
constexpr Index max_packs = Index{1} << 20;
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

void read_evaluation_data(const Value& value, DataKeys& data) {
  if (value.kind != Value::Kind::map) {
    data.eval = data_paths().read(value);
    return;
  }
  for (const Value& set : value.items) {
    if (set.kind == Value::Kind::null) continue;
    const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_'; };
    if (set.name.empty() || !std::ranges::all_of(set.name, is_plain))
      reject_value(set, "a set's name has only letters, digits, '-' and '_'");
    const std::vector<fs::path> paths = data_paths().read(set);
    data.eval_sets.push_back({set.name, paths});
    data.eval.insert(data.eval.end(), paths.begin(), paths.end());
  }
  if (data.eval.empty()) reject_value(value, "the map names no set");
}

IndexRange read_steps(const Value& value) {
  const std::size_t hyphen = value.text.find('-', 1);
  const auto step = [&](std::string text) {
    Value end = value;
    end.text = std::move(text);
    return integer(1).read(end);
  };
  const Index first = step(value.text.substr(0, hyphen));
  const Index last = hyphen == std::string::npos ? first : step(value.text.substr(hyphen + 1));
  if (last < first) reject_value(value, "{} ends before it starts", value.describe());
  return {first, last - first + 1};
}

Type<std::vector<IndexRange>> skipped_steps() {
  return {"steps, and ranges such as `40-45`", [](const Value& value) {
            constexpr Index most = 100'000;  // a checkpoint lists each
            auto ranges = list_of(Type<IndexRange>{"steps", read_steps}).read(value);
            for (Index left = most; const IndexRange& range : ranges) {
              left -= range.count;
              if (left < 0) reject_value(value, "at most {} steps may be skipped", most);
            }
            return ranges;
          }};
}

Type<fs::path> tokenizer_path() {
  return {"a path, a Hugging Face id, or bytes", [](const Value& value) {
            if (value.text == "bytes") return fs::path();
            const fs::path path = path_or_hub_id(" --include '*.json' --include '*.jinja'").read(value);
            std::error_code error;
            return fs::is_directory(path, error) ? path / "tokenizer.json" : path;
          }};
}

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

Type<Recompute> recompute() {
  return {"auto, true or false", [](const Value& value) {
            if (value.text == "auto") return Recompute::automatic;
            try {
              return boolean().read(value) ? Recompute::always : Recompute::never;
            } catch (const InputError&) {
              reject_value(value, "expected auto, true or false, found {}", value.describe());
            }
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
  keys.add(
      {"data.eval", "a path, a list of paths, or a map of names to those", "none",
       "Held-out files, folders or globs. A named set gets [a loss of its own](watching.md#held-out-losses).",
       [&data](const Value& value) { read_evaluation_data(value, data); }});
  keys.add_optional("data.held_out", data.held_out, number(open, 0, 0.5, closed), "none",
                    "In place of `data.eval`: the share of the training documents to evaluate on.");
  keys.add_optional("data.tokenizer", data.tokenizer, tokenizer_path(),
                    "the model folder's; `bytes` for fresh weights",
                    "A `tokenizer.json` or its folder, or the byte tokenizer.");
  keys.add_optional("data.special_tokens", data.special_tokens, list_of(plain_text()), "none",
                    "[Tokens to add](tokenizers.md#new-special-tokens) to the tokenizer and the model.");
  keys.add_optional("data.text_field", data.text_fields, list_of(plain_text()), "`text`",
                    "The records' field to train on; of a list, the first that a record has.");
  keys.add_optional("data.prompt_field", data.prompt_fields, list_of(plain_text()), "none",
                    "The field that holds the user's turn of a chat; those of a list are joined.");
  keys.add_optional("data.completion_field", data.completion_field, plain_text(), "none",
                    "The field that holds the assistant's answer to it.");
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
  keys.add("data.synthetic.masked", synthetic.masked, number(closed, 0, 1, open), "0",
           "The share of each document's tokens, from its start, that are no targets, as a chat's prompt.");
}

void declare_packing(KeyTable& keys, PackingKeys& packing) {
  keys.add("packing.policy", packing.policy, enumeration<PackingPolicy>(packing_policy_names), "best_fit",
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
  keys.add("parallel.pipeline", parallel.pipeline, size, "1", "Ranks that share the layers.");
  keys.add("parallel.tensor", parallel.tensor, size, "1", "Ranks that share each layer's heads and widths.");
  keys.add("parallel.virtual_stages", parallel.virtual_stages, size, "1",
           "Stages on each rank of a pipeline. More shorten its idle time.");
  keys.add_optional("parallel.stage_layers", parallel.stage_layers, list_of(integer(0, 65536)),
                    "balanced by work",
                    "The layers in each of the `pipeline` × `virtual_stages` stages. The last may have 0.");
  keys.add("parallel.shard", parallel.shard, enumeration<Sharded>({"auto", "optimizer", "weights"}), "auto",
           "What replicas [divide](parallelism.md#sharding): the optimizer's state, or also the layers' "
           "weights and gradients.");
  keys.add("parallel.expert_capacity", parallel.expert_capacity, number(open, 0, 65536, closed), "1.5",
           "The load that an expert rank has room for, over an even one: on average, and twice that in one "
           "layer. More takes extra rounds.");
  keys.add_optional(
      "parallel.expert_waves", parallel.expert_waves, integer(1, 16), "1 to 4, by the pass's rows",
      "The parts in which a pass's rows go to their experts. One travels while another is computed.");
  keys.add("parallel.overlap", parallel.overlap, boolean(), "true",
           "Whether messages run beside compute. Turn it off to measure what that gains.");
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
  keys.add("precision", deck.precision, enumeration<Precision>(precision_names), "auto",
           "`auto` is bf16 where the hardware has it.");
  keys.add("graphs", deck.graphs, graphs(), "auto",
           "What to capture in graphs; `auto` is `step` where possible.");
}

void declare_optimizer(KeyTable& keys, OptimizerKeys& optimizer) {
  keys.add("optimizer.name", optimizer.name, enumeration<OptimizerName>(optimizer_names), "adamw",
           "[`muon`](training.md#muon) takes the hidden matrices, and leaves the rest to AdamW.");
  keys.add("optimizer.moments", optimizer.moments, enumeration<DType>({"fp32", "bf16"}), "fp32",
           "[`bf16`](training.md#moments-in-bf16) halves the optimizer's state.");
  keys.add("optimizer.lr", optimizer.lr, number(closed, 0), "3e-4",
           "The peak learning rate. With `model.from` it must be given.");
  keys.add("optimizer.betas", optimizer.betas, betas(), "[0.9, 0.95]", "The decay of AdamW's two moments.");
  keys.add("optimizer.eps", optimizer.eps, number(open, 0), "1e-8",
           "Added to the root of the second moment.");
  keys.add("optimizer.weight_decay", optimizer.weight_decay, number(closed, 0), "0.1",
           "Decoupled. It spares norms, `A_log` and `dt_bias`.");
  keys.add("optimizer.clip", optimizer.clip, number(closed, 0), "1",
           "The largest gradient norm; 0 for no clipping.");
  keys.add("optimizer.schedule", optimizer.schedule, enumeration<Schedule>(schedule_names), "cosine",
           "How the rate falls after the warm-up.");
  keys.add("optimizer.warmup_steps", optimizer.warmup_steps, integer(0), "0",
           "Steps over which the rate rises.");
  keys.add_optional("optimizer.warmup_ratio", optimizer.warmup_ratio, number(closed, 0, 1, closed), "none",
                    "In place of `warmup_steps`: that share of the run's steps.");
  keys.add_optional("optimizer.decay_steps", optimizer.decay_steps, integer(1), "all after the warm-up",
                    "The rate stays at its peak, and falls only in so many steps at the run's end.");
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
  keys.add("train.recompute", train.recompute, recompute(), "auto",
           "Save memory by running layers again in the backward pass; `auto` runs as few as it must.");
  keys.add_optional(
      "train.freeze", train.frozen, list_of(plain_text()), "none",
      "Shell patterns over the names of tensors to [leave as they are](finetuning.md#freezing).");
  keys.add("train.mtp_weight", train.mtp_weight, number(closed, 0), "0",
           "The weight of Qwen3.5's multi-token loss, such as 0.1; 0 leaves that layer out.");
  keys.add("train.eval_every", train.eval_every, integer(0), "0",
           "Steps between evaluations, besides those at the start and the end; 0 for none.");
  keys.add("train.max_bad_steps", train.max_bad_steps, integer(1), "3",
           "Steps in a row with a non-finite gradient that stop the run.");
  keys.add_optional("train.skip_steps", train.skip_steps, skipped_steps(), "none",
                    "These steps use up their data and [change nothing](training.md#bad-steps).");
  keys.add("train.phase_after", train.phase_after, integer(0), "0",
           "Take over the run after this step, in a [phase](checkpoints.md#phases) with other data, packing "
           "or RoPE.");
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
  keys.add("output.keep_best", output.keep_best, boolean(), "true",
           "Also save and keep [the one with the lowest held-out loss](checkpoints.md#the-best-checkpoint).");
}

}  // namespace

KeyTable declare_deck_keys(Deck& deck, SyntheticKeys& synthetic) {
  KeyTable keys;
  keys.add({"model", "a map", "required", "See [The model](#the-model).",
            [&deck](const Value& value) { read_model_section(value, deck); }});
  declare_data(keys, deck.data, synthetic);
  declare_packing(keys, deck.packing);
  declare_parallel(keys, deck.parallel);
  declare_device(keys, deck);
  declare_lora(keys, deck.lora);
  declare_optimizer(keys, deck.optimizer);
  declare_vision(keys, deck);
  declare_run(keys, deck.train, deck.output);
  declare_foreign_keys(keys);
  return keys;
}

Index default_max_sequences(Index token_budget) { return std::max<Index>(token_budget / 16, 64); }

std::string deck_key_reference() {
  Deck deck;
  SyntheticKeys synthetic;
  return declare_deck_keys(deck, synthetic).reference();
}

}  // namespace sheaf
