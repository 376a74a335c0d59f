#pragma once

#include <span>
#include <vector>

#include "batch/image_batch.hpp"
#include "model/microbatch.hpp"
#include "pack/pack.hpp"
#include "parallel/mesh.hpp"

namespace sheaf {

/// What decides where a step's packs and images go.
struct BatchLayout {
  BatchLayout(const Deck& deck, const Mesh& ranks, const MicrobatchShape& bounds)
      : mesh(ranks),
        shape(bounds),
        packing(deck.packing),
        vision(deck.model.vision),
        ngram_tables(deck.model.ngram_tables([&](Index layer) { return ranks.has_layer(layer); })),
        mdp(deck.mdp),
        images(deck.vision) {}

  const Mesh& mesh;
  MicrobatchShape shape;
  PackingKeys packing;
  std::optional<VisionSpec> vision;
  std::vector<NgramSpec> ngram_tables;  ///< of this rank's layers
  bool mdp;
  VisionKeys images;
};

/// What the host must know of a microbatch to enqueue it.
struct RowsInUse {
  Index all = 0;  ///< one past the last, over all context ranks
  // This rank's `TargetRows::count`.
  Index targets = 0;
  Index mtp_targets = 0;
};

/// A microbatch's input on the host, as the device will hold it.
struct HostMicrobatch {
  /// One without any document.
  explicit HostMicrobatch(const MicrobatchShape& shape);

  /// The arrays in `rows`, each with an entry for every row. Only a run with images has those from `places`
  /// on.
  enum Array : std::uint8_t { tokens, targets, by_token, target_rows, places, positions };

  /// With multi-token prediction the first four come again from here on, as `ShiftedTokens` has them.
  static Index first_shifted(const MicrobatchShape& shape) {
    return shape.image_patches > 0 ? positions + 3 : Index{places};
  }
  /// Those of `Microbatch::ngrams` come last.
  static Index first_ngram(const MicrobatchShape& shape) {
    return first_shifted(shape) + (shape.has_mtp ? Index{places} : 0);
  }
  static Index arrays(const MicrobatchShape& shape) { return first_ngram(shape) + 2 * shape.ngram_heads; }
  std::span<std::int32_t> array(Index index) { return std::span(rows).subspan(index * length, length); }

  std::vector<Piece> pieces;
  std::vector<std::int32_t> rows;
  Index length;  ///< of each array
  RowsInUse in_use;
};

/// One step: this data rank's microbatches, and the counts of all packs.
struct Batch {
  std::vector<HostMicrobatch> microbatches;
  Index own_targets = 0;
  Index own_mtp_targets = 0;
  Index packs = 0;
  Index tokens = 0;
  double length_squares = 0;
  ImageBatch images;
};

/// Data ranks take the packs in turn, and read no others. All get as many microbatches, empty ones if need
/// be.
Batch make_batch(const Corpus& corpus, const BatchLayout& layout, std::span<const Pack> packs);

}  // namespace sheaf
