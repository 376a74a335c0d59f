#pragma once

#include <map>
#include <string>
#include <vector>

#include "support/paths.hpp"
#include "train/loop.hpp"

namespace sheaf::test {

using Overrides = std::vector<std::string>;
using Tensors = std::map<std::string, std::vector<float>>;
using Document = std::vector<std::int32_t>;

Overrides operator+(Overrides first, const Overrides& second);

std::filesystem::path fixture(const std::string& model);

/// A deck that trains a fixture on its own documents, in one pack a step, with the router losses off.
std::string fixture_deck(const std::string& model);

/// A deck with every kind of layer, in sizes that every backend's fast kernels take.
std::string hybrid_deck(bool routed = true);

/// For `hybrid_deck`: about the smallest sizes at which every large product gains from fp8.
Overrides fp8_sizes(bool routed);

/// An encoder with heads of size 72, or with `odd` sizes that suit no vector.
Overrides encoder_keys(bool odd = false);
/// Documents of a third of `longest` and more, of which every fifth has no image.
Overrides synthetic_images(Index longest);

/// Documents in which each token follows from the one before, so that a model learns them quickly.
std::vector<Document> learnable_documents(Index count, Index longest, std::uint64_t seed);

/// An engine for a deck, with its data and its log.
class Session {
 public:
  /// `documents`, if given, are the training data. Without a `world` it runs on one rank.
  Session(const std::string& yaml, const Overrides& overrides, const std::vector<Document>& documents = {},
          World* world = nullptr);

  Engine& engine() { return *engine_; }
  const Corpus& corpus() const { return *corpus_; }
  const std::string& log() const { return log_; }

  /// `packs` lists whole documents by number.
  Batch batch(const std::vector<std::vector<Index>>& packs) const;
  StepResult step(const std::vector<std::vector<Index>>& packs, double learning_rate = 0);
  /// The deck's whole run.
  std::vector<StepMetrics> run();

  // By declared name, with the experts both fused and one by one. Zero where another rank owns them.
  Tensors gradients() const;
  Tensors weights() const;
  Tensors state(std::string_view name) const;  ///< of the optimizer, by declared name alone
  std::vector<float> moments() const;

  /// Fills everything that a step must not depend on with NaN.
  void poison() const;

 private:
  TempDir folder_;
  std::string log_;
  Deck deck_;
  std::unique_ptr<World> single_;
  std::unique_ptr<Mesh> mesh_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Corpus> corpus_;
  std::unique_ptr<Engine> engine_;
};

/// Sets the first weight of one token's embedding.
void set_embedding(Session& session, Index token, float value);

void check_same_bits(const Tensors& a, const Tensors& b);
void check_close(const Tensors& a, const Tensors& b, double tolerance);

}  // namespace sheaf::test
