#pragma once

#include "checkpoint/checkpoint.hpp"
#include "deck/deck.hpp"
#include "families/family.hpp"

// A LoRA adapter as peft saves it. For a matrix of the routed experts, peft has A as [experts × rank, inputs]
// and B as [outputs, rank × experts]. Sheaf has [experts, inputs, rank] and [experts, outputs, rank].

namespace sheaf {

inline constexpr const char* adapter_weights_file = "adapter_model.safetensors";

/// The tensors of `lora.from`, with Sheaf's names and shapes. Throws `InputError` for one that is neither an
/// A nor a B matrix.
std::map<std::string, StoredTensor> open_adapter_folder(const Deck& deck);

/// A checkpoint's tensor, which must outlive the result, in peft's layout.
struct PeftMatrix {
  std::vector<Index> shape;
  TensorReader read;

  PeftMatrix(const TensorNames& names, const std::string& name, const SavedTensor& tensor);
};

struct PeftFolder {
  std::map<std::string, PeftMatrix> tensors;
  std::string config;  ///< adapter_config.json

  /// peft goes by the modules of transformers' class, which nests the decoder only beside an encoder,
  /// whatever the folder's tensors are called.
  PeftFolder(const Checkpoint& checkpoint, bool has_vision);
};

}  // namespace sheaf
