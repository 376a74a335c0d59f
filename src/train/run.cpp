#include "train/run.hpp"

#include <cmath>

#include "backend/registry.hpp"
#include "core/error.hpp"
#include "train/inputs.hpp"
#include "train/loop.hpp"

namespace sheaf {

void train_deck(World& world, const Device& device, const Deck& deck, const Log& log) {
  check_same_deck(world, deck);
  const Mesh mesh(world, device, deck);
  const std::unique_ptr<Backend> backend = make_backend(deck.backend, device);
  std::unique_ptr<Plan> plan = plan_run(deck, DeckUse::train, *backend, mesh);
  plan->describe(log);
  const std::unique_ptr<Corpus> corpus = open_training_data(world, deck, log);
  const std::unique_ptr<Corpus> held_out =
      deck.data.eval.empty() ? nullptr : open_on_all_ranks(world, deck.data.eval, deck, log);
  Engine engine(std::move(plan), log);

  std::optional<LineFile> step_file;
  std::optional<LineFile> eval_file;
  if (!deck.output.dir.empty() && world.rank() == 0) {
    step_file.emplace(deck.output.dir / "metrics.jsonl", log);
    if (held_out) eval_file.emplace(deck.output.dir / "eval.jsonl", log);
    log("output: " + deck.output.dir.string());
  }
  ProgressLines progress(log);
  const auto on_step = [&](const StepMetrics& metrics) {
    if (step_file) step_file->append(to_json(metrics));
    progress.add(metrics);
  };
  const auto evaluate_at = [&](Index step) {
    if (!held_out) return;
    const EvalMetrics metrics = evaluate(engine, *held_out);
    if (eval_file) eval_file->append(to_json(metrics, step));
    log(fmt::format("step {:>6}       held-out loss {:.4f} over {} targets", step, metrics.loss,
                    metrics.targets));
  };

  evaluate_at(0);
  evaluate_at(run_steps(engine, *corpus, {on_step, evaluate_at}, log));
}

EvalMetrics evaluate_deck(World& world, const Device& device, const Deck& deck, const Log& log) {
  if (deck.data.eval.empty()) reject_input("there is nothing to evaluate: set data.eval");
  check_same_deck(world, deck);
  const Mesh mesh(world, device, deck);
  const std::unique_ptr<Backend> backend = make_backend(deck.backend, device);
  std::unique_ptr<Plan> plan = plan_run(deck, DeckUse::eval, *backend, mesh);
  plan->describe(log);
  const std::unique_ptr<Corpus> corpus = open_on_all_ranks(world, deck.data.eval, deck, log);
  Engine engine(std::move(plan), log);
  const EvalMetrics metrics = evaluate(engine, *corpus);
  if (!std::isfinite(metrics.loss)) fail("the loss is not finite; check the model's weights");
  return metrics;
}

}  // namespace sheaf
