#include <CLI/CLI.hpp>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "backend/registry.hpp"
#include "checkpoint/export.hpp"
#include "cli/signals.hpp"
#include "core/error.hpp"
#include "train/bench.hpp"
#include "train/generate.hpp"
#include "train/run.hpp"
#include "train/weights.hpp"

namespace sheaf {
namespace {

constexpr int failure_status = 1;
constexpr int bad_input_status = 2;

constexpr const char* examples = R"(Examples:
  sheaf train inputs/quickstart.yaml
  sheaf train inputs/quickstart.yaml optimizer.lr=1e-3 train.steps=50
  sheaf eval deck.yaml model.from=Qwen3-0.6B data.eval=held_out.jsonl
  sheaf generate inputs/quickstart.yaml --prompt "#include"
  sheaf export runs/quickstart my-model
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

void add_generate_options(CLI::App& command, GenerateOptions& options) {
  command.add_option("--prompt", options.prompt, "The text to continue")->required();
  command.add_flag("--chat", options.chat, "Ask the prompt as a user's turn of the model's chat template");
  command.add_option("--max-tokens", options.max_tokens, "Stop after so many, if no end token comes")
      ->check(CLI::Range(1, 1 << 20))
      ->capture_default_str();
  command.add_option("--temperature", options.temperature, "0 takes the likeliest token")
      ->check(CLI::NonNegativeNumber)
      ->capture_default_str();
  command.add_option("--seed", options.seed, "Seeds the sampling")->capture_default_str();
}

void add_export_options(CLI::App& command, ExportOptions& options) {
  command.add_option("run", options.run, "A run's output.dir, or one of its checkpoints")->required();
  command.add_option("folder", options.target, "A new or empty folder")->required();
  command.add_option("--step", options.step, "Export this step's checkpoint instead of the newest");
  command.add_flag("--fp32", options.fp32,
                   "Store the trained tensors in fp32, and not in the source's types");
  command.add_option("--source", options.source, "The run's model.from, if it has moved");
  command.add_option("--tokenizer", options.tokenizer, "The run's tokenizer.json, if it has moved");
}

int run(Job& job, int argc, char** argv, RunOptions run_options) {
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
  CLI::App* train = add_command("train", "Train the deck's model, or continue from its newest checkpoint");
  CLI::App* eval = add_command("eval", "Print the loss on data.eval as one line of JSON");
  CLI::App* generate = add_command("generate", "Print what the model writes after a prompt");
  for (CLI::App* command : {train, eval, generate}) {
    command->add_option("--step", run_options.step,
                        "Use this step's checkpoint instead of the newest; 0 for the run's first weights");
  }
  GenerateOptions generate_options;
  add_generate_options(*generate, generate_options);
  CLI::App* exporter = app.add_subcommand("export", "Write a checkpoint as a Hugging Face model");
  ExportOptions export_options;
  add_export_options(*exporter, export_options);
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

  const Log out = lines_to(stdout, job);
  const Log err = lines_to(stderr, job);
  if (exporter->parsed()) {
    export_model(job, export_options, declared_name, out);
    return 0;
  }

  const DeckUse use = eval->parsed()       ? DeckUse::eval
                      : generate->parsed() ? DeckUse::generate
                                           : DeckUse::train;
  const Deck deck = load_deck(deck_file, overrides, use);
  job.set_timeout(deck.parallel.timeout);

  if (const std::string missing = missing_hardware(); !missing.empty()) fail("{}", missing);
  const Device device;
  // Standard output holds a command's result, which for training is its log.
  if (train->parsed()) train_deck(job, device, deck, out, run_options);
  if (eval->parsed()) out(to_json(evaluate_deck(job, device, deck, err, run_options.step)));
  if (generate->parsed()) out(generate_text(job, device, deck, generate_options, run_options.step, err));
  if (bench->parsed()) bench_deck(job, device, deck, options, out, err);
  return 0;
}

}  // namespace
}  // namespace sheaf

int main(int argc, char** argv) {
  using namespace sheaf;
  const RunOptions run_options{.stop_requested = stop_was_signalled};  // starts the clock
  std::unique_ptr<Job> job;
  // The watchdog runs from inside make_world until inside the job's destructor.
  static std::atomic<Job*> to_end = nullptr;
  try {
    job = make_world(ParallelKeys().timeout, [](const std::string& message) {
      std::_Exit(
          end_with_error(to_end, message + ". If that is too soon, raise parallel.timeout", failure_status));
    });
    to_end = job.get();
    return run(*job, argc, argv, run_options);
  } catch (const InputError& error) {
    return end_with_error(job.get(), error.what(), bad_input_status);
  } catch (const std::exception& error) {
    return end_with_error(job.get(), error.what(), failure_status);
  }
}
