#include <CLI/CLI.hpp>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "backend/registry.hpp"
#include "core/error.hpp"
#include "train/bench.hpp"
#include "train/run.hpp"

namespace sheaf {
namespace {

constexpr int failure_status = 1;
constexpr int bad_input_status = 2;

constexpr const char* examples = R"(Examples:
  sheaf train inputs/quickstart.yaml
  sheaf train inputs/quickstart.yaml optimizer.lr=1e-3 train.steps=50
  sheaf eval deck.yaml model.from=Qwen3-0.6B data.eval=held_out.jsonl
  sheaf bench inputs/proxy.yaml)";

/// Only rank 0 prints. It flushes each line, so that a batch job's log is current.
Log lines_to(std::FILE* stream, const World& world) {
  if (world.rank() != 0) return [](std::string_view) {};
  return [stream](std::string_view line) {
    fmt::print(stream, "{}\n", line);
    if (std::fflush(stream) != 0) fail("cannot write the output: {}", std::generic_category().message(errno));
  };
}

/// Prints an error once, however many ranks meet it, and ends all ranks. Returns the status if there is one
/// rank.
int end_with_error(Job* job, std::string_view message, int status) {
  if (job == nullptr || job->size() == 1) {
    fmt::print(stderr, "sheaf: error: {}\n", message);
    return status;
  }
  job->claim_failure();
  fmt::print(stderr, "sheaf: error: rank {}: {}\n", job->rank(), message);
  job->abort(status);
  return status;
}

int run(Job& job, int argc, char** argv) {
  CLI::App app("Trains Mixture-of-Experts language models on packed documents.", "sheaf");
  app.set_version_flag("--version", SHEAF_VERSION);
  app.require_subcommand(1);

  std::string deck_file;
  std::vector<std::string> overrides;
  const auto add_command = [&](const char* name, const char* description) {
    CLI::App* command = app.add_subcommand(name, description);
    command->add_option("deck", deck_file, "A YAML deck")->required();
    command->add_option("overrides", overrides, "Keys that replace the deck's, such as optimizer.lr=3e-4");
    return command;
  };
  const CLI::App* train = add_command("train", "Train the deck's model");
  const CLI::App* eval = add_command("eval", "Print the loss on data.eval as one line of JSON");
  CLI::App* bench = add_command("bench", "Time steps for each graph scope, and the parts of a step");
  BenchOptions options;
  bench->add_option("--steps", options.steps, "Steps in each run; the first quarter is not timed")
      ->check(CLI::Range(2, 1'000'000))
      ->capture_default_str();
  bench->add_option("--backends", options.backends, "Backends to time in turn, such as cpu,portable")
      ->delimiter(',')
      ->allow_extra_args(false);
  bench->add_flag("--deck-only", options.deck_only, "Time the deck's own graphs and no other scope");
  app.footer(examples);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return job.rank() == 0 ? app.exit(error) : 0;  // --help, --version
    reject_input("{}\nRun with --help for more information.", error.what());
  }

  const Deck deck = load_deck(deck_file, overrides, eval->parsed() ? DeckUse::eval : DeckUse::train);
  job.set_timeout(deck.parallel.timeout);

  if (const std::string missing = missing_hardware(); !missing.empty()) fail("{}", missing);
  const Device device;
  const Log out = lines_to(stdout, job);
  const Log err = lines_to(stderr, job);
  // Standard output holds a command's result, which for training is its log.
  if (train->parsed()) train_deck(job, device, deck, out);
  if (eval->parsed()) out(to_json(evaluate_deck(job, device, deck, err)));
  if (bench->parsed()) bench_deck(job, device, deck, options, out, err);
  return 0;
}

}  // namespace
}  // namespace sheaf

int main(int argc, char** argv) {
  using namespace sheaf;
  std::unique_ptr<Job> job;
  // The watchdog runs from inside make_world until inside the job's destructor.
  static std::atomic<Job*> to_end = nullptr;
  try {
    job = make_world(ParallelKeys().timeout, [](const std::string& message) {
      std::_Exit(
          end_with_error(to_end, message + ". If that is too soon, raise parallel.timeout", failure_status));
    });
    to_end = job.get();
    return run(*job, argc, argv);
  } catch (const InputError& error) {
    return end_with_error(job.get(), error.what(), bad_input_status);
  } catch (const std::exception& error) {
    return end_with_error(job.get(), error.what(), failure_status);
  }
}
