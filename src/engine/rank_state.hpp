#pragma once

#include "engine/memory_plan.hpp"
#include "engine/table_in_files.hpp"
#include "model/model.hpp"
#include "optim/optimizer.hpp"

namespace sheaf {

/// The device buffers of a step that are not the layers' own.
struct StepBuffers {
  std::vector<Microbatch> in_flight;  ///< one for each buffer set, at its largest; the last stage's first
  std::vector<std::int32_t*> rows;    ///< their inputs, as `HostMicrobatch::rows`
  std::map<Index, IndexRange> sets_of_stage;
  StepScalars* scalars = nullptr;
  StepTotals* totals = nullptr;
  float* inverse_frequencies = nullptr;
  // A row for each image token of a step. The backward pass replaces them with their gradients.
  Matrix encoded;     ///< those that this rank encodes
  Matrix embeddings;  ///< those that its microbatches read
};

/// What one rank keeps on its device. The constructor only counts the memory, by laying it out on arenas
/// without a block; `allocate` runs the same code on real ones.
class RankState {
 public:
  /// `deck`, `backend` and `mesh` must outlive it.
  RankState(const Deck& deck, const RunShape& run_shape, Backend& backend, const Mesh& mesh);

  /// All but the activations and the scratch start at zero.
  void allocate();
  void* block(Owner owner) const { return blocks_.at(index_of(owner)).get(); }

  Backend& backend() const { return model.context.backend; }
  const Mesh& mesh() const { return model.context.mesh; }

  const RunShape shape;
  const double gradient_clip;  ///< 0 for none
  Model model;
  Sharding sharding;
  std::unique_ptr<Optimizer> optimizer;
  StepBuffers buffers;
  MemoryPlan memory;
  std::map<Index, TableInFiles> tables_in_files;  ///< by layer

 private:
  void lay_out(std::array<Arena, owner_count>& arenas);
  Index activations_in_gradients() const;
  void add_buffer_set(Arena& inputs, Arena& saved, Index stage);

  std::array<Device::Block, owner_count> blocks_;
  std::array<Arena, owner_count> arenas_;  ///< kept for a checked build's guard gaps
};

}  // namespace sheaf
