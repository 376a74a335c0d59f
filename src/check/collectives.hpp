#pragma once

#include "backend/communicator.hpp"
#include "check/suite.hpp"

namespace sheaf::check {

/// Holds each collective to values that the host knows, and times it: over all ranks, and on several nodes
/// also within each node and across them. `node` names this rank's. All ranks call it, and get the same
/// findings, with any rank's fault and the slowest rank's rate.
void run_collectives(World& world, Backend& backend, const std::string& node,
                     const std::function<void(const Finding&)>& report);

/// The bytes a second that this rank sends in a large all-to-all. All of the group call it.
double all_to_all_rate(Communicator& group, const Device& device);

}  // namespace sheaf::check
