#pragma once

#include <memory>

#include "backend/communicator.hpp"

// For test programs that run on several ranks. Every rank runs every test case, and they wait for each other
// after each. The first case that fails on any rank ends the program, with that rank's report.
namespace sheaf::test {

World& world();

/// The first `size` ranks as a world of their own, and null on the others. It sends nothing.
/// Skips the running test if the program has fewer ranks.
std::unique_ptr<World> sub_world(int size);

}  // namespace sheaf::test
