#include "data/image/record.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "data/corpus.hpp"
#include "data/image/processor.hpp"
#include "data/image/reference.hpp"

namespace sheaf {
namespace {

/// Calls `use` with each picture's reference, whose header has been read. It lives only for that call.
template <class Use>
void for_pictures(const std::vector<std::string>& paths, const Place& place, const Use& use) {
  const std::string origin = fmt::format("{}:{}", place.file->string(), place.line);
  for (const std::string& given : paths) {
    if (given.empty() || given.find('\0') != std::string::npos || given.starts_with("http://") ||
        given.starts_with("https://") || given.starts_with("data:image/")) {
      place.reject(fmt::format("the image `{:.60}` is not a path; save it to a file, and name that", given));
    }
    const std::string path = std::filesystem::absolute(place.file->parent_path() / given).string();
    ImageReference reference{{}, path, origin};
    reference.refresh();
    use(reference);
  }
}

void attach_item(const std::vector<std::string>& paths, Index position, const Place& place,
                 RecordBatch& batch) {
  for_pictures(paths, place, [&](ImageReference& reference) {
    reference.numbers.document = batch.tally.documents - 1;
    reference.numbers.position = position;
    append_reference(reference, batch.images);
  });
}

}  // namespace

Index expanded_tokens(const ImagePaths& images, const VisionConfig& vision, const Place& place) {
  Index tokens = 0;
  for (const auto& paths : images) {
    const Index frames = ceil_div(std::ssize(paths), vision.temporal_patch);
    for_pictures({paths.front()}, place, [&](const ImageReference& reference) {
      const PictureSize size = processed_size(reference.numbers.size, frames, vision);
      tokens += frames * (size.height / vision.token_side()) * (size.width / vision.token_side());
    });
  }
  return tokens;
}

void attach_images(const ImagePaths& images, const ModelConfig& model, const Place& place, Index first_value,
                   RecordBatch& batch) {
  if (!model.vision) {
    if (!images.empty()) place.reject("the record has images, but " + model.why_no_vision);
    return;
  }
  const auto values = std::span(batch.values).subspan(first_value);
  const bool labelled = !values.empty() && batch.ends.back().labelled;
  const auto tokens = values.first(values.size() / (labelled ? 2 : 1));
  const auto labels = values.last(tokens.size());
  const std::int32_t image_token = model.vision->image_token;
  if (const Index count = std::ranges::count(tokens, image_token); count != std::ssize(images)) {
    place.reject(
        fmt::format("the record has {} image(s) but {} image token(s), id {}; give one token for each image, "
                    "which Sheaf expands",
                    images.size(), count, image_token));
  }

  const auto has_target = [&] {
    for (std::size_t i = 1; i < tokens.size(); ++i) {
      if (tokens[i] != image_token && labels[i] != no_target) return true;
    }
    return false;
  };
  Index masked = 0;
  auto token = tokens.begin();
  for (const auto& paths : images) {
    token = std::find(token, tokens.end(), image_token);
    const Index position = token++ - tokens.begin();
    masked += position > 0 && labels[position] != no_target ? 1 : 0;
    attach_item(paths, position, place, batch);
  }
  batch.tally.targets -= masked;
  batch.tally.untargeted_documents += masked > 0 && !has_target() ? 1 : 0;
}

}  // namespace sheaf
