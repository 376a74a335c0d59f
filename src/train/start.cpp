#include "train/start.hpp"

#include "checkpoint/base_digest.hpp"
#include "checkpoint/provenance.hpp"
#include "train/origin.hpp"

namespace sheaf {
namespace {

/// Such a deck names weights to read, and no run whose checkpoints could be missing.
bool names_weights_alone(const Deck& deck) {
  const bool has_run = !deck.data.train.empty() || deck.data.synthetic || deck.values.contains("output.dir");
  return !has_run && !(deck.model_folder.empty() && deck.train.init_from.empty());
}

std::string first_weights(const Deck& deck) {
  if (!deck.train.init_from.empty()) return "those of " + deck.train.init_from.string();
  return deck.model_folder.empty() ? "fresh, random ones" : "those of " + deck.model_folder.string();
}

}  // namespace

std::optional<Checkpoint> initial_checkpoint(World& world, const Deck& deck, const Corpus* corpus,
                                             const Log& log) {
  if (deck.train.init_from.empty()) return std::nullopt;
  Checkpoint checkpoint = require_checkpoint(world, deck.train.init_from, {}, log);
  check_same_model(checkpoint, deck, corpus);
  check_same_markup(checkpoint, deck, true);
  return checkpoint;
}

ChosenWeights choose_weights(World& world, const Deck& deck, const Corpus* corpus, std::optional<Index> step,
                             const Log& log) {
  const std::string folder = deck.output.dir.string();
  std::optional<Checkpoint> checkpoint;
  if (step != 0 && (step || !folder.empty()))
    checkpoint = find_checkpoint(world, folder, step, FileKind::weights, log);
  if (checkpoint && (step || !has_other_source(world, checkpoint->manifest.origin, deck))) {
    check_same_model(*checkpoint, deck, corpus);
    check_same_markup(*checkpoint, deck, false);
    const Index found = checkpoint->manifest.state.step();
    return {std::move(checkpoint), found};
  }
  if (!step && !names_weights_alone(deck)) {
    reject_input(
        "{}. Give the run's folder in output.dir, or --step 0 (from_step in the library) for the weights "
        "before training: {}",
        checkpoint       ? fmt::format("the run in {} did not start from this model.from{}", folder,
                                 deck.lora.from.empty() ? "" : " and lora.from")
        : folder.empty() ? "this deck saves no checkpoint"
                         : fmt::format("there is no checkpoint in {}", folder),
        first_weights(deck));
  }
  checkpoint = initial_checkpoint(world, deck, corpus, log);
  if (checkpoint && names_weights_alone(deck)) check_same_markup(*checkpoint, deck, false);
  return {std::move(checkpoint)};
}

std::unique_ptr<Engine> start_engine(const Deck& deck, std::unique_ptr<RankState> rank,
                                     const std::optional<Checkpoint>& checkpoint, const Log& log,
                                     const StartedRun* run) {
  if (checkpoint) {
    log("weights: from " + checkpoint->folder.string());
  } else {
    if (deck.lora.from.empty()) check_no_adapter(deck.model_folder);
    log(deck.model_folder.empty() ? "weights: fresh" : "weights: from " + deck.model_folder.string());
    if (!deck.lora.from.empty()) log("adapter: from " + deck.lora.from.string());
  }
  const RunOrigin* before = checkpoint ? &checkpoint->manifest.origin : nullptr;
  const bool compares = before != nullptr && before->fixed.contains(base_key);
  const bool saves = run != nullptr && deck.output.saves();
  const bool records = saves && (deck.lora.rank > 0 || !deck.train.frozen.empty() || deck.vision.freeze);
  // The digest is made of the same reads as the weights, so it is known only after them.
  BaseDigest base(compares || records ? deck.model_folder : "", deck.data.cache);
  World& world = rank->mesh().world();
  auto engine = std::make_unique<Engine>(deck, std::move(rank), log,
                                         Start{checkpoint ? &checkpoint->tensors : nullptr,
                                               run != nullptr ? run->updates : std::nullopt, &base, saves});
  const std::string digest = base.finish(world);
  if (compares && digest != before->fixed.at(base_key)) {
    reject_input(
        "{} leaves its frozen weights to model.from, which must have the files that {} had: {}",
        checkpoint->folder.string(), before->source.string(),
        describe_change(base_key, before->fixed, digest.empty() ? Settings() : Settings{{base_key, digest}}));
  }
  if (records && !digest.empty()) run->origin.fixed[base_key] = digest;
  return engine;
}

}  // namespace sheaf
