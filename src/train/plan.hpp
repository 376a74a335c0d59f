#pragma once

#include "core/log.hpp"
#include "deck/deck.hpp"
#include "train/memory.hpp"

namespace sheaf {

/// What follows from a deck, a backend and the ranks before any memory is taken.
struct Plan {
  Plan(const Deck& run_deck, DeckUse deck_use, Backend& run_backend, const Mesh& run_mesh,
       Index packs_per_pass, Index largest_image);

  Index passes_per_step() const {
    return ceil_div(deck.train.packs_per_step, shape.packs * mesh.size(Group::data));
  }
  bool is_fp8() const { return deck.precision == Precision::fp8; }
  const char* precision() const { return is_fp8() ? "fp8" : name_of(type); }
  /// The most image tokens that a rank can have to encode in a step.
  Index worker_tokens() const;
  /// The hardware, the model, the kernels that run, and the memory.
  void describe(const Log& log) const;

  const Deck& deck;
  DeckUse use;
  Backend& backend;
  const Mesh& mesh;
  DType type;  ///< of weights and activations; fp8 is only for the factors of products
  PassShape shape;
  Decoder decoder;
  Memory memory;
};

/// Takes as many packs in a pass as pay and fit on every rank. Throws `InputError`, with what the run needs,
/// if none do. The choice depends on the device's total memory and never on what is free, so that results
/// repeat. `largest_image` is that of all the run's data; without one the encoder is not built.
std::unique_ptr<Plan> plan_run(const Deck& deck, DeckUse use, Backend& backend, const Mesh& mesh,
                               Index largest_image = 0);

}  // namespace sheaf
