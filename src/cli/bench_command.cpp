#include "cli/command.hpp"
#include "train/bench.hpp"

namespace sheaf {

Command bench_command() {
  struct Arguments : DeckArguments, BenchOptions {};
  const auto given = std::make_shared<Arguments>();
  return {.name = "bench",
          .summary = "Time steps for each graph scope, and the parts of a step",
          .examples = {"inputs/proxy.yaml", "inputs/quickstart.yaml --backends cpu,portable"},
          .options = given->options_with(
              {{"--steps",
                &given->steps,
                "Steps in each run; the first quarter is not timed",
                false,
                {{2, 1'000'000}}},
               {"--backends", &given->backends, "Backends to time in turn, such as cpu,portable"},
               {"--deck-only", &given->deck_only, "Time the deck's own graphs and no other scope"}}),
          .run = [given](const Shell& shell) {
            const Deck deck = given->load(shell, DeckUse::train);
            require_hardware();
            bench_deck(shell.job, Device(), deck, *given, shell.out, shell.err);
          }};
}

}  // namespace sheaf
