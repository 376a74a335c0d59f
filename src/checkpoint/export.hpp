#pragma once

#include <functional>

#include "checkpoint/checkpoint.hpp"

namespace sheaf {

struct ExportOptions {
  std::filesystem::path run;     ///< `output.dir`, or one checkpoint
  std::filesystem::path target;  ///< new or empty
  std::optional<Index> step;
  bool fp32 = false;  ///< for the trained tensors, whatever types the source has
  // For files that have moved since the run.
  std::filesystem::path source;
  std::filesystem::path tokenizer;
};

/// From the name in a Hugging Face folder to that in a checkpoint.
using DeclaredName = std::function<std::string(const std::string&)>;

/// Writes a Hugging Face folder, which appears whole or not at all. For a run with `model.from` it is that
/// folder with other values. It runs on one rank, and holds no tensor whole in memory.
void export_model(World& world, const ExportOptions& options, const DeclaredName& declared_name,
                  const Log& log);

}  // namespace sheaf
