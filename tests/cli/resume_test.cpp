// A run that is stopped, killed or moved to other ranks ends as if nothing had happened.

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <csignal>
#include <thread>

#include "checkpoint/manifest.hpp"
#include "cli/runs.hpp"
#include "core/random.hpp"
#include "io/folder_lock.hpp"

namespace sheaf::test {
namespace {

namespace fs = std::filesystem;
using Catch::Matchers::ContainsSubstring;
using nlohmann::json;
using Names = std::vector<std::string>;

void check_same_bits(const Trainer& user, const std::string& dir, const std::string& expected) {
  CHECK(user.metrics(dir) == user.metrics(expected));
  CHECK((user.tensors(dir) == user.tensors(expected)));
}

void flip_last_bit(const Trainer& user, const std::string& file, std::size_t from_end = 1) {
  std::string bytes = user.read(file);
  bytes.at(bytes.size() - from_end) ^= 1;
  user.write(file, bytes);
}

TEST_CASE("a run that stops after every step equals the uninterrupted one bit for bit") {
  const Trainer user;
  const std::string keys = std::string("data.eval=eval.jsonl train.eval_every=4 ") +
                           GENERATE("precision=bf16", "optimizer.moments=bf16",
                                    "packing.policy=greedy train.packs_per_step=5 train.packs_per_pass=1");
  user.complete("whole", keys);
  const std::size_t steps = user.metrics("whole").size();
  for (std::size_t step = 1; step <= steps; ++step) {
    user.complete("out", fmt::format("{} train.stop_after={}", keys, step));
    CHECK(user.metrics("out").size() == step);
    CHECK(user.read("out/status") == (step < steps ? "stopped\n" : "finished\n"));
  }
  check_same_bits(user, "out", "whole");
  CHECK(user.read("out/eval.jsonl") == user.read("whole/eval.jsonl"));
}

TEST_CASE("a mix with a held-out share resumes bit for bit, and only with its shares") {
  const Trainer user;
  const auto keys = [](int share, const std::string& more = "") {
    return fmt::format(
        "'data.train=[{{path: train.jsonl, share: 2}}, {{path: eval.jsonl, share: {}}}]' "
        "data.held_out=0.2 train.steps=null train.epochs=2 train.packs_per_step=16 {}",
        share, more);
  };
  user.complete("whole", keys(3));
  user.complete("out", keys(3, "train.stop_after=1"));
  const Outcome changed = user.train("out", keys(4));
  CHECK(changed.status == 2);
  CHECK_THAT(changed.err, ContainsSubstring("share was 2, 3"));
  user.complete("out", keys(3));
  check_same_bits(user, "out", "whole");
  const json evaluated = json::parse(user.succeed("eval deck.yaml output.dir=out " + keys(3)).out);
  CHECK(evaluated.at("loss") == user.records("whole/eval.jsonl").back().at("loss"));
}

TEST_CASE("a mix whose epochs differ in their tokens has finished with its last step") {
  const Trainer user;
  // The second source gives three documents an epoch: 2 + 3 + 2 tokens, and then 3 + 2 + 3.
  user.write("a.jsonl", "{\"text\": \"aaaaaaa\"}\n");
  user.write("b.jsonl", "{\"text\": \"b\"}\n{\"text\": \"bb\"}\n");
  const std::string keys =
      "'data.train=[{path: a.jsonl, share: 1}, {path: b.jsonl, share: 1}]' data.shuffle=false "
      "data.eval=eval.jsonl train.eval_every=1 output.checkpoint_every=1";
  user.complete("out", keys);
  const std::vector<json> steps = user.metrics("out");
  REQUIRE(steps.size() == 2);
  CHECK(steps[0].at("tokens") == 8 + 7);
  CHECK(steps[1].at("tokens") == 8 + 8);
  CHECK(user.records("out/eval.jsonl").size() == 3);
  const auto files = user.files("out");
  CHECK_THAT(user.complete("out", keys), ContainsSubstring("already finished"));
  CHECK((user.files("out") == files));
}

TEST_CASE("the packer's pending document is not lost") {
  const Trainer user;
  user.write("train.jsonl",
             "{\"text\": \"aaaa\"}\n{\"text\": \"bbbbb\"}\n{\"text\": \"c\"}\n{\"text\": \"dddddd\"}\n");
  for (const char* last : {"1", "4", "null"}) {
    user.complete("out", fmt::format("packing.policy=greedy packing.token_budget=8 data.shuffle=false "
                                     "train.packs_per_step=1 train.stop_after={}",
                                     last));
  }
  std::vector<int> tokens;
  for (const json& step : user.metrics("out")) tokens.push_back(step.at("tokens"));
  CHECK(tokens == std::vector{5, 6 + 2, 7, 5, 6 + 2, 7});
}

TEST_CASE("a run continues on other layouts, with the same packs") {
  const Trainer user;
  user.complete("whole");
  user.complete("out", "train.stop_after=3", 4);
  user.complete("out", "train.stop_after=6 parallel.context=2 parallel.pipeline=2", 4);
  user.complete("out", "train.stop_after=8 parallel.shard=weights", 3);
  user.complete("out", "train.stop_after=9 parallel.tensor=2 parallel.expert=2", 4);
  user.complete("out", "train.stop_after=11 backend=portable", 3);
  user.complete("out");
  check_same_steps(user.metrics("out"), user.metrics("whole"));

  std::size_t tokens = 0;
  for (const json& step : user.metrics("out")) tokens += step.at("tokens").get<std::size_t>();
  for (const json& record : user.records("train.jsonl"))
    tokens -= 2 * (record.at("text").get<std::string>().size() + 1);
  CHECK(tokens == 0);
}

TEST_CASE("a run with sharded weights resumes bit for bit") {
  const Trainer user;
  const std::string keys =
      std::string("parallel.shard=weights precision=bf16 optimizer.moments=bf16 train.packs_per_pass=1 ") +
      GENERATE("", "lora.rank=2");
  user.complete("whole", keys, 2);
  user.complete("out", keys + " train.stop_after=5", 2);
  user.complete("out", keys, 2);
  check_same_bits(user, "out", "whole");
}

TEST_CASE("a run continues with other stages, and evaluates on them") {
  const Trainer user;
  const std::string keys =
      "model.num_hidden_layers=5 model.layer_types=null model.full_attention_interval=2 ";
  const std::string interleaved = "parallel.pipeline=2 parallel.virtual_stages=2";
  user.complete("whole", keys + "data.eval=eval.jsonl");
  user.complete("out", keys + "train.stop_after=3 parallel.expert=2 " + interleaved, 4);
  user.complete("out", keys + "train.stop_after=6 parallel.pipeline=3", 3);
  user.complete("out", keys + "train.stop_after=8");
  user.complete("out", keys + "data.eval=eval.jsonl 'parallel.stage_layers=[1,2,1,1]' " + interleaved, 2);
  check_same_steps(user.metrics("out"), user.metrics("whole"));
  const auto loss = [&](const std::string& dir) {
    return user.records(dir + "/eval.jsonl").back().at("loss").get<double>();
  };
  CHECK(std::abs(loss("out") / loss("whole") - 1) < 1e-5);
}

TEST_CASE("moments in bf16 move between layouts, and to and from fp32") {
  const Trainer user;
  const std::string rounded = " optimizer.moments=bf16";
  user.complete("whole", "train.stop_after=3" + rounded);
  user.complete("whole", "train.stop_after=6");
  user.complete("whole", rounded);
  user.complete("out", "train.stop_after=2 parallel.tensor=2 parallel.expert=2" + rounded, 4);
  user.complete("out", "train.stop_after=3" + rounded, 3);
  user.complete("out", "train.stop_after=6 parallel.pipeline=2", 2);
  user.complete("out", rounded, 2);
  check_same_steps(user.metrics("out"), user.metrics("whole"));
  user.complete("exact");
  const double loss = user.metrics("exact").back().at("loss");
  CHECK(std::abs(user.metrics("out").back().at("loss").get<double>() / loss - 1) < 1e-3);
}

TEST_CASE("a checkpoint of every format version continues") {
  for (int version = 1; version <= Manifest::version; ++version) {
    const Trainer user;
    fs::copy(checkpoint_fixture(fmt::format("v{}", version)), user / "out", fs::copy_options::recursive);
    if (fs::exists(user / "out/deck.yaml")) user.write("deck.yaml", user.read("out/deck.yaml"));
    CHECK(read_manifest(user / "out/checkpoints/step-00000004").state.step() == 4);
    const Outcome outcome = user.train("out");
    CAPTURE(outcome.err);
    REQUIRE(outcome.status == 0);
    CHECK_THAT(outcome.out, ContainsSubstring("continuing after step 4"));
    check_same_steps(user.metrics("out"), user.records("out/whole.jsonl"));
  }
}

TEST_CASE("a run that is killed 50 times equals the uninterrupted one") {
  constexpr int kills = 50;
  const int ranks = GENERATE(1, 4);
  const Trainer user;
  std::string keys =
      fmt::format("train.epochs=null train.steps={} output.keep_checkpoints=1 precision=bf16 {}", 3 * kills,
                  ranks > 1 ? "parallel.pipeline=2 parallel.expert=2" : "");
  user.complete("whole", keys, ranks);
  keys += " output.checkpoint_every=1";
  const Random random(ranks);
  int during_saves = 0;
  for (int kill = 0; kill < kills; ++kill) {
    const Outcome outcome = user.train_while("out", keys, ranks, [&](const std::vector<pid_t>& pids) {
      user.wait_for_step("out", 2 * kill + 1);
      std::this_thread::sleep_for(std::chrono::microseconds(random.bits(kill) % 3000));
      for (const pid_t pid : pids) ::kill(pid, SIGKILL);
    });
    CHECK_THAT(outcome.out + outcome.err, !ContainsSubstring("damaged") && !ContainsSubstring("another job"));
    if (outcome.status == 0) break;  // the test was held up for as long as the run took
    during_saves +=
        std::ranges::any_of(user.checkpoints("out"), [](auto& name) { return name.ends_with("partial"); });
  }
  CHECK(during_saves > 0);
  user.complete("out", keys, ranks);
  check_same_bits(user, "out", "whole");
}

TEST_CASE("a signal to one rank makes all save and stop") {
  const auto [signal, ranks] =
      GENERATE(table<int, int>({{SIGTERM, 1}, {SIGINT, 1}, {SIGHUP, 1}, {SIGUSR1, 3}}));
  const Trainer user;
  const std::string endless = "train.epochs=null train.steps=20000 output.checkpoint_every=20000";
  const Outcome outcome = user.train_while("out", endless, ranks, [&, sent = signal](const auto& pids) {
    user.wait_for_step("out", 2);
    CHECK(user.read("out/status") == "running\n");
    ::kill(pids.back(), sent);
  });
  CHECK(outcome.status == 0);
  CHECK(user.read("out/status") == "interrupted\n");
  CHECK(user.checkpoints("out") == Names{fmt::format("step-{:08}", user.metrics("out").size())});
}

TEST_CASE("the clock saves and stops a run") {
  const Trainer user;
  user.complete("out", "train.max_minutes=1e-9");
  CHECK(user.read("out/status") == "interrupted\n");
  CHECK(user.checkpoints("out") == Names{fmt::format("step-{:08}", user.metrics("out").size())});
  user.complete("out", "output.checkpoint_minutes=1e-9 output.keep_checkpoints=99");
  CHECK(user.checkpoints("out").size() > 4);
  user.complete("unsaved", "train.max_minutes=1e-9 output.checkpoint_every=0");
  CHECK(user.read("unsaved/status") == "stopped\n");
}

TEST_CASE("an evaluation that was cut short is made up for, unless no job has the time") {
  const Trainer user;
  user.write("eval.jsonl", user.read("train.jsonl"));
  const std::string keys = "data.eval=eval.jsonl train.steps=2";
  user.complete("whole", keys);
  const auto check_is_not_requeued = [&] {
    const Outcome outcome = user.train("out", keys + " train.max_minutes=1e-9");
    CHECK(outcome.status == 2);
    CHECK_THAT(outcome.err, ContainsSubstring("train.max_minutes"));
    CHECK(user.read("out/status") == "failed\n");
  };
  check_is_not_requeued();
  CHECK(user.read("out/eval.jsonl").empty());
  user.complete("out", keys + " train.stop_after=1");
  user.complete("out", keys + " train.max_minutes=1e-9");
  CHECK(user.metrics("out").size() == 2);
  CHECK(user.read("out/status") == "interrupted\n");
  check_is_not_requeued();
  user.complete("out", keys);
  CHECK(user.read("out/status") == "finished\n");
  CHECK(user.read("out/eval.jsonl") == user.read("whole/eval.jsonl"));
}

TEST_CASE("the newest checkpoints stay, and milestones, and whatever Sheaf did not write") {
  const Trainer user;
  const std::string keys = "train.steps=9 output.checkpoint_every=2 output.milestone_every=3";
  user.complete("out", keys + " train.stop_after=2");
  user.write("out/checkpoints/step-00000002/notes.txt", "mine");
  user.write("out/checkpoints/step-1/manifest.json", "mine");
  user.write("out/manifest.json", "mine");
  user.complete("out", keys);
  CHECK(user.checkpoints("out") == Names{"step-00000002.partial", "step-00000003", "step-00000006",
                                         "step-00000008", "step-00000009", "step-1"});
  CHECK(user.files("out/checkpoints/step-00000002.partial").size() == 1);

  // Going back destroys nothing.
  const auto later = user.files("out/checkpoints/step-00000009");
  const std::vector<json> steps = user.metrics("out");
  user.complete("out", keys + " --step 6 optimizer.lr=0.5");
  CHECK((user.files("out/set-aside-1/checkpoints/step-00000009") == later));
  CHECK(user.metrics("out/set-aside-1") == steps);
  CHECK(user.metrics("out").at(5) == steps.at(5));
  CHECK(user.metrics("out").at(6) != steps.at(6));
  CHECK_THAT(user.train("out", "--step 5").err, ContainsSubstring("no checkpoint of step 5"));
}

TEST_CASE("a finished run changes nothing, until it is made longer") {
  const Trainer user;
  user.complete("out", "train.steps=4");
  const auto before = user.files("out");
  const std::string data = user.read("train.jsonl");
  user.write("moved.jsonl", data);
  CHECK_THAT(user.complete("out", "train.steps=4 data.train=moved.jsonl train.max_minutes=9 train.seed=0"),
             ContainsSubstring("already finished"));
  for (const std::string key : {"optimizer.lr=0.5", "precision=bf16", "data.eval=eval.jsonl"}) {
    const Outcome outcome = user.train("out", "train.steps=4 " + key);
    CHECK(outcome.status == 2);
    CHECK_THAT(outcome.err, ContainsSubstring(key.substr(0, key.find('=')) + " was "));
  }
  CHECK_THAT(user.train("out", "train.steps=3").err, ContainsSubstring("train.steps was 4"));
  user.write("train.jsonl", data + "{\"text\": \"more\"}\n");
  for (const char* length : {"train.steps=4", "train.steps=6"}) CHECK(user.train("out", length).status == 2);
  CHECK((user.files("out") == before));

  user.write("train.jsonl", data);
  CHECK_THAT(user.complete("out", "train.steps=6 optimizer.lr=0.5 optimizer.schedule=constant"),
             ContainsSubstring("changed: train.steps was 4, and is now 6"));
  CHECK(user.metrics("out").at(5).at("lr") == 0.5);
}

TEST_CASE("a deck that no longer fits is refused with its keys, but moved files are the same data") {
  const Trainer user;
  user.complete("out", "train.stop_after=2");
  const auto before = user.files("out/checkpoints");
  std::string data = user.read("train.jsonl");
  user.write("moved/a.jsonl", data);
  data.at(data.rfind('+')) = '-';
  user.write("edited.jsonl", data);
  for (const std::string key :
       {"model.hidden_size=16", "model.num_experts_per_tok=1", "packing.token_budget=48",
        "packing.policy=greedy", "train.seed=1", "data.shuffle=false", "data.train=edited.jsonl",
        "model.partial_rotary_factor=0.5"}) {
    const Outcome outcome = user.train("out", key);
    CHECK(outcome.status == 2);
    CHECK_THAT(outcome.err, ContainsSubstring(key.substr(0, key.find('=')) + " was "));
  }
  CHECK(user.read("out/status") == "failed\n");
  CHECK((user.files("out/checkpoints") == before));
  CHECK_THAT(user.complete("out", "data.train=moved packing.alignment=1 optimizer.lr=0.003"),
             ContainsSubstring("continuing after step 2") && !ContainsSubstring("optimizer.lr"));
}

TEST_CASE("one changed token among more than a million documents is refused") {
  const Trainer user;
  std::string data;
  for (int record = 0; record < 1'100'000; ++record) data += "{\"text\":\"a\"}\n";
  user.write("train.jsonl", data);
  user.complete("out", "train.stop_after=1");
  data.at(data.find('a', 100)) = 'b';
  user.write("train.jsonl", data);
  const Outcome outcome = user.train("out", "train.stop_after=2");
  CHECK(outcome.status == 2);
  CHECK_THAT(outcome.err, ContainsSubstring("data.train's content was "));
}

TEST_CASE("a save that was cut off after any of its files is passed over, and made again") {
  const Trainer user;
  const std::string keys = "train.steps=4 output.checkpoint_every=2 output.keep_checkpoints=1";
  user.complete("whole", keys);
  user.complete("start", keys + " train.stop_after=2");
  Names written;
  for (const char* last : {"weights-00000.safetensors", "optimizer-00000.safetensors", "manifest.json"}) {
    written.emplace_back(last);
    fs::remove_all(user / "out");
    fs::copy(user / "start", user / "out", fs::copy_options::recursive);
    for (const std::string& name : written)
      user.write("out/checkpoints/step-00000004.partial/" + name,
                 user.read("whole/checkpoints/step-00000004/" + name));
    CHECK_THAT(user.complete("out", keys), ContainsSubstring("continuing after step 2"));
    check_same_bits(user, "out", "whole");
    CHECK(user.checkpoints("out") == Names{"step-00000004"});
  }
}

TEST_CASE("a damaged checkpoint is named and passed over, and the last one stops the run") {
  const Trainer user;
  const std::string keys = "train.steps=6 output.checkpoint_every=2";
  user.complete("whole", keys);
  user.complete("out", keys + " train.stop_after=4");
  const std::string file =
      std::string("out/checkpoints/step-00000004/") +
      GENERATE("manifest.json", "weights-00000.safetensors", "optimizer-00000.safetensors");
  SECTION("one bit") { flip_last_bit(user, file, 60); }
  SECTION("cut short") { fs::resize_file(user / file, 100); }
  SECTION("missing") { fs::remove(user / file); }

  fs::copy(user / "out", user / "lost", fs::copy_options::recursive);
  CHECK_THAT(user.complete("out", keys), ContainsSubstring(file) && ContainsSubstring("after step 2"));
  check_same_bits(user, "out", "whole");

  flip_last_bit(user, "lost/checkpoints/step-00000002/weights-00000.safetensors");
  const Outcome outcome = user.train("lost", keys);
  CHECK(outcome.status == 2);
  CHECK_THAT(outcome.err, ContainsSubstring("no older one"));
  CHECK(user.metrics("lost").size() == 4);
}

TEST_CASE("a newer format is not taken for damage") {
  const Trainer user;
  user.complete("out", "output.checkpoint_every=1 train.stop_after=2");
  const std::string file = "out/checkpoints/step-00000002/manifest.json";
  json manifest = json::parse(user.read(file));
  manifest["version"] = Manifest::version + 1;
  user.write(file, manifest.dump());
  CHECK_THAT(user.train("out").err, ContainsSubstring("newer Sheaf"));
}

TEST_CASE("a save that fails ends all ranks, and the run continues once that is mended") {
  const auto [name, cause] =
      GENERATE(table<std::string, std::string>({{"optimizer-00001.safetensors", "No space left"},
                                                {"manifest.json", "No space left"},
                                                {"", "cannot write"}}));
  const Trainer user;
  const std::string keys = "train.steps=6 output.checkpoint_every=2 output.keep_checkpoints=1";
  user.complete("whole", keys);
  const fs::path partial = user / "out/checkpoints/step-00000004.partial";
  const fs::path obstacle = name.empty() ? partial : partial / name;
  // Not by permissions, which do not bind root.
  fs::create_directories(obstacle.parent_path());
  fs::create_symlink("/dev/full", obstacle);

  const Outcome outcome = user.train("out", keys, 2);
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.err, ContainsSubstring(obstacle.filename().string()) && ContainsSubstring(cause));
  CHECK(user.read("out/status") == "failed\n");
  fs::remove(obstacle);
  CHECK_THAT(user.complete("out", keys), ContainsSubstring("continuing after step 2"));
  check_same_steps(user.metrics("out"), user.metrics("whole"));
  CHECK(user.checkpoints("out") == Names{"step-00000006"});
}

TEST_CASE("two jobs cannot share a folder") {
  const Trainer user;
  const Log quiet = [](std::string_view) {};
  constexpr FolderLock::Duration patience(600);
  SECTION("on one machine") {
    const FolderLock lock(user / "out", quiet);
    const Outcome outcome = user.train("out");
    CHECK(outcome.status == 2);
    CHECK_THAT(outcome.err, ContainsSubstring("another job is using"));
    CHECK(user.files("out").size() == 1);
  }
  SECTION("where the other's lock is not seen, until it has died") {
    user.write("out/lock", "host elsewhere, beat 0\n");
    const Log beat = [&](std::string_view) { user.write("out/lock", "host elsewhere, beat 1\n"); };
    CHECK_THROWS_WITH(FolderLock(user / "out", beat, patience), ContainsSubstring("elsewhere"));
    FolderLock lock(user / "out", quiet, patience);
    CHECK_NOTHROW(lock.check());

    fs::rename(user.write("other", "host elsewhere, beat 2\n"), user / "out/lock");
    std::this_thread::sleep_for(patience / 2);
    CHECK_THROWS_WITH(lock.check(), ContainsSubstring("taken it over"));
  }
}

TEST_CASE("synthetic runs save nothing unless asked") {
  const Trainer user;
  const std::string keys = "data.train=null data.synthetic.mean=20 train.steps=4";
  user.complete("whole", keys);
  CHECK(user.checkpoints("whole").empty());
  user.complete("out", keys + " train.stop_after=2");
  CHECK_THAT(user.complete("out", keys), ContainsSubstring("continuing after step 2"));
  CHECK(user.metrics("out") == user.metrics("whole"));
}

}  // namespace
}  // namespace sheaf::test
