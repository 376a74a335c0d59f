#pragma once

#include "model/spec.hpp"

namespace sheaf {

struct ConfigReader;

/// A name, or a part of one, as Sheaf and as Hugging Face folders have it.
struct Rename {
  std::string own;
  std::string stored;
};

struct TensorPart {
  std::string name;
  std::vector<Index> shape;
};

/// How a family's folders name the tensors that blocks declare and checkpoints store.
struct TensorNames {
  /// A name takes the first that matches. Folders may use any, and a fresh export uses the first.
  std::vector<Rename> renames;
  bool renames_modules = true;  ///< whether transformers' classes, and so peft's adapters, follow them too
  std::vector<std::string> expert_matrices;  ///< gate, up and down, in a folder that stores each expert apart
  bool exports_parts = false;                ///< whether the published models do
  std::string nested_root;  ///< the decoder's, in place of "model.", in a folder with a vision encoder
  /// Whether an expert's gate and up outputs alternate in folders, and its matrices are [inputs, outputs].
  bool interleaves_experts = false;

  std::string own(std::string name) const;
  std::string stored(std::string name, bool has_vision) const;
  /// Sheaf's name, and all that it has in folders and in transformers' classes.
  std::vector<std::string> spellings(const std::string& name) const;
  /// Fused experts' matrices in order, under Sheaf's names. Any other tensor is its own one part.
  std::vector<TensorPart> parts(const std::string& name, const std::vector<Index>& shape) const;
};

/// All that Sheaf knows of a `model_type`.
struct Family {
  std::string model_type;
  std::string text_type;  ///< that of its `text_config`, if it may have one
  std::string
      other_type;  ///< of models with the same design, which transformers lacks and an export replaces
  std::string architecture;            ///< what the names of transformers' classes start with
  std::string defaults;                ///< transformers', as the entries of a YAML map
  std::vector<Rename> key_aliases;     ///< further names of keys, which an export replaces
  std::vector<std::string> deck_keys;  ///< whose values in a config.json do not count
  /// Asks for the same keys whatever their values: a run on an empty config is what declares them.
  ModelSpec (*describe)(ConfigReader& config) = nullptr;
  TensorNames names;
};

const std::vector<Family>& families();
/// Also by its `text_type`. Throws `InputError` if there is none.
const Family& family_of(const std::string& model_type);

}  // namespace sheaf
