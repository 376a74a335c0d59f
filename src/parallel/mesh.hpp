#pragma once

#include <array>
#include <memory>

#include "backend/communicator.hpp"
#include "parallel/layout.hpp"

namespace sheaf {

/// This rank's groups. On one rank each has one member, so layers need no other case.
class Mesh {
 public:
  /// All ranks make theirs together. Throws as `check_layout` does.
  Mesh(World& world, const Device& device, const ParallelKeys& keys, const LayoutNeeds& model);

  World& world() const { return world_; }
  const Device& device() const { return device_; }
  const ParallelKeys& keys() const { return keys_; }

  /// `Group::embedding` exists only on the first and the last stage.
  Communicator& operator[](Group group) const { return *groups_.at(static_cast<std::size_t>(group)); }
  Index size(Group group) const { return (*this)[group].size(); }
  Index rank(Group group) const { return (*this)[group].rank(); }
  IndexRange own_range(Index items, Group group) const {
    return split_evenly(items, size(group), rank(group));
  }

  /// `Device::start_messages`, unless overlap is off.
  Event start(const std::function<void()>& calls) const;
  /// `Device::wait_for`. A profile counts the wait as exchange.
  void wait(Event event) const;

  IndexRange layers_of(Index stage) const { return layers_.at(stage); }
  /// Whether one of this rank's stages has the layer.
  bool has_layer(Index layer) const;
  // Whether this rank has that stage, perhaps among others.
  bool is_first_stage() const { return rank(Group::pipeline) == 0; }
  bool is_last_stage() const { return rank(Group::pipeline) == size(Group::pipeline) - 1; }

 private:
  World& world_;
  const Device& device_;
  ParallelKeys keys_;
  std::vector<IndexRange> layers_;  ///< of each stage
  std::array<std::unique_ptr<Communicator>, group_count> groups_;
};

}  // namespace sheaf
