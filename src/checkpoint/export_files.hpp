#pragma once

#include "checkpoint/manifest.hpp"

// The files of an exported folder, other than its weights.

namespace sheaf {

/// All that is not weights: config, tokenizer, chat templates, processors, licence.
void copy_source_files(const std::filesystem::path& source, const std::filesystem::path& target);

/// Changes the type in the folder's config.json, to which transformers converts the weights.
void declare_fp32(const std::filesystem::path& target);

/// A copy of a tokenizer.json and of the files that belong to it; for an empty path, the byte tokenizer.
void write_tokenizer(const std::filesystem::path& tokenizer, const std::filesystem::path& target);

/// In place of the template that the folder has.
void write_chat_template(const std::string& text, const std::filesystem::path& target);

/// The config.json of a run from fresh weights.
void write_fresh_config(const RunOrigin& origin, bool has_vision, const std::filesystem::path& target);

/// Puts the run's limits on an image's area into the folder's processor config, which it makes if need be.
void write_processor(const RunOrigin& origin, const std::filesystem::path& target);

inline constexpr Index byte_vocabulary = 257;

}  // namespace sheaf
