#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/index_range.hpp"
#include "deck/settings.hpp"
#include "model/spec.hpp"

namespace sheaf {

/// Lognormal document lengths with random tokens.
struct SyntheticKeys {
  double mean = 0;
  double sigma = 0;
  Index min = 0;
  Index max = 0;
  bool images = false;
  double masked = 0;  ///< the share of each document that is a prompt
};

/// What becomes of a chat that is longer than a pack.
enum class Overlong : std::uint8_t { error, skip, truncate };

/// A source of a mix.
struct SharedPaths {
  std::vector<std::filesystem::path> paths;
  double share = 0;  ///< of the tokens, relative to the other sources'
};

/// A held-out set with a loss of its own.
struct NamedPaths {
  std::string name;
  std::vector<std::filesystem::path> paths;
};

struct DataKeys {
  // Absolute; each a file, a folder or a glob.
  std::vector<std::filesystem::path> train;
  std::vector<std::filesystem::path> eval;
  std::vector<SharedPaths> mix;       ///< `train` by source, if the deck gives shares
  std::vector<NamedPaths> eval_sets;  ///< `eval` by set, if the deck gives names
  std::optional<double> held_out;     ///< the share of the training documents that is evaluated on instead
  std::filesystem::path tokenizer;    ///< a tokenizer.json; empty for the byte tokenizer
  std::filesystem::path cache;        ///< the folder for tokenized text
  bool shuffle = true;
  std::vector<std::string> text_fields;  ///< in place of `text`; the first that a record has counts
  // In place of `prompt` and `completion`.
  std::vector<std::string> prompt_fields;
  std::string completion_field;
  std::vector<std::string> special_tokens;  ///< added to the tokenizer's
  std::filesystem::path chat_template;      ///< empty for the tokenizer's own
  Overlong overlong = Overlong::error;
  Index max_skipped = 0;  ///< records that may fail when they are read
  // As given. The limits that hold are in `VisionSpec`.
  std::optional<Index> min_pixels;
  std::optional<Index> max_pixels;
  std::optional<SyntheticKeys> synthetic;

  bool has_evaluation() const { return !eval.empty() || held_out; }
};

enum class PackingPolicy : std::uint8_t { best_fit, greedy };

struct PackingKeys {
  PackingPolicy policy = PackingPolicy::best_fit;
  Index token_budget = 0;
  Index max_sequences = 0;
  Index alignment = 1;
  bool is_static = true;
};

enum class ImageBalance : std::uint8_t { all, replica };

/// How the vision encoder trains, and where it runs.
struct VisionKeys {
  bool freeze = false;
  std::optional<double> lr;  ///< the peak; the schedule scales it as it does the decoder's
  bool recompute = false;
  std::optional<Index> chunk_patches;  ///< by default, from the device's memory
  ImageBalance balance = ImageBalance::all;
  Index locality_slack = 10;  ///< in thousandths of an image's cost
};

enum class Precision : std::uint8_t { automatic, fp32, bf16, fp8 };

/// What to capture. `automatic` is `step` where the backend and the packing allow it.
struct GraphKeys {
  bool automatic = true;
  bool step = false;
  bool attn = false;
  bool moe_router = false;
  bool moe_preprocess = false;
  bool mlp = false;
};

enum class Schedule : std::uint8_t { cosine, constant, linear };

enum class OptimizerName : std::uint8_t { adamw, muon };

struct OptimizerKeys {
  OptimizerName name = OptimizerName::adamw;
  DType moments = DType::f32;
  double lr = 3e-4;
  std::array<double, 2> betas{0.9, 0.95};
  double eps = 1e-8;
  double weight_decay = 0.1;
  double clip = 1.0;  ///< 0 for none
  Schedule schedule = Schedule::cosine;
  Index warmup_steps = 0;
  std::optional<double> warmup_ratio;  ///< of the run, in place of `warmup_steps`
  std::optional<Index> decay_steps;    ///< the schedule spans only the run's last steps
  double min_lr = 0;
};

struct LoraKeys {
  Index rank = 0;  ///< 0 without an adapter
  double alpha = 0;
  std::vector<std::string> targets;  ///< as peft's `target_modules`; empty for the default
  std::filesystem::path from;        ///< a peft adapter's folder, for the first values
};

enum class Recompute : std::uint8_t { automatic, never, always };

struct TrainKeys {
  // The run ends at the first limit that it meets.
  std::optional<Index> steps;
  std::optional<Index> epochs;
  std::optional<Index> tokens;
  Index packs_per_step = 1;
  std::optional<Index> packs_per_pass;  ///< by default, as many as pay and fit the device
  std::uint64_t seed = 0;
  Recompute recompute = Recompute::automatic;
  std::vector<std::string> frozen;  ///< shell patterns over tensors' names
  float mtp_weight = 0;
  Index eval_every = 0;     ///< steps; 0 evaluates only before the first step and after the last
  Index max_bad_steps = 3;  ///< non-finite gradients in a row that stop the run
  std::vector<IndexRange> skip_steps;
  Index phase_after = 0;  ///< the step after which this deck takes the run over; 0 for the first deck
  // These end an invocation, and leave the schedule as it is.
  std::optional<Index> stop_after;
  std::optional<double> max_minutes;
  std::filesystem::path init_from;  ///< a run's folder or a checkpoint, for the first weights
};

struct OutputKeys {
  std::filesystem::path dir;  ///< empty if the run writes nothing
  // 0 for never.
  Index checkpoint_every = 0;
  double checkpoint_minutes = 0;
  Index milestone_every = 0;
  Index keep_checkpoints = 2;
  bool keep_best = true;

  bool saves() const { return checkpoint_every > 0 || checkpoint_minutes > 0 || milestone_every > 0; }
};

/// A checked deck, with its overrides applied and its defaults filled in.
struct Deck {
  std::filesystem::path model_folder;  ///< `model.from`; empty for fresh weights
  ModelSpec model;
  DataKeys data;
  PackingKeys packing;
  ParallelKeys parallel;
  bool mdp = true;
  VisionKeys vision;
  std::string backend = "auto";
  Precision precision = Precision::automatic;
  GraphKeys graphs;
  LoraKeys lora;
  OptimizerKeys optimizer;
  TrainKeys train;
  OutputKeys output;
  Settings values;         ///< every key given, and those of config.json below `model`
  std::string own_config;  ///< as a config.json: the model or, with `model.from`, any changed RoPE keys
  std::string resolved;    ///< the whole deck as YAML, with its defaults and with absolute paths

  /// `portable` emulates fp8. That is slower than bf16, so a deck must name it.
  bool needs_fp8_hardware() const { return precision == Precision::fp8 && backend != "portable"; }
};

/// Measuring is training that keeps nothing, so it needs no run length or learning rate. Evaluating needs no
/// training data either, and generating no data at all.
enum class DeckUse : std::uint8_t { train, measure, eval, generate };

/// `overrides` are `dotted.key=value`. Throws `InputError` with the file, line and key.
Deck load_deck(const std::filesystem::path& file, const std::vector<std::string>& overrides = {},
               DeckUse use = DeckUse::train);

/// Markdown tables of the keys, made from their declarations: the deck's own, and those of `model`.
std::string deck_key_reference();
std::string model_key_reference();

}  // namespace sheaf
