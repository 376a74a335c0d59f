#include "cli/link_options.hpp"
#include "tools/bench/projection.hpp"

namespace sheaf {
namespace {

struct Arguments : DeckArguments, BenchOptions, ProjectionOptions {
  bool merge = false;
};

void merge(const Arguments& given, const Shell& shell) {
  if (given.steps || given.ranks || !given.backends.empty() || !given.precisions.empty() || given.deck_only ||
      !given.machine_name.empty() || !given.files.json.empty())
    reject_input("--merge times nothing, so the only other option that it takes is --chart");
  std::vector<std::string> paths = given.overrides;
  paths.insert(paths.begin(), given.file);
  if (shell.job.rank() == 0) merge_bench_files(paths, given.files.chart, shell.out);
}

void project(const Arguments& given, const Deck& deck, const Shell& shell) {
  if (shell.job.size() > 1) reject_input("--ranks models the other ranks, so start it without a launcher");
  if (!given.backends.empty() || !given.precisions.empty() || !given.machine_name.empty() ||
      !given.files.chart.empty()) {
    reject_input(
        "--ranks projects one backend and precision, the deck's, and takes neither --name nor --chart");
  }
  check_links(given.links);
  given.files.prepare();
  const Projection projection = project_deck(Device(), deck, given, given, shell.err);
  print_projection(projection, given, shell.out);
  given.files.write_json(projection_json(projection, given));
}

void measure(Arguments& given, const Shell& shell) {
  if (given.file.ends_with(".json") && is_bench_file(given.file))
    reject_input("{} holds results, and is no deck; give --merge to compare such files", given.file);
  const Deck deck = given.load(shell, DeckUse::measure);
  given.deck_name = std::filesystem::path(given.file).stem().string();
  require_hardware();
  if (given.ranks) return project(given, deck, shell);
  if (given.links != Links() || given.mean_load != 1 || given.worst_load != 0)
    reject_input("the links and the load are those of a projection; give --ranks");
  bench_deck(shell.job, Device(), deck, given, shell.out, shell.err);
}

}  // namespace

Command bench_command() {
  const auto given = std::make_shared<Arguments>();
  return {
      .name = "bench",
      .summary = "Time a deck's steps and their parts over backends, precisions and graph scopes",
      .examples = {"inputs/proxy.yaml", "inputs/qwen3_5_35b_h100.yaml --ranks 16",
                   "inputs/quickstart.yaml --backends cpu,portable --precisions fp32,bf16 --json here.json",
                   "--merge here.json there.json --chart both.svg"},
      .options = given->options_with(with_link_options(
          given->links,
          {{"--steps",
            &given->steps,
            "Steps in each run, 20 or in a projection 4; the first quarter is not timed",
            false,
            {{2, 1'000'000}}},
           {"--backends", &given->backends, "Backends to time in turn, such as cpu,portable"},
           {"--precisions", &given->precisions, "Precisions to time on each backend, such as bf16,fp8"},
           {"--deck-only", &given->deck_only, "Time the deck's own graphs and no other scope"},
           {"--json", &given->files.json, "Save the results, with the hardware and versions"},
           {"--chart", &given->files.chart, "Draw the results as SVG"},
           {"--name", &given->machine_name, "What to call this machine; by default its hardware"},
           {"--merge", &given->merge, "Time nothing, and compare the JSON files given in place of a deck"},
           {"--ranks",
            &given->ranks,
            "Project a job of so many ranks from one rank of each stage",
            false,
            {{1, 65536}}},
           {"--load",
            &given->mean_load,
            "In a projection, a rank's rows for its experts over the mean",
            false,
            {{0, 65536}}},
           {"--worst-load",
            &given->worst_load,
            "The same in its worst layer; 0 for --load",
            false,
            {{0, 65536}}}})),
      .run = [given](const Shell& shell) { given->merge ? merge(*given, shell) : measure(*given, shell); }};
}

}  // namespace sheaf
