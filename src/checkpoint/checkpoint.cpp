#include "checkpoint/checkpoint.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <sheaf/run.hpp>
#include <sstream>

#include "io/file_digest.hpp"

namespace sheaf {
namespace {

namespace fs = std::filesystem;

/// A checkpoint that the ranks open together. File `i` is checked by rank `i` modulo the ranks, which on the
/// same layout is the one that loads it, from its node's cache. The others get the header from that rank.
class Opening {
 public:
  /// Throws `InputError` for damage in this rank's share.
  Opening(const World& world, fs::path folder, FileKind needed)
      : folder_(std::move(folder)), manifest_(read_manifest(folder_)) {
    for (const FileSum& sum : manifest_.files) {
      if (needed == FileKind::weights && !is_of_kind(sum.name, FileKind::weights)) continue;
      const auto file = std::make_shared<StoredFile>(folder_ / sum.name);
      if (std::ssize(files_) % world.size() == world.rank()) check(*file, sum);
      files_.emplace_back(file, sum.bytes);
    }
  }

  /// All ranks call it, once none has found damage.
  Checkpoint finish(World& world) {
    const std::vector<std::string> texts = world.gather_text(headers_);
    std::vector<std::string_view> rest(texts.begin(), texts.end());
    std::vector<std::map<std::string, StoredTensor>> tensors;
    for (const auto& [file, bytes] : files_) {
      std::string_view& headers = rest[tensors.size() % rest.size()];
      const std::string_view header = headers.substr(0, headers.find('\0'));
      tensors.push_back(tensors_in(file, bytes, header));
      headers = headers.substr(header.size() + 1);
    }
    return {folder_, std::move(manifest_), SavedTensors(tensors)};
  }

 private:
  void check(const StoredFile& file, const FileSum& sum) {
    const std::string name = file.path().string();
    if (file.size() != sum.bytes)
      reject_input("{}: it has {} bytes, and was saved with {}", name, file.size(), sum.bytes);
    if (checksum_of_file(file) != sum.checksum) reject_input("{}: its checksum is wrong", name);
    headers_ += read_header(file) + '\0';  // which JSON cannot hold
  }

  fs::path folder_;
  Manifest manifest_;
  std::vector<std::pair<std::shared_ptr<StoredFile>, Index>> files_;  ///< with their sizes
  std::string headers_;
};

std::vector<fs::path> candidates(World& world, const fs::path& path, std::optional<Index> step) {
  // All use rank 0's list, since a network file system may give other nodes a stale one.
  const RunFolder run(path);
  if (step == best_step) {
    step = std::stoll(
        world.gather_text(std::to_string(world.rank() == 0 ? run.best_step().value_or(0) : 0)).front());
    if (step == 0) {
      reject_input(
          "{} has no checkpoint with a held-out loss in eval.jsonl, so none is the best; name a step",
          path.string());
    }
  }
  std::istringstream listed(
      world.gather_text(world.rank() == 0 ? fmt::format("{}", fmt::join(run.steps(), " ")) : "").front());
  std::vector<fs::path> folders;
  for (Index found = 0; listed >> found;) {
    if (step.value_or(found) == found) folders.push_back(run.checkpoint(found));
  }
  if (step && folders.empty()) {
    reject_input("{} has no checkpoint of step {}; it has: {}", path.string(), *step,
                 listed.str().empty() ? "none" : listed.str());
  }
  return folders;
}

std::optional<Checkpoint> first_sound(World& world, const std::vector<fs::path>& folders, FileKind needed,
                                      const Log& log) {
  std::string damage;
  for (const fs::path& folder : folders) {
    if (!damage.empty()) log(fmt::format("passing over a damaged checkpoint: {}", damage));
    const auto is_sound = [&](const auto& work) {
      std::string own_damage;
      try {
        work();
      } catch (const NewerFormat&) {
        throw;
      } catch (const InputError& error) {
        own_damage = error.what();
      }
      damage = std::ranges::max(world.gather_text(own_damage));
      return damage.empty();
    };
    std::optional<Opening> opening;
    std::optional<Checkpoint> checkpoint;
    if (is_sound([&] { opening.emplace(world, folder, needed); }) &&
        is_sound([&] { checkpoint = opening.value().finish(world); }))
      return checkpoint;
    // Training can redo the lost steps, but eval or export would silently use another step's weights.
    if (needed == FileKind::weights && folders.size() > 1) {
      reject_input(
          "the newest checkpoint is damaged: {}. Restore it from a copy, or name an older one such as {}, "
          "by --step or in train.init_from",
          damage, folders[1].string());
    }
  }
  if (damage.empty()) return std::nullopt;
  reject_input(
      "the checkpoint is damaged, and no older one can take its place: {}. Restore it from a copy, or use "
      "another folder or step",
      damage);
}

}  // namespace

std::optional<Checkpoint> find_checkpoint(World& world, const fs::path& path, std::optional<Index> step,
                                          FileKind needed, const Log& log) {
  return first_sound(world, candidates(world, path, step), needed, log);
}

Checkpoint require_checkpoint(World& world, const fs::path& path, std::optional<Index> step, const Log& log) {
  std::vector<fs::path> folders = candidates(world, path, step);
  if (std::error_code error; folders.empty() && fs::exists(path / Manifest::file_name, error))
    folders = {path};
  std::optional<Checkpoint> checkpoint = first_sound(world, folders, FileKind::weights, log);
  if (!checkpoint) reject_input("{} holds no checkpoint; give a run's output.dir", path.string());
  return std::move(*checkpoint);
}

std::string digest_of_weights(const fs::path& folder) {
  constexpr Index sampled_bytes = 1024;
  std::uint64_t digest = 0;
  try {
    for (const auto& [name, tensor] : open_weight_folder(folder))
      digest = checksum_of(tensor.bytes(0, sampled_bytes), digest);
  } catch (const InputError&) {
    return "";  // a run that continues does not need them, and one that starts will say what is wrong
  }
  return fmt::format("weights with digest {:016x}", digest);
}

}  // namespace sheaf
