#include "data/lone_document.hpp"

#include "data/image/image_corpus.hpp"

namespace sheaf {
namespace {

class LoneDocument final : public Corpus {
 public:
  LoneDocument(std::span<const std::int32_t> values, bool labelled, std::span<const ImageReference> images) {
    const std::size_t length = values.size() / (labelled ? 2 : 1);
    tokens_.assign(values.begin(), values.begin() + static_cast<Index>(length));
    labels_.assign(values.end() - static_cast<Index>(length), values.end());
    labels_.push_back(no_target);
    for (ImageReference reference : images) {
      reference.numbers.document = 0;
      append_reference(reference, references_);
    }
  }

  std::string_view references() const { return references_; }

  Index documents() const override { return 1; }
  Index length(Index /*document*/) const override { return std::ssize(tokens_); }

  void read(Index /*document*/, Index offset, std::span<std::int32_t> tokens,
            std::span<std::int32_t> targets) const override {
    std::copy_n(tokens_.begin() + offset, tokens.size(), tokens.begin());
    std::copy_n(labels_.begin() + offset + 1, tokens.size(), targets.begin());
  }

 private:
  std::vector<std::int32_t> tokens_;
  std::vector<std::int32_t> labels_;
  std::string references_;
};

}  // namespace

std::unique_ptr<Corpus> open_lone_document(const RecordBatch& batch, Index document,
                                           std::span<const ImageReference> images, const Deck& deck) {
  const Index first = document == 0 ? 0 : batch.ends[document - 1].values;
  const RecordBatch::End& end = batch.ends[document];
  auto text = std::make_unique<LoneDocument>(std::span(batch.values).subspan(first, end.values - first),
                                             end.labelled, images);
  Shard shard{.image_references = text->references()};
  shard.corpus = std::move(text);
  expand_images(shard, deck);
  return std::move(shard.corpus);
}

}  // namespace sheaf
