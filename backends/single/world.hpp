#pragma once

#include <memory>
#include <vector>

#include "backend/job.hpp"

namespace sheaf {

std::unique_ptr<Job> make_single_world();

/// A group of one rank, in any world.
std::unique_ptr<Communicator> make_single_group(const Device& device);

/// This rank's position in a group. Throws unless `ranks` are distinct ranks of the world, and hold its own.
int place_in_group(const World& world, const std::vector<int>& ranks);

/// Copies what `rank` sends to itself into what it receives from itself, in the order given.
/// Throws if those differ in size, or if any peer lies outside a group of `size`.
void deliver_own(int rank, int size, std::span<const Transfer> sends, std::span<const Transfer> receives,
                 const std::function<void(void* to, const void* from, Index bytes)>& copy);

}  // namespace sheaf
