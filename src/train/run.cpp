#include "train/run.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "backend/registry.hpp"
#include "check/collectives.hpp"
#include "core/error.hpp"
#include "train/inputs.hpp"
#include "train/origin.hpp"
#include "train/resume.hpp"
#include "train/start.hpp"
#include "train/supervisor.hpp"
#include "train/waste.hpp"

namespace sheaf {
namespace {

/// Locks `output.dir` and keeps its status file current. It does nothing for a run without a folder.
class Output {
 public:
  Output(World& world, const Deck& deck, const Log& log) : world_(world), folder_(deck.output.dir) {
    if (folder_.path().empty()) return;
    if (world.rank() == 0) {
      folder_.check_no_foreign_files();
      lock_.emplace(folder_.path(), log);
    }
    world.gather_text({});
    if (deck.output.saves() && !std::filesystem::exists(FolderLock::file_in(folder_.path()))) {
      reject_input("this rank does not see rank 0's {}; output.dir must be on a file system that all share",
                   folder_.path().string());
    }
    log("output: " + folder_.path().string());
  }

  FolderLock* lock() { return lock_ ? &*lock_ : nullptr; }

  std::optional<Checkpoint> find(std::optional<Index> step, const Log& log) const {
    if (step == 0 || (!step && folder_.path().empty())) return std::nullopt;
    return find_checkpoint(world_, folder_.path(), step, FileKind::optimizer, log);
  }

  bool has_evaluation(Index step) const {
    const bool has_line = lock_ && LineFile::has_line(folder_.evaluations(), step);
    return world_.gather_text(has_line ? "yes" : "").front() == "yes";
  }

  /// Rewinds the folder to `step`. Until this call, the run in it is untouched.
  void continue_after(Index step, const Log& log) {
    has_begun_ = true;
    if (lock_) {
      folder_.set_status(RunStatus::running);
      folder_.remove_partials();
      folder_.set_aside_after(step, log);
    }
    world_.gather_text({});
  }

  void set_status(RunStatus status) const {
    if (lock_) folder_.set_status(status);
  }

  /// The failing rank writes the status itself, since its abort kills rank 0.
  void report_failure() {
    if (folder_.path().empty() || (!has_begun_ && folder_.has_status(RunStatus::finished))) return;
    try {
      if (lock_) lock_->check();
      folder_.set_status(RunStatus::failed, world_.rank());
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first error is the one to report
    }
  }

 private:
  World& world_;
  RunFolder folder_;
  std::optional<FolderLock> lock_;
  bool has_begun_ = false;
};

/// A rate far below the links' shows a group that lacks NVLink, or a fall back to sockets.
void log_experts_rate(const Mesh& mesh, const Log& log) {
  if (mesh.size(Group::expert) == 1) return;
  const double own = check::all_to_all_rate(mesh[Group::expert], mesh.device());
  double slowest = own;
  for (const std::string& text : mesh.world().gather_text(std::to_string(own)))
    slowest = std::min(slowest, std::stod(text));
  log(fmt::format("links: the slowest rank sends {:.3g} GB/s in an all-to-all of the experts' ranks",
                  1e-9 * slowest));
}

RunEnd train_in(Output& output, const Deck& deck, std::unique_ptr<RankState> rank, const RunOptions& options,
                const Log& log) {
  World& world = rank->mesh().world();
  const DataSet data = open_training_data(world, deck, log);
  const Corpus* corpus = data.corpus.get();
  std::optional<Checkpoint> checkpoint = output.find(options.step, log);
  Supervisor::Parts parts{.data = data, .lock = output.lock()};
  if (checkpoint || deck.output.saves()) parts.origin = origin_of(world, deck, *corpus);

  RunState& state = parts.start;
  state = checkpoint ? resumed_state(*checkpoint, deck, data, parts.origin, log) : first_state(deck);
  if (checkpoint) {
    const auto is_held_out = [](const auto& it) {
      return it.first.starts_with("data.eval") || it.first == "data.held_out";
    };
    parts.start_is_evaluated = output.has_evaluation(state.step()) || !deck.data.has_evaluation() ||
                               std::ranges::none_of(checkpoint->manifest.origin.given, is_held_out);
    if (state.finished && parts.start_is_evaluated && state.bad_steps == 0) {
      log(fmt::format(
          "this run has already finished, after step {}. To train on, raise its length, such as train.steps; "
          "to start anew, give another output.dir",
          state.step()));
      return {RunStatus::finished, state.step()};
    }
    log(fmt::format("continuing after step {}", state.step()));
  }

  parts.held_out = open_evaluation_data(world, deck, log);
  const Corpus* held_out = parts.held_out.corpus.get();
  // Another device or version might choose other sizes, and so other bits.
  std::optional<Sizes> sizes =
      checkpoint ? recorded_sizes(checkpoint->manifest.origin, parts.origin, world.size()) : std::nullopt;
  rank = plan_rank(deck, DeckUse::train, rank->backend(), rank->mesh(),
                   std::max(corpus->largest_image(), held_out ? held_out->largest_image() : 0), &sizes);
  record_sizes(sizes.value(), world.size(), parts.origin);
  describe_run(deck, *rank, log);
  if (!state.finished) warn_of_waste(deck, *rank, schedule_of(deck, *corpus, state), log);
  const StartedRun run{parts.origin, checkpoint ? std::optional(state.updates) : std::nullopt};
  if (!checkpoint) checkpoint = initial_checkpoint(world, deck, corpus, log);
  const std::unique_ptr<Engine> engine = start_engine(deck, std::move(rank), checkpoint, log, &run);
  if (checkpoint) parts.carried = unused_weights(engine->rank(), checkpoint->tensors);
  checkpoint.reset();
  log_experts_rate(engine->rank().mesh(), log);
  output.continue_after(state.step(), log);
  return Supervisor(*engine, parts, options, log).run();
}

}  // namespace

RunEnd train_deck(World& world, const Device& device, const Deck& deck, const Log& log,
                  const RunOptions& options) {
  check_same_deck(world, deck);
  const Mesh mesh(world, device, deck.parallel, deck.model.layout_needs());
  const std::unique_ptr<Backend> backend = make_backend(deck.backend, device);
  Output output(world, deck, log);
  try {
    // Before the data, which can take long to open, so that a run that cannot fit ends at once.
    std::unique_ptr<RankState> rank = plan_rank(deck, DeckUse::train, *backend, mesh);
    const RunEnd end = train_in(output, deck, std::move(rank), options, log);
    output.set_status(end.status);
    return end;
  } catch (const LinkError&) {
    throw;  // the status stays as after a kill, so that a batch script tries again
  } catch (const std::exception&) {
    output.report_failure();
    throw;
  }
}

EvalMetrics evaluate_deck(World& world, const Device& device, const Deck& deck, const Log& log,
                          std::optional<Index> step) {
  if (!deck.data.has_evaluation())
    reject_input("there is nothing to evaluate: set data.eval or data.held_out");
  check_same_deck(world, deck);
  const Mesh mesh(world, device, deck.parallel, deck.model.layout_needs());
  const std::unique_ptr<Backend> backend = make_backend(deck.backend, device);
  const auto [corpus, sets] = open_evaluation_data(world, deck, log);
  ChosenWeights weights = choose_weights(world, deck, corpus.get(), step, log);
  if (deck.data.held_out && weights.step > 0)
    check_same_split(*weights.checkpoint, deck,
                     *open_training_data(world, deck, [](std::string_view) {}).corpus);
  std::unique_ptr<RankState> rank = plan_rank(deck, DeckUse::eval, *backend, mesh, corpus->largest_image());
  describe_run(deck, *rank, log);
  const std::unique_ptr<Engine> engine =
      start_engine(deck, std::move(rank), std::exchange(weights.checkpoint, {}), log);
  LoopControl passive;
  EvalMetrics metrics = evaluate(*engine, sets, passive, log).value();
  metrics.step = weights.step;
  metrics.rank = world.rank();
  if (!std::isfinite(metrics.loss)) fail("the loss is not finite; check the model's weights");
  return metrics;
}

}  // namespace sheaf
