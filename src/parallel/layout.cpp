#include "parallel/layout.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/error.hpp"

namespace sheaf {
namespace {

std::string tensor_misfit(const LayoutNeeds& model, Index tensor) {
  for (const auto& [key, heads] : model.heads) {
    if (heads % tensor != 0)
      return fmt::format("parallel.tensor, {}, does not divide model.{}, {}", tensor, key, heads);
  }
  const Index narrowest = *model.widths.begin();
  return tensor <= narrowest
             ? ""
             : fmt::format("parallel.tensor, {}, is above the model's least width, {}", tensor, narrowest);
}

/// Why `keys` do not work; empty if they do.
std::string misfit(const LayoutNeeds& model, const ParallelKeys& keys, Index ranks) {
  const Index per_replica = keys.context * keys.pipeline * keys.tensor;
  const Index layers = model.layers;
  if (ranks % per_replica != 0) {
    return fmt::format(
        "parallel.context × pipeline × tensor is {} × {} × {} = {}, which does not divide the {} rank{} of "
        "this job",
        keys.context, keys.pipeline, keys.tensor, per_replica, ranks, ranks == 1 ? "" : "s");
  }
  if (keys.pipeline > layers)
    return fmt::format("parallel.pipeline, {}, is above the model's {} layers", keys.pipeline, layers);
  if (keys.virtual_stages > 1 && keys.pipeline == 1)
    return fmt::format("parallel.virtual_stages, {}, needs a parallel.pipeline above 1", keys.virtual_stages);
  if (keys.stages() > layers) {
    return fmt::format("parallel.pipeline × virtual_stages, {}, is above the model's {} layers",
                       keys.stages(), layers);
  }
  const Index listed = std::accumulate(keys.stage_layers.begin(), keys.stage_layers.end(), Index{0});
  if (!keys.stage_layers.empty() && (std::ssize(keys.stage_layers) != keys.stages() || listed != layers)) {
    return fmt::format(
        "parallel.stage_layers lists {} layers in {} stages, but there are {} layers in {} stages", listed,
        keys.stage_layers.size(), layers, keys.stages());
  }
  if (!keys.stage_layers.empty() && std::count(keys.stage_layers.begin(), keys.stage_layers.end() - 1, 0) > 0)
    return "parallel.stage_layers has a 0, and only the last stage can do without layers";
  const Index replicas = ranks / (keys.pipeline * keys.tensor);
  if (replicas % keys.expert != 0)
    return fmt::format("parallel.expert, {}, does not divide data × context, {}", keys.expert, replicas);
  const Index experts = model.experts;
  if (keys.expert > 1 && (experts == 0 || experts % keys.expert != 0)) {
    return fmt::format("parallel.expert, {}, does not divide the model's {} experts", keys.expert, experts);
  }
  return tensor_misfit(model, keys.tensor);
}

/// Lowers each size in turn until it works.
ParallelKeys nearest_fit(const LayoutNeeds& model, const ParallelKeys& asked, Index ranks) {
  ParallelKeys keys;
  for (const auto size :
       {&ParallelKeys::tensor, &ParallelKeys::pipeline, &ParallelKeys::context, &ParallelKeys::expert}) {
    keys.*size = std::min(asked.*size, ranks);
    while (!misfit(model, keys, ranks).empty()) --(keys.*size);
  }
  return keys;
}

}  // namespace

Index fewest_ranks(const ParallelKeys& keys) {
  return std::lcm(keys.context, keys.expert) * keys.pipeline * keys.tensor;
}

bool is_valid_layout(const LayoutNeeds& model, const ParallelKeys& keys, Index ranks) {
  return misfit(model, keys, ranks).empty();
}

void check_layout(const LayoutNeeds& model, const ParallelKeys& asked, Index ranks) {
  const std::string reason = misfit(model, asked, ranks);
  if (reason.empty()) return;
  const ParallelKeys keys = nearest_fit(model, asked, ranks);
  const Index fewest = fewest_ranks(asked);
  reject_input("{}. This would work: parallel: {{context: {}, expert: {}, pipeline: {}, tensor: {}}}{}",
               reason, keys.context, keys.expert, keys.pipeline, keys.tensor,
               is_valid_layout(model, asked, fewest)
                   ? fmt::format(". So would a multiple of {} ranks in place of {}", fewest, ranks)
                   : "");
}

std::vector<int> group_members(const ParallelKeys& keys, Index ranks, Index rank, Group group) {
  const Index per_stage = ranks / keys.pipeline;
  // What all members of a group have in common.
  const auto common = [&](Index member) -> std::array<Index, 3> {
    const Index stage = member / per_stage;
    const Index replica = member % per_stage / keys.tensor;
    const Index tensor = member % keys.tensor;
    switch (group) {
      case Group::tensor:
        return {stage, replica};
      case Group::context:
        return {stage, tensor, replica / keys.context};
      case Group::data:
        return {stage, tensor, replica % keys.context};
      case Group::pipeline:
        return {replica, tensor};
      case Group::expert:
        return {stage, tensor, replica / keys.expert};
      case Group::replicas:
        return {stage, tensor};
      case Group::expert_replicas:
        return {stage, tensor, replica % keys.expert};
      case Group::expert_stage:
        return {stage, replica % keys.expert};
      case Group::stage:
        return {stage};
      case Group::embedding:
        return {stage == 0 || stage == keys.pipeline - 1 ? tensor : -1};
      case Group::world:
        break;
    }
    return {};
  };
  std::vector<int> members;
  for (int member = 0; member < ranks && common(rank)[0] >= 0; ++member) {
    if (common(member) == common(rank)) members.push_back(member);
  }
  return members;
}

}  // namespace sheaf
