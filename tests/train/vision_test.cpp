#include <fmt/ranges.h>

#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "backend/registry.hpp"
#include "session.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

using Catch::Approx;
using Packs = std::vector<std::vector<Index>>;

const Packs with_images{{1, 2}, {3, 5}, {4, 6}};
const Packs text_only{{0, 5}, {10}};
const Overrides passes{"train.packs_per_step=3", "train.packs_per_pass=1"};
const Overrides base = encoder_keys() + synthetic_images(120) + passes;
const Overrides exact = base + Overrides{"precision=fp32"};

Tensors tower(Tensors tensors, bool encoder) {
  std::erase_if(tensors,
                [&](const auto& entry) { return entry.first.starts_with(encoder_prefix) != encoder; });
  return tensors;
}

bool all_zero(const std::vector<float>& values) {
  return std::ranges::count(values, 0.0F) == std::ssize(values);
}

/// Three tokens of text, and then a token, 2 × 2 of an image and a token.
class TwoDocuments final : public Corpus {
 public:
  Index documents() const override { return 2; }
  Index length(Index document) const override { return 3 + 3 * document; }
  void read(Index /*document*/, Index /*offset*/, std::span<std::int32_t> tokens,
            std::span<std::int32_t> targets) const override {
    std::ranges::fill(tokens, 7);
    std::ranges::fill(targets, 8);
  }
  std::vector<ImageItem> images(Index document) const override {
    return std::vector(document, ImageItem{1, 1, 4, 4});
  }
  void read_image(Index /*document*/, Index /*item*/, std::span<std::uint8_t> patches) const override {
    for (std::uint8_t value = 0; std::uint8_t& byte : patches) byte = value += 37;
  }
};

TEST_CASE("positions on three axes restart in each document") {
  Session session(hybrid_deck(false), exact);
  Engine& engine = session.engine();
  const auto batch_of = [&](const Pack& pack) {
    return make_batch(TwoDocuments(), engine.batch_layout(), {&pack, 1});
  };
  Batch both = batch_of({{{0, 0, 3}, {1, 0, 6}}});
  const auto axis = [&](Index index) {
    const auto positions = both.microbatches[0].array(HostMicrobatch::positions + index);
    return std::vector(positions.begin(), positions.begin() + 9);
  };
  CHECK(axis(0) == std::vector{0, 1, 2, 0, 1, 1, 1, 1, 3});
  CHECK(axis(1) == std::vector{0, 1, 2, 0, 1, 1, 2, 2, 3});
  CHECK(axis(2) == std::vector{0, 1, 2, 0, 1, 2, 1, 2, 3});

  const auto losses = [&](const Batch& batch) {
    engine.submit_forward(batch);
    engine.collect();
    return engine.token_losses();
  };
  const std::vector<float> packed = losses(both);
  const std::vector<float> alone = losses(batch_of({{{1, 0, 6}}}));
  CHECK(relative_error(std::span(packed).subspan(3, 6), std::span(alone).first(6)) < 1e-6);
}

TEST_CASE("the encoder's chunks, its recomputation and the passes change only rounding") {
  const bool odd = GENERATE(false, true);
  const Overrides change = GENERATE(
      Overrides{"vision.chunk_patches=1"}, Overrides{"vision.recompute=true", "train.recompute=true"},
      Overrides{"vision.chunk_patches=1", "vision.recompute=true", "packing.static=false"},
      Overrides{"train.packs_per_pass=1", "packing.alignment=4", "mdp=false"});
  CAPTURE(odd, change);
  const Overrides longer = encoder_keys(odd) + synthetic_images(640) +
                           Overrides{"precision=fp32", "packing.token_budget=640", "train.packs_per_step=5"};
  const Packs packs{{1}, {2}, {3}, {4}, {6}};  // more than the least chunk, which holds the largest image
  Session plain(hybrid_deck(false), longer);
  Session changed(hybrid_deck(false), longer + change);
  REQUIRE(changed.batch(packs).images.patches > changed.corpus().largest_image());
  changed.poison();
  CHECK(changed.step(packs).loss_sum == Approx(plain.step(packs).loss_sum).epsilon(1e-6));
  check_close(changed.gradients(), plain.gradients(), 2e-5);
}

TEST_CASE("a step without images is that of a run without the encoder") {
  Session session(hybrid_deck(), exact);
  session.step(with_images);
  for (const auto& [name, values] : tower(session.gradients(), true)) CHECK_FALSE(all_zero(values));
  session.poison();
  const StepResult result = session.step(text_only);
  for (const auto& [name, values] : tower(session.gradients(), true)) CHECK(all_zero(values));

  std::vector<Document> documents;
  for (Index i = 0; i <= 10; ++i) {
    Document targets(session.corpus().length(i));
    session.corpus().read(i, 0, documents.emplace_back(targets.size()), targets);
  }
  Session text(hybrid_deck(), passes + Overrides{"precision=fp32"}, documents);
  CHECK(text.step(text_only).loss_sum == result.loss_sum);
  check_same_bits(tower(session.gradients(), false), text.gradients());
}

TEST_CASE("the encoder can be frozen, or learn at its own rate") {
  const Overrides keys = exact + Overrides{"optimizer.clip=0", "train.steps=1"};
  const auto trained = [&](const Overrides& more) {
    Session session(hybrid_deck(), keys + more);
    session.poison();
    session.run();
    return session.weights();
  };
  const Tensors plain = trained({});
  const Tensors frozen = trained({"vision.freeze=true"});
  check_same_bits(tower(frozen, false), tower(plain, false));
  check_same_bits(tower(frozen, true), tower(Session(hybrid_deck(), keys).weights(), true));
  const Tensors slow = trained({"vision.lr=7e-4"});
  check_same_bits(tower(slow, false), tower(plain, false));
  check_close(tower(slow, true), tower(trained({"optimizer.lr=7e-4"}), true), 1e-6);
}

TEST_CASE("every backend's encoder, at head size 72, and its multi-token layer agree with portable's") {
  const std::string backend = GENERATE(from_range(backend_names()));
  const auto gradients = [&](const std::string& name, const std::string& precision) {
    Session session(hybrid_deck(false),
                    base + Overrides{"backend=" + name, "precision=" + precision, "train.mtp_weight=0.3"});
    for (const Operations::Choice& choice : session.engine().rank().model.operations.choices())
      CHECK(choice.declined.empty());
    session.poison();
    session.step(with_images);
    Tensors all = session.gradients();
    std::erase_if(all, [](const auto& entry) {
      return !entry.first.starts_with(encoder_prefix) && !entry.first.starts_with("mtp.");
    });
    return all;
  };
  const Tensors reference = gradients("portable", "fp32");
  const Tensors rounded = gradients("portable", "bf16");
  for (const auto& [name, values] : gradients(backend, "bf16")) {
    CAPTURE(backend, name);
    const double rounding = relative_error(rounded.at(name), reference.at(name));
    CHECK(rounding < 0.05);
    CHECK(relative_error(values, reference.at(name)) <= 2 * rounding);
  }
}

TEST_CASE("one graph of the decoder serves any images, in any precision") {
  const auto backend = make_backend("auto", device());
  if (!backend->can_capture()) SKIP("no backend of this build captures graphs");
  const auto [fp8, mtp] = GENERATE(table<bool, std::string>({{false, "0"}, {false, "0.3"}, {true, "0.3"}}));
  if (fp8 && !backend->hardware().fp8) SKIP("this GPU has no fp8");
  const Overrides keys = encoder_keys() + synthetic_images(120) + Overrides{"train.mtp_weight=" + mtp} +
                         (fp8 ? fp8_sizes(true) + Overrides{"precision=fp8"}
                              : Overrides{"train.packs_per_step=2", "train.packs_per_pass=1"});
  const auto train = [&](const std::string& graphs) {
    Session session(hybrid_deck(), keys + Overrides{"graphs=" + graphs});
    std::vector<double> trace;
    for (const Packs& packs :
         {Packs{{1, 2}, {3, 5}}, text_only, Packs{{7}, {0, 8}}, Packs{{15}}, Packs{{1, 2}}}) {
      if (graphs != "none") session.poison();
      const StepResult result = session.step(packs, 1e-3);
      CHECK(result.applied);
      trace.insert(trace.end(), {result.loss_sum, result.mtp_loss_sum, result.gradient_norm});
    }
    CHECK((session.engine().graphs().replays() > 0) == (graphs != "none"));
    return std::pair(trace, tower(session.weights(), true));
  };
  const auto eager = train("none");
  for (const std::string graphs : {"step", "[attn,moe_router,moe_preprocess]"}) {
    CAPTURE(fp8, mtp, graphs);
    const auto graphed = train(graphs);
    CHECK(graphed.first == eager.first);
    check_same_bits(graphed.second, eager.second);
  }
}

TEST_CASE("a chat with image parts trains as its tokens, labels and images do when they are spelled out") {
  const TempDir folder;
  for (const char* name : {"image-0-4-0.png", "image-2-1-0.png"})
    std::filesystem::copy(fixture("qwen3_5_vl") / name, folder.path());
  const auto chat_template = folder.write(
      "template.jinja",
      "{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}"
      "{% for p in m.content %}{{ '(\t)' if p.type == 'image' else p.text }}{% endfor %}{% endif %}<end>"
      "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}");  // the tab is the image token
  const auto chat = [](const std::string& first, const std::string& second) {
    return fmt::format(R"({{"messages": [{{"role": "user", "content": [{{"type": "image", "image": "{}"}},)"
                       R"( {{"type": "text", "text": "or"}}, {{"type": "image", "image": "{}"}}]}},)"
                       R"( {{"role": "assistant", "content": "Both"}}]}})",
                       first, second);
  };
  const std::string prompt = "<user>(\t)or(\t)<end><assistant>";
  const std::string text = prompt + "Both<end>";
  const Document ids(text.begin(), text.end());
  Document labels = ids;
  std::fill_n(labels.begin(), prompt.size(), -100);
  const std::string spelled = fmt::format(
      R"({{"input_ids": [{}], "labels": [{}], "images": ["image-0-4-0.png", "image-2-1-0.png"]}})",
      fmt::join(ids, ","), fmt::join(labels, ","));

  const auto gradients = [&](const std::string& record) {
    Session session(
        hybrid_deck(),
        encoder_keys() + Overrides{"model.vocab_size=264", "data.chat_template=" + chat_template.string(),
                                   "data.train=" + folder.write("train.jsonl", record).string()});
    CHECK(session.step({{0}}).targets == std::ssize(text) - std::ssize(prompt));
    return session.gradients();
  };
  const Tensors expected = gradients(spelled);
  for (const auto& [name, values] : tower(expected, true)) CHECK_FALSE(all_zero(values));
  check_same_bits(gradients(chat("image-0-4-0.png", "image-2-1-0.png")), expected);
  CHECK(gradients(chat("image-2-1-0.png", "image-0-4-0.png")) != expected);
}

TEST_CASE("the encoder's FLOPs follow Megatron-Bridge's formula, with the patch projection") {
  const Deck deck = load_deck(source_dir() / "inputs/proxy_vl.yaml");
  const double r = 6622;
  const double w = 1152;
  const double squares = 3e6;
  CHECK(deck.model.vision->flops(deck.model.hidden, false, r, squares) ==
        Approx(6 * r * (1536 * w + 2 * (4 * w * w + 2 * w * 4304)) + 1.5 * r * (16 * w * w + 4 * w * 2048) +
               12 * 2 * w * squares));
}

}  // namespace
}  // namespace sheaf::test
