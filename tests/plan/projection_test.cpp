#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "backend/registry.hpp"
#include "data/corpus.hpp"
#include "support/paths.hpp"
#include "support/rig.hpp"
#include "tools/plan/rank_plan.hpp"
#include "tools/plan/target.hpp"

namespace sheaf::test {
namespace {

using Catch::Matchers::ContainsSubstring;
using Keys = std::vector<std::string>;

Deck input(const std::string& name, const Keys& keys = {}) {
  return load_deck(source_dir() / "inputs" / (name + ".yaml"), keys);
}

StagePlans stages_on(const Deck& deck, Backend& backend, Index ranks = 1) {
  const PlannedJob job{deck, backend, ranks, synthetic_corpus(deck)->largest_image(),
                       backend.hardware().memory_bytes};
  StagePlans stages = fit_stages(job);
  return stages.empty() ? smallest_stages(job) : std::move(stages);
}

/// What `--gpu` calls this machine's GPU.
std::string own_gpu() {
  const Hardware hardware = make_backend("auto", device())->hardware();
  for (const auto& [key, name] : {std::pair{"h100", "H100 80GB"}, {"h200", "H200"}, {"gb300", "GB300"}}) {
    if (backend_names().front() == "cuda" && hardware.name.find(name) != std::string::npos) return key;
  }
  SKIP("this needs the cuda backend on a GPU that --gpu knows");
  return {};
}

TEST_CASE("a projection has the memory of the real GPU's plan") {
  const std::string gpu = own_gpu();
  const auto [name, ranks, keys] = GENERATE(table<std::string, Index, Keys>(
      {{"proxy", 1, {}},
       {"slice", 1, {}},
       {"long", 1, {}},
       {"small", 1, {}},
       {"proxy_vl", 1, {}},
       {"proxy", 1, {"precision=fp8"}},
       {"slice", 1, {"precision=fp8", "train.mtp_weight=0.1"}},
       {"small", 1, {"precision=fp8", "model.hidden_size=256"}},
       {"small", 1, {"precision=fp32"}},
       {"small", 1, {"model.hidden_size=500", "model.head_dim=36", "model.linear_key_head_dim=32"}},
       {"slice", 12, {"precision=fp8", "parallel={context: 3, tensor: 2, expert: 2}"}},
       {"qwen3_5_35b_h100", 16, {}}}));
  CAPTURE(name, keys);
  const Deck deck = input(name, keys);
  const Target here(deck, "");
  const Target projected(deck, gpu);
  CHECK(projected.memory_bytes() == Catch::Approx(here.memory_bytes()).epsilon(0.005));
  const StagePlans expected = stages_on(deck, here.backend(), ranks);
  const StagePlans stages = stages_on(deck, projected.backend(), ranks);
  for (std::size_t stage = 0; stage < stages.size(); ++stage) {
    const MemoryPlan& real = expected.at(stage)->state().memory;
    const MemoryPlan& memory = stages[stage]->state().memory;
    for (const Owner owner :
         {Owner::weights, Owner::gradients, Owner::moments, Owner::activations, Owner::inputs})
      CHECK(memory.bytes(owner) == real.bytes(owner));
    // Kokkos kernels are sized for an H100's threads on every GPU.
    CHECK(memory.bytes(Owner::scratch) ==
          Catch::Approx(real.bytes(Owner::scratch)).epsilon(gpu == "gb300" ? 0.02 : 0));
  }
}

TEST_CASE("a projection takes a GPU's pass, as far as the memory goes") {
  const auto [gpu, packs] =
      GENERATE(table<std::string, Index>({{"GB300", 8}, {"66GiB", 2}, {"mi250x", 2}, {"mi300x", 8}}));
  const Deck deck = input("slice");
  const Target target(deck, gpu);
  const StagePlans stages = stages_on(deck, target.backend());
  const RankState& rank = stages.front()->state();
  CHECK(rank.shape.microbatch.packs == packs);
  CHECK(rank.backend().name() == (gpu.starts_with("mi") ? "portable" : "cuda"));
  for (const Operations::Choice& choice : rank.model.operations.choices()) CHECK(choice.declined.empty());
}

TEST_CASE("a layout is found also where it fits only without recomputation") {
  const Deck deck = input("slice", {"train.packs_per_step=1"});
  const Target target(deck, "h100");
  PlannedJob job{deck, target.backend()};
  const Index plain = fit_stages(job).front()->state().memory.total();
  const StagePlans recomputing = smallest_stages(job);
  REQUIRE(recomputing.front()->state().memory.total() > plain);
  job.memory_bytes = plain - room_in(0, deck, recomputing.front()->mesh());
  CHECK(fits_at_all(job));
  --job.memory_bytes;
  CHECK_FALSE(fits_at_all(job));
}

TEST_CASE("`portable`'s scratch on a GPU grows with the rows, and little with the slots") {
  const Deck deck = input("long");
  const Target target(deck, "mi300x");
  const auto scratch = [&](Index rows, Index slots) {
    const DeltaShape shape{DType::bf16, 16, 32, 128, 128, 4, 1e-6F, rows, slots};
    return static_cast<double>(target.backend().delta_mixer(shape).operation->scratch_bytes());
  };
  CHECK(scratch(65536, 32) > 3 * scratch(16384, 32));
  CHECK(scratch(65536, 4096) < 1.05 * scratch(65536, 32));
}

TEST_CASE("an A100 is planned with `portable` in bf16, and refuses `cuda` and fp8") {
  const auto plan = [](const Keys& keys) {
    const Deck deck = input("slice", keys);
    const Target target(deck, "a100");
    const StagePlans stages = stages_on(deck, target.backend());
    const RankState& rank = stages.front()->state();
    CHECK(rank.memory.total() <= room_in(target.memory_bytes(), deck, rank.mesh()));
    return std::pair(rank.backend().name(), rank.shape.type);
  };
  CHECK(plan({"precision=auto"}) == std::pair(std::string("portable"), DType::bf16));
  CHECK_THROWS_WITH(plan({"backend=cuda"}), ContainsSubstring("an A100 has no backend 'cuda'"));
  CHECK_THROWS_WITH(plan({"precision=fp8"}), ContainsSubstring("fp8"));
}

TEST_CASE("the encoder's chunks grow into the memory that the pass leaves") {
  const Deck deck = input("proxy_vl", {"model.vision_config.depth=27"});
  const auto [gpu, patches] =
      GENERATE(table<std::string, Index>({{"h100", 32768}, {"48GiB", 11432}, {"40GiB", 4764}}));
  const Target target(deck, gpu);
  const StagePlans stages = stages_on(deck, target.backend());
  const RankState& rank = stages.front()->state();
  CHECK(rank.shape.microbatch.packs == 2);
  CHECK(rank.shape.encoder.value().chunk_patches == patches);
  CHECK(rank.memory.total() <= room_in(target.memory_bytes(), deck, rank.mesh()));
}

TEST_CASE("the 35B model fits one node without a pipeline, and shards its weights where that pays") {
  const auto first_rank = [](const std::string& gpu, Index ranks, const Keys& keys) {
    const Deck deck = input("qwen3_5_35b_node", keys);
    const Target target(deck, gpu);
    const StagePlans stages = fit_stages({deck, target.backend(), ranks, 0, target.memory_bytes()});
    REQUIRE(stages.size() == 1);
    return std::pair(stages.front()->state().shape.shards_weights, stages.front()->state().memory);
  };
  first_rank("h100", 8, {});
  CHECK_FALSE(first_rank("1000GiB", 8, {}).first);
  // Without expert ranks nothing else fits. A rank then has an eighth of all but the vocabulary and two
  // layers.
  const auto [shards, memory] = first_rank("h200", 8, {"parallel.expert=1"});
  CHECK(shards);
  CHECK(memory.bytes(Owner::gradients) ==
        Catch::Approx(4 * (33.64e9 / 8 + 1.02e9 + 2 * 0.843e9)).epsilon(0.01));
}

TEST_CASE("a plan for GPUs leaves NCCL its buffers") {
  Deck deck = input("qwen3_5_35b_h100", {});
  const Target target(deck, "h100");
  const auto mebibytes = [&](const ParallelKeys& keys, Index ranks) {
    Deck changed = deck;
    changed.parallel = keys;
    const RankPlan plan({changed, target.backend(), ranks}, 0);
    return (target.memory_bytes() - room_in(target.memory_bytes(), changed, plan.mesh())) / (1 << 20) - 1792;
  };
  CHECK(mebibytes({}, 1) == 0);
  CHECK(mebibytes({}, 8) == 512);
  CHECK(mebibytes({.expert = 8}, 8) == 512 + 7 * 384);
  // The context, data, pipeline, expert and world groups.
  CHECK(mebibytes({.context = 2, .expert = 8, .pipeline = 2}, 16) == 5 * 512 + (7 + 1 + 1) * 384);
  deck.optimizer.name = OptimizerName::muon;  // which sends shards among a matrix's holders
  CHECK(mebibytes({}, 8) == 512 + 7 * 384);
  CHECK(mebibytes({.expert = 8}, 8) == 512 + 7 * 384);
}

}  // namespace
}  // namespace sheaf::test
