#include "train/start.hpp"

#include "train/origin.hpp"

namespace sheaf {

std::optional<Checkpoint> initial_checkpoint(const Plan& plan, const Log& log) {
  if (plan.deck.train.init_from.empty()) return std::nullopt;
  return require_checkpoint(plan.mesh.world(), plan.deck.train.init_from, {}, log);
}

std::unique_ptr<Engine> start_engine(std::unique_ptr<Plan> plan, const std::optional<Checkpoint>& checkpoint,
                                     const Log& log) {
  const Deck& deck = plan->deck;
  if (checkpoint) {
    check_same_model(*checkpoint, origin_of(deck, nullptr));
    log("weights: from " + checkpoint->folder.string());
    return std::make_unique<Engine>(std::move(plan), log, &checkpoint->tensors);
  }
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
  if (!checkpoint) checkpoint = initial_checkpoint(*plan, log);
  return start_engine(std::move(plan), checkpoint, log);
}

}  // namespace sheaf
