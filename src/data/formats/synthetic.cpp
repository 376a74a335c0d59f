#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/random.hpp"
#include "data/corpus.hpp"

namespace sheaf {
namespace {

class SyntheticCorpus final : public Corpus {
 public:
  SyntheticCorpus(const SyntheticKeys& keys, Index vocabulary, const Random& random)
      : keys_(keys),
        mu_(std::log(keys.mean) - keys.sigma * keys.sigma / 2),
        vocabulary_(static_cast<std::uint64_t>(vocabulary)),
        lengths_(random.fork(0)),
        tokens_(random.fork(1)) {}

  Index documents() const override { return Index{1} << 40; }

  Index length(Index document) const override {
    // Not exp(mu): with sigma 0, exp(ln(mean)) may round to just below the mean.
    const double drawn =
        keys_.sigma == 0 ? keys_.mean : std::exp(mu_ + keys_.sigma * lengths_.normal(document));
    return static_cast<Index>(
        std::clamp(drawn, static_cast<double>(keys_.min), static_cast<double>(keys_.max)));
  }

  void read(Index document, Index offset, std::span<std::int32_t> tokens,
            std::span<std::int32_t> targets) const override {
    const Random stream = tokens_.fork(document);
    const Index end = length(document);
    const auto prompt = static_cast<Index>(keys_.masked * static_cast<double>(end));
    const auto token = [&](Index position) {
      return static_cast<std::int32_t>(((stream.bits(position) >> 32) * vocabulary_) >> 32);
    };
    for (Index i = 0; i < std::ssize(tokens); ++i) {
      tokens[i] = token(offset + i);
      const Index next = offset + i + 1;
      targets[i] = next >= prompt && next < end ? token(next) : no_target;
    }
  }

 private:
  SyntheticKeys keys_;
  double mu_;
  std::uint64_t vocabulary_;
  Random lengths_;
  Random tokens_;
};

// The mock data of Megatron's MDP recipes. Sides are in tokens.
constexpr Index text_only_every = 5;
constexpr Index max_items = 3;
constexpr Index min_tokens = 100;
constexpr Index max_tokens = 500;
constexpr Index min_side = 2;
constexpr Index max_side = 16;
constexpr Index max_frames = 3;

class SyntheticImages final : public Corpus {
 public:
  SyntheticImages(std::unique_ptr<Corpus> text, const VisionSpec& vision, Index vocabulary,
                  const Random& random)
      : text_(std::move(text)),
        vision_(vision),
        substitute_(static_cast<std::int32_t>((vision.image_token + 1) % vocabulary)),
        shapes_(random.fork(0)),
        pixels_(random.fork(1)) {}

  Index documents() const override { return text_->documents(); }
  Index length(Index document) const override { return text_->length(document); }
  Index largest_image() const override { return max_tokens * vision_.token_patches(); }

  void read(Index document, Index offset, std::span<std::int32_t> tokens,
            std::span<std::int32_t> targets) const override {
    text_->read(document, offset, tokens, targets);
    const Index count = std::ssize(tokens);
    std::ranges::replace(tokens, vision_.image_token, substitute_);
    std::ranges::replace(targets.first(count), vision_.image_token, substitute_);
    const auto at = [&](std::span<std::int32_t> values, Index position) {
      return values.begin() + std::clamp<Index>(position - offset, 0, count);
    };
    for (const ImageItem& item : images(document)) {
      const Index end = item.offset + item.patches() / vision_.token_patches();
      std::fill(at(tokens, item.offset), at(tokens, end), vision_.image_token);
      std::fill(at(targets, item.offset - 1), at(targets, end - 1), no_target);
    }
  }

  /// Each item has an equal share of the image tokens at most, and lies inside an equal share of the rows.
  std::vector<ImageItem> images(Index document) const override {
    if (document % text_only_every == 0) return {};
    const Random stream = shapes_.fork(document);
    std::uint64_t draws = 0;
    const auto draw = [&](Index low, Index high) {
      return low + static_cast<Index>(stream.bits(draws++) >> 1) % (high - low + 1);
    };
    const Index rows = length(document);
    const Index total = std::min(draw(min_tokens, max_tokens), rows / 2);
    const Index count = std::min(draw(1, max_items), total / (min_side * min_side));
    std::vector<ImageItem> items;
    for (Index i = 0; i < count; ++i) {
      const Index wanted = draw(0, 3) == 0 ? draw(2, max_frames) : 1;
      const Index frames = std::min(wanted, total / count / (min_side * min_side));
      const Index area = std::min(total / count / frames, max_side * max_side);
      const Index height =
          draw(std::max(min_side, ceil_div(area, max_side)), std::min(max_side, area / min_side));
      const Index width = area / height;
      const Index offset = i * (rows / count) + draw(1, rows / count - frames * height * width - 1);
      items.push_back({offset, frames, height * vision_.merge, width * vision_.merge});
    }
    return items;
  }

  void read_image(Index document, Index item, std::span<std::uint8_t> patches) const override {
    const Random stream = pixels_.fork(document).fork(item);
    const std::size_t words = patches.size() / sizeof(std::uint64_t);
    for (std::size_t i = 0; i < words; ++i) {
      const std::uint64_t word = stream.bits(i);
      std::memcpy(&patches[i * sizeof word], &word, sizeof word);
    }
    for (std::size_t i = words * sizeof(std::uint64_t); i < patches.size(); ++i) {
      patches[i] = static_cast<std::uint8_t>(stream.bits(i));
    }
  }

 private:
  std::unique_ptr<Corpus> text_;
  VisionSpec vision_;
  std::int32_t substitute_;  ///< for the image token, where the text happens to draw it
  Random shapes_;
  Random pixels_;
};

}  // namespace

std::unique_ptr<Corpus> synthetic_corpus(const SyntheticKeys& keys, Index vocabulary, std::uint64_t seed) {
  // The run's seed also draws weights and the shuffle, so the corpus takes a stream of its own.
  constexpr std::uint64_t stream = 0x636f72707573;
  return std::make_unique<SyntheticCorpus>(keys, vocabulary, Random(seed).fork(stream));
}

std::unique_ptr<Corpus> synthetic_corpus(const Deck& deck) {
  const SyntheticKeys& keys = deck.data.synthetic.value();
  auto text = synthetic_corpus(keys, deck.model.vocabulary, deck.train.seed);
  if (!keys.images) return text;
  constexpr std::uint64_t stream = 0x696d61676573;
  return std::make_unique<SyntheticImages>(std::move(text), deck.model.vision.value(), deck.model.vocabulary,
                                           Random(deck.train.seed).fork(stream));
}

}  // namespace sheaf
