#include "batch/batch.hpp"

#include <algorithm>

namespace sheaf {
namespace {

MicrobatchInput input_of(HostMicrobatch& mb) {
  return {mb.pieces, mb.array(HostMicrobatch::tokens), mb.array(HostMicrobatch::targets)};
}

void sort_rows_by_token(const MicrobatchInput& input, std::span<std::int32_t> by_token) {
  std::vector<std::int64_t> keys;
  keys.reserve(by_token.size());
  for (const Piece& piece : input.pieces) {
    for (Index row = piece.first_row; row < piece.first_row + piece.length; ++row) {
      keys.push_back(Index{input.tokens[row]} << 32 | row);
    }
  }
  std::ranges::sort(keys);
  std::ranges::transform(keys, by_token.begin(),
                         [](std::int64_t key) { return static_cast<std::int32_t>(key); });
}

/// Writes this context rank's `TargetRows`, and returns their number.
Index list_target_rows(const BatchLayout& layout, HostMicrobatch& mb, Index first_array) {
  const auto targets = mb.array(first_array + HostMicrobatch::targets);
  const auto listed = mb.array(first_array + HostMicrobatch::target_rows);
  const Index rank = layout.mesh.rank(Group::context);
  Index count = 0;
  CutDocument document{static_cast<int>(layout.shape.context)};
  for (const Piece& piece : mb.pieces) {
    document = document.next(static_cast<int>(round_up(piece.length, layout.shape.alignment)));
    document.find([&](int /*chunk*/, const Cut& cut) {
      const int real = cut.rank == rank ? std::min(cut.size, piece.length - cut.offset) : 0;
      for (int i = 0; i < real; ++i) {
        if (targets[piece.first_row + cut.offset + i] != no_target) listed[count++] = cut.first_row + i;
      }
      return false;
    });
  }
  return count;
}

/// Returns the number of targets. A document's last row gets token 0 and no target.
Index shift_tokens(HostMicrobatch& mb, Index first_array) {
  const MicrobatchInput now = input_of(mb);
  const MicrobatchInput shifted{mb.pieces, mb.array(first_array + HostMicrobatch::tokens),
                                mb.array(first_array + HostMicrobatch::targets)};
  Index targets = 0;
  for (const Piece& piece : mb.pieces) {
    const Index end = piece.first_row + piece.length;
    for (Index row = piece.first_row; row < end; ++row) {
      shifted.tokens[row] = row + 1 < end ? now.tokens[row + 1] : 0;
      shifted.targets[row] = row + 1 < end ? now.targets[row + 1] : no_target;
      targets += shifted.targets[row] != no_target ? 1 : 0;
    }
  }
  sort_rows_by_token(shifted, mb.array(first_array + HostMicrobatch::by_token));
  return targets;
}

/// Before images take their tokens' place.
void hash_ngrams(const BatchLayout& layout, HostMicrobatch& mb) {
  for (const NgramSpec& table : layout.ngram_tables) {
    Index array = HostMicrobatch::first_ngram(layout.shape) + 2 * table.first_head;
    for (const NgramSpec::Head& head : table.heads) {
      const auto rows = mb.array(array++);
      for (const Piece& piece : mb.pieces) {
        table.hash(head, mb.array(HostMicrobatch::tokens).subspan(piece.first_row, piece.length),
                   rows.subspan(piece.first_row, piece.length));
      }
      sort_rows_by_token({mb.pieces, rows}, mb.array(array++));
    }
  }
}

}  // namespace

HostMicrobatch::HostMicrobatch(const MicrobatchShape& shape)
    : pieces(shape.slots()), rows(arrays(shape) * shape.rows(), -1), length(shape.rows()) {}

Batch make_batch(const Corpus& corpus, const BatchLayout& layout, std::span<const Pack> packs) {
  Batch batch{.packs = std::ssize(packs)};
  for (const Pack& pack : packs) {
    for (const Segment& segment : pack.segments) {
      batch.tokens += segment.length;
      batch.length_squares += static_cast<double>(segment.length * segment.length);
    }
  }
  const Index replicas = layout.mesh.size(Group::data);
  const Index per_round = layout.shape.packs * replicas;
  DealtPacks dealt(ceil_div(batch.packs, per_round) * replicas);
  for (Index i = 0; i < batch.packs; ++i) dealt[i / per_round * replicas + i % replicas].push_back(packs[i]);
  for (Index own = layout.mesh.rank(Group::data); own < std::ssize(dealt); own += replicas) {
    HostMicrobatch& mb = batch.microbatches.emplace_back(layout.shape);
    const MicrobatchCounts counts = lay_out(corpus, layout.packing, dealt[own], input_of(mb));
    mb.in_use = {counts.rows, list_target_rows(layout, mb, 0)};
    batch.own_targets += counts.targets;
    hash_ngrams(layout, mb);
    if (!layout.shape.has_mtp) continue;
    const Index shifted = HostMicrobatch::first_shifted(layout.shape);
    batch.own_mtp_targets += shift_tokens(mb, shifted);
    mb.in_use.mtp_targets = list_target_rows(layout, mb, shifted);
  }
  if (layout.shape.image_patches > 0)
    batch.images = prepare_images(corpus, layout, dealt, batch.microbatches);
  for (HostMicrobatch& mb : batch.microbatches)
    sort_rows_by_token(input_of(mb), mb.array(HostMicrobatch::by_token));
  return batch;
}

}  // namespace sheaf
