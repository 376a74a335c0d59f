#pragma once

#include "checkpoint/manifest.hpp"

// Whether the files that go with a run's weights are still those that it trained with.

namespace sheaf {

/// In `RunOrigin::fixed`. Early checkpoints lack it, and so do runs on ids that name no tokenizer.
inline constexpr const char* tokenizer_key = "data.tokenizer";

/// In `RunOrigin::fixed`, where checkpoints leave frozen weights to `model.from`: its `BaseDigest`.
inline constexpr const char* base_key = "model.from's content";

// In `RunOrigin::fixed` too, where the run had one. A resume does not compare them, since it compares the
// tokens themselves.
inline constexpr const char* end_token_key = "the end token";
inline constexpr const char* template_key = "the chat template";  ///< also the start of its tokens' keys

/// Adds the digest of a chat template, and the tokens that it takes from the tokenizer's config.
void add_template(const std::string& text, const std::filesystem::path& tokenizer, Settings& fixed);

/// Adds what an older manifest implies: the defaults of later keys, and 0.1.0's end token and chat template.
void add_implied_keys(RunOrigin& origin, Index data_revision);

/// Of what the first `vocabulary` ids mean and of how text splits into them, however the file is formatted.
/// An empty path is the byte tokenizer. The result is empty if there is no such file.
std::string digest_of_tokenizer(const std::filesystem::path& file, Index vocabulary);

/// By name, of the templates and configs beside a tokenizer.json and of the processors' configs in `source`.
/// Either path may be empty.
Settings digest_companions(const std::filesystem::path& source, const std::filesystem::path& tokenizer);

/// Throws `InputError` if an export would get another config.json, tokenizer or companion than the run had.
/// The paths are where `model.from` and the tokenizer are now.
void check_export_inputs(const RunOrigin& origin, const std::filesystem::path& source,
                         const std::filesystem::path& tokenizer);

/// Throws `InputError` if transformers would add an adapter to this folder's weights.
void check_no_adapter(const std::filesystem::path& folder);

/// "KEY was X, and is now Y".
std::string describe_change(const std::string& key, const Settings& before, const Settings& now);

}  // namespace sheaf
