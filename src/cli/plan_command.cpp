#include <charconv>

#include "checkpoint/provenance.hpp"
#include "cli/link_options.hpp"
#include "core/error.hpp"
#include "data/verify.hpp"
#include "report/text.hpp"
#include "tools/plan/report.hpp"
#include "tools/plan/step_records.hpp"
#include "tools/plan/target.hpp"
#include "tools/plan/token_text.hpp"

namespace sheaf {
namespace {

struct Arguments : DeckArguments, PlanOptions {
  std::string record;
  std::optional<Index> step;
  bool verify = false;
  bool json = false;
};

void show_record(const Deck& deck, std::string_view place, const Shell& shell) {
  const std::size_t colon = place.rfind(':');
  const char* const end = place.data() + place.size();
  Index line = -1;
  if (colon == std::string_view::npos || std::from_chars(place.data() + colon + 1, end, line).ptr != end ||
      line < 0)
    reject_input("--record: give a file and a line, such as train.jsonl:1, and not '{}'", place);
  const DocumentTokens document = find_record(deck, place.substr(0, colon), line);
  TokenText(deck, shell.err).list(document, shell.out);
}

void verify(const Deck& deck, const Log& out, const Log& err) {
  // One line for each fault.
  const Verified read = verify_data(deck, [&](std::string_view fault) { out(printable(fault)); }, err);
  const std::string good = fmt::format("good documents: {}, with images: {}, in files: {}", read.documents,
                                       read.images, read.files);
  if (read.faults > 0)
    reject_input("the data has {} fault{}; {}", read.faults, read.faults == 1 ? "" : "s", good);
  err("verified: no fault; " + good);
}

void plan(const Arguments& given, const Shell& shell) {
  const Deck deck = given.load(shell, DeckUse::train);
  if (shell.job.size() > 1)
    reject_input("start `sheaf plan` without a launcher, and give --ranks {}", shell.job.size());
  if (given.json && !given.record.empty()) reject_input("--record prints no JSON; leave out --json");
  if (given.step && !given.record.empty()) reject_input("give --step or --record, and not both");
  if (deck.lora.from.empty()) check_no_adapter(deck.model_folder);
  // First, since opening the data stops at its first fault.
  if (given.verify) verify(deck, given.json ? shell.err : shell.out, shell.err);
  if (!given.record.empty()) return show_record(deck, given.record, shell);
  if (given.step) {
    const std::vector<StepRecord> records = records_of_step(deck, *given.step, shell.err);
    return given.json ? shell.out(to_json(records)) : print_records(records, shell.out);
  }
  check_links(given.links);
  const PlanReport report = plan_deck(deck, given, shell.err);
  given.json ? shell.out(to_json(report)) : print_plan(report, shell.out);
}

}  // namespace

Command plan_command() {
  const auto given = std::make_shared<Arguments>();
  return {
      .name = "plan",
      .summary = "Check the deck and data; show the packs, and each rank's memory and traffic; train nothing",
      .examples = {"inputs/qwen3_5_35b_h100.yaml --gpu h100 --ranks 16",
                   "inputs/quickstart.yaml parallel.context=2", "deck.yaml --record chats.jsonl:12",
                   "deck.yaml --step 4120", "deck.yaml --verify"},
      .options = given->options_with(with_link_options(
          given->links,
          {{"--ranks",
            &given->ranks,
            "Plan for so many ranks; by default, the fewest that the layout takes",
            false,
            {{1, most_planned_ranks}}},
           {"--gpu", &given->gpu, "Plan for another device: " + gpu_names() + ", or a size such as 40GiB"},
           {"--packs", &given->packs, "Draw the first so many packs", false, {{0, 256}}},
           {"--layouts", &given->layouts, "List up to so many layouts that fit", false, {{0, 1000}}},
           {"--record", &given->record, "FILE:LINE; show only that record's tokens, with the targets marked"},
           {"--step",
            &given->step,
            "List only that step's records, by file and line",
            false,
            {{1, Index{1} << 53}}},
           {"--verify", &given->verify, "First read every record and image, and list the bad ones"},
           {"--json", &given->json, "Print the plan as one line of JSON"}})),
      .run = [given](const Shell& shell) { plan(*given, shell); }};
}

}  // namespace sheaf
