#include <CLI/CLI.hpp>
#include <cstdio>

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

/// Flushes each line, so that a batch job's log is current.
Log lines_to(std::FILE* stream) {
  return [stream](std::string_view line) {
    fmt::print(stream, "{}\n", line);
    std::fflush(stream);
  };
}

int run(int argc, char** argv) {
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
    return app.exit(error) == 0 ? 0 : bad_input_status;
  }

  const Deck deck = load_deck(deck_file, overrides, eval->parsed() ? DeckUse::eval : DeckUse::train);
  if (const std::string missing = missing_hardware(); !missing.empty()) fail("{}", missing);
  const Device device;
  // Standard output holds a command's result, which for training is its log.
  if (train->parsed()) train_deck(device, deck, lines_to(stdout));
  if (eval->parsed()) lines_to(stdout)(to_json(evaluate_deck(device, deck, lines_to(stderr))));
  if (bench->parsed()) bench_deck(device, deck, options, lines_to(stdout), lines_to(stderr));
  return 0;
}

}  // namespace
}  // namespace sheaf

int main(int argc, char** argv) {
  try {
    return sheaf::run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "sheaf: error: %s\n", error.what());
    return dynamic_cast<const sheaf::InputError*>(&error) != nullptr ? sheaf::bad_input_status
                                                                     : sheaf::failure_status;
  }
}
