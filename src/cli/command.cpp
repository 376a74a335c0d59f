#include "cli/command.hpp"

namespace sheaf {

std::vector<Option> DeckArguments::options_with(std::vector<Option> others) {
  others.insert(others.begin(),
                {{"deck", &file, "A YAML deck", true},
                 {"overrides", &overrides, "Keys that replace the deck's, such as optimizer.lr=3e-4"}});
  return others;
}

Deck DeckArguments::load(const Shell& shell, DeckUse use) const {
  Deck deck = load_deck(file, overrides, use);
  shell.job.set_timeout(deck.parallel.timeout);
  return deck;
}

Option step_option(std::optional<Index>& step) {
  return {"--step", &step, "Use this step's checkpoint instead of the newest; 0 for the run's first weights"};
}

}  // namespace sheaf
