#include "parallel/layout.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "parallel/pipeline.hpp"
#include "parallel/stage_balance.hpp"
#include "session.hpp"

namespace sheaf::test {
namespace {

using Catch::Matchers::ContainsSubstring;

TEST_CASE("a layout that does not fit is refused with the numbers and one that would") {
  const auto [keys, ranks, reason, advice] = GENERATE(table<std::string, Index, std::string, std::string>({
      {"{context: 2}", 1, "2 × 1 × 1 = 2, which does not divide the 1 rank of",
       "{context: 1, expert: 1, pipeline: 1, tensor: 1}"},
      {"{context: 4, tensor: 2}", 6, "does not divide the 6 ranks",
       "{context: 3, expert: 1, pipeline: 1, tensor: 2}"},
      {"{tensor: 4}", 8, "model.num_key_value_heads, 2", "{context: 1, expert: 1, pipeline: 1, tensor: 2}"},
      {"{pipeline: 8}", 8, "above the model's 4 layers", "{context: 1, expert: 1, pipeline: 4, tensor: 1}"},
      {"{expert: 3}", 6, "the model's 256 experts", "{context: 1, expert: 2, pipeline: 1, tensor: 1}"},
      {"{expert: 8, pipeline: 2}", 8, "data × context, 4", "{context: 1, expert: 4, pipeline: 2, tensor: 1}"},
      {"{pipeline: 2, stage_layers: [1, 2]}", 2, "lists 3 layers in 2 stages",
       "{context: 1, expert: 1, pipeline: 2, tensor: 1}"},
      {"{pipeline: 2, stage_layers: [0, 4]}", 2, "only the last stage",
       "{context: 1, expert: 1, pipeline: 2, tensor: 1}"},
      {"{virtual_stages: 2}", 2, "needs a parallel.pipeline",
       "{context: 1, expert: 1, pipeline: 1, tensor: 1}"},
      {"{pipeline: 2, virtual_stages: 3}", 2, "6, is above the model's 4 layers",
       "{context: 1, expert: 1, pipeline: 2, tensor: 1}"},
  }));
  const Deck deck = load_deck(source_dir() / "inputs/slice.yaml", {"parallel=" + keys});
  CHECK_THROWS_WITH(check_layout(deck.model.layout_needs(), deck.parallel, ranks),
                    ContainsSubstring(reason) && ContainsSubstring(advice));
}

TEST_CASE("default stages share the work evenly, the head's included") {
  const Deck deck = load_deck(source_dir() / "inputs/qwen3_5_35b_h100.yaml", {});
  const LayoutNeeds model = deck.model.layout_needs();
  const ParallelKeys keys{.pipeline = GENERATE(2, 3, 4, 5), .virtual_stages = GENERATE(1, 2, 3)};
  CAPTURE(keys.pipeline, keys.virtual_stages);
  std::vector<Index> work(keys.pipeline);
  work.back() = 6 * deck.model.hidden * deck.model.vocabulary;
  Index layer = 0;
  for (Index stage = 0; const IndexRange layers : layers_of_stages(model, keys)) {
    CHECK(layers.first == layer);
    for (; layer < layers.end(); ++layer) work[stage % keys.pipeline] += model.work.at(layer);
    ++stage;
  }
  CHECK(layer == 40);
  if (keys.virtual_stages == 1) {
    CHECK(std::ranges::max(work) - std::ranges::min(work) <= 2 * model.work.front());
    return;
  }
  // Interleaved stages wait for each other in every tick, which counts for more than a rank's total.
  ParallelKeys even = keys;
  std::vector<Index> even_work(keys.pipeline);
  even_work.back() = model.work.back();
  for (Index stage = 0; stage < keys.stages(); ++stage) {
    const IndexRange layers = split_evenly(40, keys.stages(), stage);
    even.stage_layers.push_back(layers.count);
    for (layer = layers.first; layer < layers.end(); ++layer)
      even_work[stage % keys.pipeline] += model.work.at(layer);
  }
  CHECK(tick_stretch(model, keys) * static_cast<double>(std::ranges::max(work)) <
        tick_stretch(model, even) * static_cast<double>(std::ranges::max(even_work)));
}

// On an H100 the head takes as long as four of its layers.
TEST_CASE("Qwen3.5-35B-A3B's stages are those that take equally long on an H100") {
  const Deck deck = load_deck(source_dir() / "inputs/qwen3_5_35b_h100.yaml", {});
  std::vector<Index> counts;
  for (const IndexRange layers : layers_of_stages(deck.model.layout_needs(), {.pipeline = 4}))
    counts.push_back(layers.count);
  CHECK(counts == std::vector<Index>{11, 11, 11, 7});
}

TEST_CASE("a pipeline's pace is that of its timetable, if each tick waits for its slowest rank") {
  const LayoutNeeds model = load_deck(source_dir() / "inputs/qwen3_5_35b_h100.yaml", {}).model.layout_needs();
  const ParallelKeys keys{.pipeline = GENERATE(2, 4, 8), .virtual_stages = GENERATE(2, 3)};
  CAPTURE(keys.pipeline, keys.virtual_stages);
  std::vector<double> work;
  for (const IndexRange layers : layers_of_stages(model, keys))
    work.push_back(std::accumulate(&model.work[layers.first], &model.work[layers.end()], 0.0));
  work.back() += static_cast<double>(model.work.back());
  constexpr Index microbatches = 2400;
  std::vector<double> ticks;
  double busiest = 0;
  for (Index rank = 0; rank < keys.pipeline; ++rank) {
    const Timetable own = timetable(keys, rank, microbatches, true);
    ticks.resize(std::max(ticks.size(), own.size()));
    double total = 0;
    for (std::size_t tick = 0; tick < own.size(); ++tick) {
      double time = 0;
      for (const Pass& pass : own[tick]) time += work[pass.stage] * (pass.is_backward ? 2 : 1);
      ticks[tick] = std::max(ticks[tick], time);
      total += time;
    }
    busiest = std::max(busiest, total);
  }
  CHECK(std::abs(std::accumulate(ticks.begin(), ticks.end(), 0.0) / busiest - tick_stretch(model, keys)) <
        0.01);
  CHECK(tick_stretch(model, {.pipeline = keys.pipeline}) == 1);
}

TEST_CASE("a timetable runs each pass once and in order, within its buffers and its length") {
  const Index ranks = GENERATE(2, 3, 4);
  const ParallelKeys keys{.pipeline = ranks, .virtual_stages = GENERATE(1, 2, 3)};
  const Index count = GENERATE(1, 2, 5, 12);
  CAPTURE(ranks, keys.virtual_stages, count);
  std::vector<Timetable> tables(ranks);
  for (Index rank = 0; rank < ranks; ++rank) tables[rank] = timetable(keys, rank, count, true);

  // A pass starts once its rank is free and its input is there. Backward takes twice as long as forward.
  std::map<Pass, std::pair<std::size_t, Index>> done;  // its tick, and when it ends
  std::vector<Index> free_at(ranks);
  std::vector<Index> in_flight(keys.stages());
  for (std::size_t tick = 0; tick < tables.front().size(); ++tick) {
    for (Index rank = 0; rank < ranks; ++rank) {
      if (tick >= tables[rank].size()) continue;
      for (const Pass& pass : tables[rank][tick]) {
        const Pass before{pass.stage + (pass.is_backward ? 1 : -1), pass.microbatch, pass.is_backward};
        if (before.stage == keys.stages()) {
          CHECK(done.contains({pass.stage, pass.microbatch}));
        } else if (before.stage >= 0) {
          CHECK(done.at(before).first + 1 == tick);
          free_at[rank] = std::max(free_at[rank], done.at(before).second);
        }
        free_at[rank] += pass.is_backward ? 2 : 1;
        CHECK(done.emplace(pass, std::pair(tick, free_at[rank])).second);
        in_flight[pass.stage] += pass.is_backward ? -1 : 1;
        CHECK(in_flight[pass.stage] <= microbatches_in_flight(keys, pass.stage, count));
      }
    }
  }
  CHECK(std::ssize(done) == 2 * count * keys.stages());
  CHECK(static_cast<double>(free_at.front()) <=
        3.0001 * static_cast<double>(keys.virtual_stages) * step_length(keys, count));
  if (count % ranks == 0) CHECK(free_at.front() == 3 * (count * keys.virtual_stages + ranks - 1));
  if (keys.virtual_stages == 1) CHECK(microbatches_in_flight(keys, 0, count) == std::min(count, ranks));
}

TEST_CASE("tensor ranks are neighbours, and pipeline stages furthest apart") {
  const ParallelKeys keys{.context = 2, .expert = 2, .pipeline = 3, .tensor = 2};
  const auto members = [&](Index rank, Group group) { return group_members(keys, 24, rank, group); };
  CHECK(members(11, Group::tensor) == std::vector{10, 11});
  CHECK(members(11, Group::context) == std::vector{9, 11});
  CHECK(members(11, Group::data) == std::vector{11, 15});
  CHECK(members(11, Group::pipeline) == std::vector{3, 11, 19});
  CHECK(members(11, Group::expert_replicas) == std::vector{11, 15});
  CHECK(members(11, Group::embedding).empty());
  CHECK(members(3, Group::embedding) == std::vector{1, 3, 5, 7, 17, 19, 21, 23});
}

}  // namespace
}  // namespace sheaf::test
