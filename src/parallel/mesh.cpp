#include "parallel/mesh.hpp"

#include "backend/profiling.hpp"

namespace sheaf {

Mesh::Mesh(World& world, const Device& device, const ParallelKeys& keys, const LayoutNeeds& model)
    : world_(world), device_(device), keys_(keys) {
  check_layout(model, keys, world.size());
  layers_ = layers_of_stages(model, keys);
  for (std::size_t group = 0; group < group_count; ++group) {
    const std::vector<int> members =
        group_members(keys_, world.size(), world.rank(), static_cast<Group>(group));
    if (!members.empty()) groups_.at(group) = world.group(device, members);
  }
}

Event Mesh::start(const std::function<void()>& calls) const {
  const PartScope part(Part::exchange);
  if (keys_.overlap && world_.size() > 1) return device_.start_messages(calls);
  calls();
  return {};
}

void Mesh::wait(Event event) const {
  const PartScope part(Part::exchange);
  device_.wait_for(event);
}

bool Mesh::has_layer(Index layer) const {
  for (Index stage = rank(Group::pipeline); stage < keys_.stages(); stage += keys_.pipeline) {
    if (layers_of(stage).contains(layer)) return true;
  }
  return false;
}

}  // namespace sheaf
