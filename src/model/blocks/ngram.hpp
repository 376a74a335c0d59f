#pragma once

#include <span>

#include "model/blocks/delta.hpp"

namespace sheaf {

/// Qwen4's hashed n-gram table, whose rows join the residual streams before a layer's mixer.
///
/// Each head hashes a token and the one or more before it to a row of its own part of the table. The heads'
/// rows together give a value, and a key for each stream. A stream's agreement with its key gates the value,
/// and a convolution over the gated values is added to them.
struct NgramSpec {
  static constexpr std::array scopes = DeltaSpec::scopes;

  struct Head {
    Index tokens = 0;  ///< in its n-grams
    Index first_row = 0;
    Index rows = 0;
  };

  DeltaSpec mixer;
  Index streams = 1;
  std::vector<Head> heads;
  std::vector<Index> multipliers;  ///< of the token, of the one before, and so on
  std::int32_t end_token = 0;      ///< it stands for all before a document's start, and before itself
  Index table_rows = 0;
  Index head_size = 0;
  Index conv_width = 0;
  Index first_head = 0;  ///< among those of all the model's tables

  Index width() const { return std::ssize(heads) * head_size; }
  /// One head's row of the table for each token of a document.
  void hash(const Head& head, std::span<const std::int32_t> tokens, std::span<std::int32_t> rows) const;

  void count(Flops& flops, Index hidden) const {
    mixer.count(flops, hidden);
    flops.per_token(Part::products, width() * (streams + 1) * hidden);
  }

  void require(LayoutNeeds& needs) const {
    mixer.require(needs);
    needs.widths.insert(table_rows);
  }

  void record(ModelFacts& facts) const {
    mixer.record(facts);
    facts.layer_types.back() = 'n';
    facts.add("ngram_size", multipliers.size());
    facts.add("ple_embed_dim", width());
    facts.add("ple_conv_kernel_size", conv_width);
    facts.add("ngram_hashes",
              fmt::format("{} heads from {} rows on, with the multiplier {} and the end token {}",
                          heads.size(), heads.front().rows, multipliers.front(), end_token));
  }

  std::unique_ptr<Block> build(const ModelContext& context, Index layer) const;
};

/// After its layer's prefix.
inline constexpr const char* ngram_table_name = "ple.ple_embedding.ngram_embedding.weight";

}  // namespace sheaf
