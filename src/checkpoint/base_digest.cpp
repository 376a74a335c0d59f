#include "checkpoint/base_digest.hpp"

#include <algorithm>
#include <sstream>

#include "core/error.hpp"
#include "io/durable.hpp"
#include "model/spec.hpp"

namespace sheaf {

BaseDigest::BaseDigest(const std::filesystem::path& folder, const std::filesystem::path& cache) {
  if (folder.empty() || !has_weight_files(folder)) return;
  tensors_ = open_weight_folder(folder, multi_token_prefix);
  std::map<std::filesystem::path, StoredFile*> files;
  for (const auto& [name, tensor] : tensors_) files[tensor.file] = tensor.data.file.get();
  for (const auto& [path, file] : files)
    file->listener = std::bind_front(&FileDigest::hear, &files_.emplace_back(path, cache));
}

void BaseDigest::share_news(World& world) {
  std::string news;
  for (std::size_t file = 0; file < files_.size(); ++file) {
    for (const auto& [index, digest] : files_[file].take_news())
      news += fmt::format("{} {} {}\n", file, index, digest);
  }
  for (const std::string& text : world.gather_text(news)) {
    std::istringstream words(text);
    FileDigest::Part part{};
    for (std::size_t file = 0; words >> file >> part.index >> part.digest;) files_.at(file).add(part);
  }
}

std::string BaseDigest::finish(World& world) {
  // Nodes may have caches of their own.
  const bool is_known = std::ranges::all_of(files_, &FileDigest::is_known);
  if (std::ranges::count(world.gather_text(is_known ? "" : "unknown"), "unknown") > 0) {
    share_news(world);
    for (FileDigest& file : files_) file.read_missing(world.rank(), world.size());
    share_news(world);
  }
  std::uint64_t digest = 0;
  for (FileDigest& file : files_) {
    const std::uint64_t part = file.finish();
    digest = checksum_of(bytes_of(&part), digest);
  }
  return files_.empty() ? "" : fmt::format("digest {:016x}", digest);
}

}  // namespace sheaf
