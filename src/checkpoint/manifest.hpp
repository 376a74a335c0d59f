#pragma once

#include <vector>

#include "checkpoint/run_state.hpp"
#include "core/error.hpp"
#include "deck/settings.hpp"
#include "io/durable.hpp"

namespace sheaf {

/// What a run was started with.
struct RunOrigin {
  Settings given;                   ///< as `Deck::values`
  Settings fixed;                   ///< `fixed_settings`, and the digests of the data and of `model.from`
  std::filesystem::path source;     ///< `model.from`
  std::string config;               ///< as `Deck::own_config`
  std::filesystem::path tokenizer;  ///< empty for bytes
  std::string chat_template;        ///< the text of `data.chat_template`
  Settings resolved;                ///< as `Deck::resolved`; empty in early checkpoints
  Settings companions;              ///< `digest_companions`; empty in early checkpoints
  std::map<std::string, Index> choices;  ///< the job's ranks, and the sizes that it chose; likewise
};

/// A checkpoint's manifest.json, which docs/checkpoints.md describes. Every version must stay readable.
struct Manifest {
  static constexpr int version = 2;
  static constexpr const char* file_name = "manifest.json";
  /// Rises when a fix changes the tokens that the same files give.
  static constexpr Index newest_data_revision = 1;

  RunState state;
  bool milestone = false;
  std::string precision;  ///< in which the run computed; empty in early checkpoints
  RunOrigin origin;
  Index data_revision = newest_data_revision;
  std::vector<FileSum> files;
};

/// The checkpoint may be sound, so no older one may take its place.
class NewerFormat : public InputError {
 public:
  using InputError::InputError;
};

void write_manifest(const std::filesystem::path& checkpoint, const Manifest& manifest);
/// Throws `InputError` if it is missing or damaged.
Manifest read_manifest(const std::filesystem::path& checkpoint);

}  // namespace sheaf
