#include "train/start.hpp"

#include "train/origin.hpp"

namespace sheaf {

std::unique_ptr<Engine> start_engine(std::unique_ptr<Plan> plan, const std::optional<Checkpoint>& checkpoint,
                                     const Log& log) {
  const Deck& deck = plan->deck;
  const auto start_from = [&](const Checkpoint& from) {
    check_same_model(from, origin_of(deck, nullptr));
    log("weights: from " + from.folder.string());
    return std::make_unique<Engine>(std::move(plan), log, &from.tensors);
  };
  if (checkpoint) return start_from(*checkpoint);
  if (!deck.train.init_from.empty())
    return start_from(require_checkpoint(plan->mesh.world(), deck.train.init_from, {}, log));
  log(deck.model_folder.empty() ? "weights: fresh" : "weights: from " + deck.model_folder.string());
  return std::make_unique<Engine>(std::move(plan), log);
}

std::unique_ptr<Engine> start_trained_engine(std::unique_ptr<Plan> plan, std::optional<Index> step,
                                             const Log& log) {
  const Deck& deck = plan->deck;
  std::optional<Checkpoint> checkpoint;
  if (step != 0 && (step || !deck.output.dir.empty()))
    checkpoint = find_checkpoint(plan->mesh.world(), deck.output.dir, step, FileKind::weights, log);
  // As when an export is evaluated with the deck that trained it.
  if (checkpoint && !step && has_other_source(checkpoint->manifest.origin, origin_of(deck, nullptr))) {
    log(fmt::format("the run in {} did not start from this model.from, so its checkpoints are not used",
                    deck.output.dir.string()));
    checkpoint.reset();
  }
  return start_engine(std::move(plan), checkpoint, log);
}

}  // namespace sheaf
