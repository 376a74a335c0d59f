#include <fmt/ranges.h>

#include <fstream>
#include <sstream>

#include "fixture.hpp"

namespace sheaf::test {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<fs::path>;

TEST_CASE_METHOD(DeckFolder, "Every key reaches its field") {
  const Deck deck = load(R"(model: {model_type: qwen3}
data: {train: [/a, /b], eval: /c, tokenizer: /t.json, cache: /cache, shuffle: false}
packing: {policy: greedy, token_budget: 96, max_sequences: 7, alignment: 4, static: true}
parallel: {context: 1, expert: 1, pipeline: 1, tensor: 1}
backend: portable
precision: bf16
graphs: [moe_router, attn]
optimizer: {lr: 0.5, betas: [0.25, 0.75], eps: 2, weight_decay: 3, clip: 4, schedule: linear,
            warmup_steps: 6, min_lr: 0.125}
train: {steps: 10, epochs: 11, tokens: 12, packs_per_step: 14, packs_per_pass: 13, seed: 15,
        recompute: true, eval_every: 16, max_bad_steps: 17}
output: {dir: /out, checkpoint_every: 0}
)");
  const DataKeys& data = deck.data;
  CHECK((data.train == Paths{"/a", "/b"} && data.eval == Paths{"/c"} && data.tokenizer == "/t.json"));
  CHECK((data.cache == "/cache" && !data.shuffle && !data.synthetic));
  const PackingKeys& packing = deck.packing;
  CHECK((packing.policy == PackingPolicy::greedy && packing.token_budget == 96 &&
         packing.max_sequences == 7 && packing.alignment == 4 && packing.is_static));
  CHECK((deck.backend == "portable" && deck.precision == Precision::bf16 && deck.output.dir == "/out"));
  const GraphKeys& graphs = deck.graphs;
  CHECK((graphs.attn && graphs.moe_router && !graphs.automatic && !graphs.step && !graphs.moe_preprocess &&
         !graphs.mlp));
  const OptimizerKeys& adam = deck.optimizer;
  CHECK((adam.lr == 0.5 && adam.betas == std::array{0.25, 0.75} && adam.eps == 2 && adam.weight_decay == 3));
  CHECK((adam.clip == 4 && adam.schedule == Schedule::linear && adam.warmup_steps == 6 &&
         adam.min_lr == 0.125));
  const TrainKeys& run = deck.train;
  CHECK((run.steps == 10 && run.epochs == 11 && run.tokens == 12 && run.packs_per_pass == 13));
  CHECK((run.packs_per_step == 14 && run.seed == 15 && run.recompute == Recompute::always &&
         run.eval_every == 16 && run.max_bad_steps == 17));
}

TEST_CASE_METHOD(DeckFolder, "Absent keys get safe defaults") {
  const Deck deck = load(small_deck);
  CHECK(deck.packing.token_budget == 4096);
  CHECK(deck.packing.max_sequences == 256);
  CHECK(deck.optimizer.lr == 3e-4);
  CHECK((deck.graphs.automatic && deck.data.shuffle && deck.data.tokenizer.empty()));
  CHECK(deck.data.cache.is_absolute());
  CHECK(deck.data.cache.string().ends_with("/sheaf/tokens"));  // apart from the libraries of scripts/setup
  CHECK(deck.output.dir == fs::current_path() / "runs/deck");
  CHECK(load(small_deck, {"packing.token_budget=32", "packing.alignment=4"}).packing.max_sequences == 8);
  CHECK(load(small_deck, {"packing={max_sequences: 1e6, alignment: 4}"}).packing.max_sequences == 1024);

  const Deck synthetic = load(small_deck, {"data.train=null", "data.synthetic.mean=100"});
  CHECK(synthetic.output.dir.empty());
  CHECK(synthetic.data.synthetic.value_or(SyntheticKeys{}).max == 4096);
}

TEST_CASE_METHOD(DeckFolder, "Paths start at the deck, and in overrides at the current folder") {
  const fs::path home = fs::canonical(dir.path());
  const Deck deck = load(small_deck + "output: {dir: ../out/}\n", {"data.eval=[./b.jsonl, 'c d/*.txt']"});
  CHECK(deck.data.train == Paths{home / "a.jsonl"});
  CHECK(deck.output.dir == home.parent_path() / "out");
  CHECK(deck.data.eval == Paths{fs::current_path() / "b.jsonl", fs::current_path() / "c d/*.txt"});
  CHECK(load(small_deck, {"data.train=*.jsonl"}).data.train == Paths{fs::current_path() / "*.jsonl"});
  CHECK(load(small_deck, {"output.dir=/runs/lr=1 #2"}).output.dir == "/runs/lr=1 #2");
}

TEST_CASE_METHOD(DeckFolder, "An override keeps its siblings, and null unsets") {
  const std::string text = small_deck + "optimizer: {lr: 1, clip: 2, eps: 3}\n";
  for (const Words& overrides :
       {Words{"optimizer.lr=4", "optimizer.eps=null"}, Words{"optimizer={lr: 4, eps: ~}"}}) {
    const OptimizerKeys keys = load(text, overrides).optimizer;
    CHECK((keys.lr == 4 && keys.clip == 2 && keys.eps == 1e-8));
  }
  CHECK(load(text, {"optimizer=null"}).optimizer.clip == 1);
}

TEST_CASE_METHOD(DeckFolder, "The declared type reads a value") {
  const std::vector<std::pair<std::string, Index>> counts{{"010", 10},
                                                          {"1_000", 1000},
                                                          {"1e9", 1'000'000'000},
                                                          {"2.5e3", 2500},
                                                          {"+7", 7},
                                                          {"'12'", 12},
                                                          {"3.0", 3},
                                                          {"9007199254740993", 9007199254740993}};
  for (const auto& [text, value] : counts)
    CHECK(load(small_deck, {"train.tokens=" + text}).train.tokens == value);
  for (const char* text :
       {"0", "-1", "2.5", "1,000", "1.000", "0x10", "1e30", "10k", "1__0", "nan", "true", "[1]"}) {
    refuses(small_deck, {fmt::format("train.tokens={}", text)}, {"override", "train.tokens: "});
  }
  CHECK(load(small_deck + "optimizer: {lr: 1e-5}").optimizer.lr == 1e-5);
  for (const char* text : {".nan", "NaN", "inf", "1e39", "-1", "0,1", "3e-4x", "{a: 1}"}) {
    refuses(small_deck + "optimizer:\n  lr: " + text, {}, {"deck.yaml:5: optimizer.lr: expected a number"});
  }
  refuses(small_deck, {"optimizer.eps=1e-60"}, {"a number > 0", "as a 32-bit float is 0"});
  refuses(small_deck, {"optimizer.betas=[0.9, 0.999999999]"}, {"as a 32-bit float is 1"});
  refuses(small_deck, {"optimizer.betas=[0.9, 1]"}, {"[0, 1)"});
  refuses(small_deck, {"optimizer.betas=0.9"}, {"two numbers"});
  CHECK_FALSE(load(small_deck, {"data.shuffle=No"}).data.shuffle);
  refuses(small_deck, {"data.shuffle=maybe"}, {"true or false"});
  refuses(small_deck, {"packing.policy=best-fit"}, {"did you mean 'best_fit'"});
}

TEST_CASE_METHOD(DeckFolder, "An unknown key gives its place and the nearest name") {
  refuses(small_deck + "packing:\n  token_buget: 8\n", {},
          {"deck.yaml:5: packing.token_buget: ", "'packing.token_budget'"});
  const std::vector<std::pair<std::string, std::string>> cases{
      {"optimiser.lr", "optimizer"},
      {"optimizer.learn_rate", "optimizer.lr"},
      {"train.lr", "optimizer.lr"},
      {"steps", "train.steps"},
      {"train.total_steps", "train.steps"},
      {"data.synthetic.sigam", "data.synthetic.sigma"},
      {"model.hiden_size", "model.hidden_size"},
      {"model.rope_parameters.factr", "model.rope_parameters.factor"}};
  for (const auto& [given, meant] : cases) {
    refuses(small_deck, {given + "=1"}, {"override '" + given + "=1'", "nearest is '" + meant + "'"});
  }
  refuses(small_deck, {"train.step=null"}, {"'train.steps'"});
  refuses("model: {form: x}", {}, {"'model.from'"});
  refuses(small_deck + "optimizer.lr: 1", {}, {"deck.yaml:4", "nest it"});
}

TEST_CASE_METHOD(DeckFolder, "Another trainer's key gets its equivalent") {
  for (const auto& [given, meant] : {std::array<std::string, 2>{"train.batch_size", "train.packs_per_step"},
                                     {"training.batch_size", "train.packs_per_step"},
                                     {"optimizer.learning_rate", "optimizer.lr"},
                                     {"train.max_steps", "train.steps"},
                                     {"data.max_seq_length", "packing.token_budget"},
                                     {"max_grad_norm", "optimizer.clip"},
                                     {"lora.r", "lora.rank"},
                                     {"lora_target_modules", "lora.targets"}})
    refuses(small_deck, {given + "=1"}, {"unknown key", "'" + meant + "'"});
}

TEST_CASE_METHOD(DeckFolder, "A repeated key gives both places") {
  refuses(small_deck + "optimizer:\n  lr: 0.001\n  eps: 1\n  lr: 0.1\n", {},
          {"deck.yaml:7: optimizer.lr: ", "repeated", "deck.yaml:5"});
  refuses(small_deck + "optimizer: {lr: 1}\noptimizer: {eps: 1}\n", {},
          {"deck.yaml:5: optimizer: ", "deck.yaml:4"});
  refuses(small_deck, {"train.seed=1", "train.seed=2"}, {"'train.seed=2'", "'train.seed=1'", "repeated"});
}

TEST_CASE_METHOD(DeckFolder, "Line ends and a byte order mark change nothing") {
  for (const char* end : {"\n", "\r\n", "\r"}) {
    std::string text = "\xEF\xBB\xBF";
    for (const char c : small_deck + "# comment\nbackend: cpu\n") text += c == '\n' ? end : std::string(1, c);
    CHECK(load(text).backend == "cpu");
    refuses(text + "oops: 1", {}, {"deck.yaml:6: oops"});
  }
}

TEST_CASE_METHOD(DeckFolder, "Broken syntax names its cause") {
  refuses(small_deck + "output:\n  dir: \"runs\nbackend: cpu\n", {}, {"never closed"});
  refuses(small_deck + "optimizer:\n\tlr: 1\n", {}, {"line 5", "tab"});
  refuses(small_deck + "optimizer:\n  lr:\u00a01\n  eps: 1\n", {}, {"line 5", "no-break space"});
  refuses(small_deck + "optimizer: {lr:1}\n", {}, {"with the space"});
  refuses(small_deck + "---\nbackend: cpu\n", {}, {"deck.yaml:5", "second document"});
  refuses(small_deck + "output: {dir: !include x}\n", {}, {"deck.yaml:4", "!include"});
  refuses(small_deck + R"(output: {dir: "runs\new"})", {}, {"backslash"});
  refuses(std::string("m\0o\0", 4), {}, {"UTF-8"});
  refuses(",", {}, {"deck.yaml:1: syntax error"});
  refuses("", {}, {"deck.yaml", "found nothing"});
  for (const char* text : {"train.steps", "=1", "train..steps=1"})
    refuses(small_deck, {text}, {"dotted.key=value"});
  refuses(small_deck, {"train.steps="}, {"no value"});
  refuses(small_deck, {"graphs=[attn"}, {"override 'graphs=[attn'", "syntax error"});
  CHECK_THROWS_AS(load_deck(dir / "missing.yaml"), InputError);
  CHECK_THROWS_AS(load_deck(dir.path()), InputError);
}

TEST_CASE_METHOD(DeckFolder, "Aliases work, within limits on size and nesting") {
  CHECK(load(small_deck + "optimizer: {lr: &rate 0.5, min_lr: *rate}").optimizer.min_lr == 0.5);
  std::string doubling = "a0: &a0 [x, x]\n";
  for (int i = 1; i < 25; ++i) doubling += fmt::format("a{0}: &a{0} [*a{1}, *a{1}]\n", i, i - 1);
  refuses(doubling, {}, {"aliases expanded"});
  std::string anchored = fmt::format("[{}]", fmt::join(std::vector(5000, 1), ","));
  for (int i = 0; i < 25; ++i) anchored = fmt::format("&a{} [{}]", i, anchored);
  refuses("a: " + anchored, {}, {"anchors and aliases expanded"});
  refuses("a: &a [*a]", {}, {"refers to itself"});
  refuses("a: " + std::string(1000, '[') + std::string(1000, ']'), {}, {"nest more than 32"});
  refuses(small_deck + std::string(1 << 20, '#'), {}, {"at most 1 MiB"});
}

TEST_CASE_METHOD(DeckFolder, "Graphs are one mode or any scopes, and need static packing") {
  CHECK(load(small_deck, {"graphs=step"}).graphs.step);
  CHECK(load(small_deck, {"graphs=mlp"}).graphs.mlp);
  CHECK(load(small_deck, {"graphs=[moe_preprocess]"}).graphs.moe_preprocess);
  CHECK_FALSE(load(small_deck, {"graphs=none", "packing.static=false"}).graphs.automatic);
  CHECK_FALSE(load(small_deck, {"packing.static=false"}).packing.is_static);
  refuses(small_deck, {"graphs=[step, attn]"}, {"stand alone"});
  refuses(small_deck, {"graphs=[attn, moe_ruoter]"}, {"'moe_router'"});
  for (const char* graphs : {"graphs=step", "graphs=attn"}) {
    refuses(small_deck, {graphs, "packing.static=false"}, {"graphs: ", "packing.static is false"});
  }
}

TEST_CASE_METHOD(DeckFolder, "Keys that contradict each other are refused") {
  refuses(small_deck, {"train.steps=null"}, {"train.steps, train.epochs or train.tokens"});
  refuses(small_deck, {"data.train=[a, {path: b, share: 1}]"}, {"needs both keys"});
  refuses(small_deck, {"data.train=[{path: b}]"}, {"needs both keys"});
  refuses(small_deck, {"data.train=[{path: b, share: 0}]"}, {"share"});
  refuses(small_deck, {"data.train=[{path: b, shares: 1}]"}, {"shares"});
  refuses(small_deck, {"data.held_out=0.1", "data.eval=b"}, {"data.eval is given too"});
  refuses(small_deck, {"data.held_out=10"}, {"data.held_out"});
  refuses(small_deck, {"data.train=null"}, {"data.train or data.synthetic"});
  refuses(small_deck, {"model=null"}, {"no model"});
  refuses(small_deck, {"data.synthetic.mean=9"}, {"data.train is given too"});
  refuses(small_deck, {"data={train: null, synthetic: {mean: 9}}", "train={steps: null, epochs: 1}"},
          {"never ends"});
  refuses(small_deck, {"data={train: null, synthetic: {mean: 9, min: 5, max: 4}}"}, {"data.synthetic.max"});
  refuses(small_deck, {"packing.alignment=3"}, {"packing.token_budget"});
  refuses(small_deck, {"optimizer.min_lr=1"}, {"above optimizer.lr"});
  refuses(small_deck, {"train.packs_per_pass=2"}, {"train.packs_per_step"});
  CHECK(load(small_deck, {"train.packs_per_step=65536"}).train.packs_per_step == 65536);
  refuses(small_deck, {"train.packs_per_step=65537"}, {"train.packs_per_step", "packs of 4096 rows"});
  refuses(small_deck, {"train.eval_every=2"}, {"data.eval"});
}

TEST_CASE_METHOD(DeckFolder, "Evaluating needs only a model and held-out data") {
  CHECK(load("model: {model_type: llama}\ndata: {eval: /b}", {}, DeckUse::eval).data.eval == Paths{"/b"});
  CHECK_THROWS_AS(load(small_deck, {}, DeckUse::eval), InputError);
  CHECK(!load("model: {model_type: llama}\ndata: {train: /b}", {}, DeckUse::measure).train.steps);
  CHECK_THROWS_AS(load("model: {model_type: llama}", {}, DeckUse::measure), InputError);
}

TEST_CASE_METHOD(DeckFolder, "Runs save by default, but not on synthetic data") {
  const OutputKeys output = load(small_deck).output;
  CHECK((output.checkpoint_every == 500 && output.checkpoint_minutes == 30 && output.keep_checkpoints == 2));
  CHECK_FALSE(load(small_deck, {"output.checkpoint_every=0"}).output.saves());
  CHECK_FALSE(load(small_deck, {"data.train=null", "data.synthetic.mean=9"}).output.saves());
  const Deck asked = load(small_deck, {"data.train=null", "data.synthetic.mean=9", "train.stop_after=1"});
  CHECK((asked.output.saves() && !asked.output.dir.empty()));
  refuses(small_deck, {"train.init_from=a", "output.dir=a/", "optimizer.lr=1"}, {"own folder"});
  refuses(small_deck, {"train.init_from=a"}, {"optimizer.lr"});
}

TEST_CASE("The manual's tables are the declarations'") {
  std::ostringstream manual;
  manual << std::ifstream(source_dir() / "docs/deck.md").rdbuf();
  for (const std::string& table : {deck_key_reference(), model_key_reference()}) {
    const bool is_there = manual.str().find(table) != std::string::npos;
    // Catch2's own messages would wrap the lines.
    if (!is_there) fmt::print("docs/deck.md should hold:\n{}", table);
    CHECK(is_there);
  }
}

}  // namespace
}  // namespace sheaf::test
