#pragma once

#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include "core/index_range.hpp"

namespace sheaf {

/// What the ranks that hold a parameter divide among them.
enum class Sharded : std::uint8_t { automatic, optimizer, weights };

/// Data parallelism takes the ranks that the other kinds leave.
struct ParallelKeys {
  Index context = 1;
  Index expert = 1;
  Index pipeline = 1;
  Index tensor = 1;
  Index virtual_stages = 1;         ///< on each rank of a pipeline: stage s is on rank s % `pipeline`
  std::vector<Index> stage_layers;  ///< empty to balance the stages by their work
  Sharded shard = Sharded::automatic;
  double expert_capacity = 1.5;
  std::optional<Index> expert_waves;
  bool overlap = true;   ///< whether messages run beside compute
  double timeout = 600;  ///< seconds

  Index stages() const { return pipeline * virtual_stages; }
};

/// What a model asks of a layout.
struct LayoutNeeds {
  Index layers = 0;
  Index experts = 0;                                   ///< `expert` must divide this; 0 for a dense model
  Index top_k = 1;                                     ///< the most experts that a row visits
  std::set<std::pair<std::string_view, Index>> heads;  ///< `tensor` must divide each; with its config key
  std::set<Index> widths;                              ///< `tensor` must not be above any
  std::vector<Index> work;  ///< FLOPs for a token: of each layer, and last of all that follows them
};

/// A set of ranks that exchange something.
enum class Group : std::uint8_t {
  tensor,           ///< hold parts of the same layers, and see the same rows
  context,          ///< hold parts of the same packs
  data,             ///< run different packs
  pipeline,         ///< hold the stages that one microbatch goes through
  expert,           ///< hold different experts, and send each other rows
  replicas,         ///< data × context: hold the same dense weights
  expert_replicas,  ///< hold the same experts
  expert_stage,     ///< expert_replicas × tensor: hold the same unsplit factors of those experts' adapters
  stage,            ///< replicas × tensor: hold the same norms and routers
  embedding,        ///< the replicas of the first and the last stage: hold the same tied embedding
  world,
};
inline constexpr std::size_t group_count = 11;

/// A job with these keys has a multiple of so many.
Index fewest_ranks(const ParallelKeys& keys);

bool is_valid_layout(const LayoutNeeds& model, const ParallelKeys& keys, Index ranks);
/// Throws `InputError`, with a layout that would work, unless `keys` fit the ranks and the model.
void check_layout(const LayoutNeeds& model, const ParallelKeys& keys, Index ranks);

/// The ranks in the same group as `rank`, rising; empty if it is in none. From one rank to the next the
/// tensor rank changes fastest, then context, data and pipeline, so that the most traffic stays in a node.
std::vector<int> group_members(const ParallelKeys& keys, Index ranks, Index rank, Group group);

/// The world's rank at the first stage and the first tensor rank.
inline Index first_stage_rank(const ParallelKeys& keys, Index data_rank, Index context_rank) {
  return (data_rank * keys.context + context_rank) * keys.tensor;
}

inline Index data_rank_of(const ParallelKeys& keys, Index ranks, Index rank) {
  return rank % (ranks / keys.pipeline) / (keys.context * keys.tensor);
}

/// The layers of each stage. The last may have none, and only the head.
std::vector<IndexRange> layers_of_stages(const LayoutNeeds& model, const ParallelKeys& keys);

}  // namespace sheaf
