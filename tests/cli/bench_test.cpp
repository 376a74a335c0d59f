#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>

#include "backend/registry.hpp"
#include "cli/user.hpp"

namespace sheaf::test {
namespace {

namespace fs = std::filesystem;
using Catch::Approx;
using Catch::Matchers::ContainsSubstring;
using nlohmann::json;

std::size_t count_of(const std::string& text, const std::string& word) {
  std::size_t count = 0;
  for (auto at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) ++count;
  return count;
}

/// A user with a saved result in `a.json`, and `b.json` as another machine's copy of it.
class Merger : public User {
 public:
  Merger() : record(json::parse(read_file(source_dir() / "tests/fixtures/bench/v1.json"))) {
    write("a.json", record.dump());
    record["name"] = "other";
  }

  Outcome merge(const std::string& options = "--chart chart.svg") const {
    write("b.json", record.dump());
    return sheaf("bench --merge a.json b.json " + options);
  }

  json record;
};

TEST_CASE("bench saves each backend's times, and the losses that training gives") {
  const User user;
  const std::string fastest = backend_names().front();
  const Outcome outcome =
      user.succeed("bench deck.yaml train.steps=null --steps 3 --deck-only --precisions bf16 " +
                   ("--backends " + fastest) + ",portable --json new/a.json --chart a.svg");
  const json record = json::parse(user.read("new/a.json"));
  CHECK(record.at("version") == 1);
  CHECK(record.at("machine").at("versions").contains("Kokkos"));
  const json& runs = record.at("runs");
  REQUIRE(runs.size() == 2);
  CHECK(runs[1].at("backend") == "portable");
  CHECK(runs[0].at("peak_tflops") == runs[1].at("peak_tflops"));

  user.succeed("train deck.yaml train.steps=3 precision=bf16");
  const std::vector<json> steps = user.records("runs/deck/metrics.jsonl");
  const json& timed = runs[0].at("steps").at(0);
  CHECK(timed.at("losses") == json{steps[0]["loss"], steps[1]["loss"], steps[2]["loss"]});
  CHECK(timed.at("grad_norm") == steps[0]["grad_norm"]);

  // The file holds all that the comparison and the chart show.
  const std::string merged = user.succeed("bench --merge new/a.json --chart b.svg").out;
  CHECK(merged.ends_with(outcome.out.substr(outcome.out.find("\ndeck: means"))));
  CHECK(user.read("a.svg") == user.read("b.svg"));
  CHECK_THAT(user.read("a.svg"), ContainsSubstring(">100%</text>"));
}

TEST_CASE("bench says how many blocks it recomputed") {
  const User user;
  const std::string bench = "bench deck.yaml --steps 2 --deck-only --json a.json ";
  CHECK(user.succeed(bench).out.find("0 of 4 blocks recomputed") != std::string::npos);
  CHECK(user.succeed(bench + "train.recompute=true").out.find("4 of 4 blocks recomputed") !=
        std::string::npos);
  CHECK(json::parse(user.read("a.json")).at("runs").at(0).at("recomputed_blocks") == 4);
}

TEST_CASE("bench shows the parts of every stage of a pipeline") {
  const User user;
  const fs::path launch = program().parent_path() / "launch";
  if (!fs::exists(launch)) SKIP("this build has no MPI");
  const std::string command = "cd " + shell_word(user.path()) + " && OMP_NUM_THREADS=1 " +
                              shell_word(launch) + " 2 " + shell_word(program()) +
                              " bench deck.yaml data.cache=cache parallel.pipeline=2 --steps 2 --deck-only "
                              "--json a.json >stdout 2>&1 </dev/null";
  REQUIRE(std::system(command.c_str()) == 0);
  CHECK_THAT(user.read("stdout"), ContainsSubstring("stage 1, ms"));
  const json record = json::parse(user.read("a.json"));
  std::map<std::string, std::pair<bool, bool>> stages;
  for (const json& part : record.at("runs").at(0).at("parts")) {
    const std::vector<double> ms = part.at("stage_ms");
    stages[part.at("name")] = {ms.at(0) > 0, ms.at(1) > 0};
    CHECK(part.at("ms").get<double>() == Approx((ms[0] + ms[1]) / 2));
  }
  CHECK(stages["delta mixer"] == std::pair(true, false));
  CHECK(stages["attention"] == std::pair(false, true));
  CHECK(stages["head and loss"] == std::pair(false, true));
  CHECK(stages["exchanges"] == std::pair(true, true));
}

TEST_CASE("a merge fails if a loss or the gradient is further off than its precision allows") {
  Merger user;
  const json sound = user.record;
  struct Case {
    const char* precision;
    const char* place;
    double factor;
    int status;
  };
  for (const Case& it : {Case{"fp32", "/losses/2", 1.003, 1},
                         {"bf16", "/losses/2", 1.003, 0},
                         {"bf16", "/losses/0", 0.98, 1},
                         {"fp8", "/losses/0", 0.98, 0},
                         {"bf16", "/grad_norm", 1.2, 1},
                         {"fp8", "/losses/1", std::nan(""), 1}}) {
    CAPTURE(it.precision, it.place, it.factor);
    user.record = sound;
    user.record["runs"][0]["precision"] = it.precision;
    json& value = user.record["runs"][0]["steps"][0][json::json_pointer(it.place)];
    value = value.get<double>() * it.factor;
    const Outcome outcome = user.merge();
    CHECK(outcome.status == it.status);
    CHECK(count_of(outcome.out, "means over") == 1);
    CHECK(count_of(outcome.err, "on other") == static_cast<std::size_t>(it.status));
    CHECK(count_of(user.read("chart.svg"), "disagree") == static_cast<std::size_t>(it.status));
  }
}

TEST_CASE("a merge keeps different decks apart, and says how they differ") {
  Merger user;
  user.record["deck"]["packing.token_budget"] = "77";
  for (json& run : user.record["runs"]) {
    for (json& step : run["steps"]) step["losses"][0] = 1;
  }
  const Outcome outcome = user.merge();
  CHECK(outcome.status == 0);
  CHECK(count_of(outcome.out, "means over") == 2);
  CHECK(count_of(user.read("chart.svg"), "Tokens per second") == 2);
  for (const std::string& text : {outcome.out, user.read("chart.svg")})
    CHECK_THAT(text, ContainsSubstring("packing.token_budget: 77"));
}

TEST_CASE("names stay text in the tables and the chart, and files of one machine are told apart") {
  Merger user;
  user.record["name"] = "<b>a|b&\"\n\x1b*é";
  user.record["deck_name"] = "</text>";
  user.write("a.json", user.record.dump());
  CHECK_THAT(user.merge().out,
             ContainsSubstring(R"(| b.json: \<b\>a\|b\&"  \*é |)") && !ContainsSubstring("\x1b"));
  CHECK_THAT(user.read("chart.svg"), ContainsSubstring(">a.json: &#60;b&#62;a|b&#38;&#34;  *é</text>") &&
                                         ContainsSubstring(">&#60;/text&#62;</text>"));
}

TEST_CASE("a long name takes more lines of the chart, and a wide one keeps the table's columns") {
  Merger user;
  const auto chart_with = [&](const std::string& name) {
    user.record["name"] = name;
    REQUIRE(user.merge().status == 0);
    return user.read("chart.svg");
  };
  CHECK_THAT(chart_with("16 × NVIDIA H100 80GB HBM3 (data 4, context 2, pipeline 2)"),
             ContainsSubstring(">16 × NVIDIA H100 80GB HBM3") &&
                 ContainsSubstring("4, context 2, pipeline 2)<") && !ContainsSubstring("…"));
  // Helvetica's W is 0.944 of the font's 12 pixels, and the axis starts after 256.
  CHECK_THAT(chart_with(std::string(30, 'W')), !ContainsSubstring(std::string(23, 'W')));

  user.record["name"] = "abcdef";
  std::string narrow = user.merge().out;
  for (std::size_t at = 0; (at = narrow.find("abcdef")) != std::string::npos;)
    narrow.replace(at, 6, "計算機");
  user.record["name"] = "計算機";
  CHECK(user.merge().out == narrow);
}

TEST_CASE("bench refuses wrong files and options, and overwrites no input") {
  Merger user;
  fs::create_symlink("a.json", user / "link.svg");
  const std::string text = user.read("a.json");
  user.write("cut.json", text.substr(0, text.size() / 2));
  user.write("marked.json", "\xef\xbb\xbf" + text + "\r\n");
  CHECK(user.succeed("bench --merge marked.json").out == user.succeed("bench --merge a.json").out);
  user.record["version"] = 2;
  user.write("newer.json", user.record.dump());
  user.record["version"] = 1;
  user.record["runs"][0]["baseline"] = 99;
  user.write("unsound.json", user.record.dump());
  const std::string inputs = user.read("deck.yaml") + user.read("train.jsonl") + text;

  const std::vector<std::pair<std::string, std::string>> cases{
      {"--merge a.json --chart a.json", "--chart a.json"},
      {"--merge a.json --chart link.svg", "--chart link.svg"},
      {"--merge a.json --chart a.png", ".svg"},
      {"a.json marked.json", "give --merge"},
      {"--merge a.json --json a.json", "--merge"},
      {"--merge a.json absent.json", "absent.json"},
      {"--merge cut.json", "cut.json"},
      {"--merge deck.yaml", "deck.yaml"},
      {"--merge newer.json", "version 2"},
      {"--merge unsound.json", "unsound.json"},
      {"deck.yaml --json deck.yaml", "--json deck.yaml"},
      {"deck.yaml --json train.jsonl", "--json train.jsonl"},
      {"deck.yaml --json x --chart ./x", "both"},
      {"deck.yaml --precisions fp16", "fp16"},
      {"deck.yaml --backends portable --precisions fp32,fp8", "fp8"}};
  for (const auto& [arguments, cause] : cases) {
    const Outcome outcome = user.sheaf("bench " + arguments);
    CAPTURE(arguments);
    CHECK(outcome.status == 2);
    CHECK_THAT(outcome.err, ContainsSubstring(cause));
    CHECK(outcome.out.empty());
  }
  CHECK(user.read("deck.yaml") + user.read("train.jsonl") + user.read("a.json") == inputs);
}

}  // namespace
}  // namespace sheaf::test
