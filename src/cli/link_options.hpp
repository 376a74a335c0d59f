#pragma once

#include "cli/command.hpp"
#include "core/error.hpp"
#include "tools/plan/absent_world.hpp"

namespace sheaf {

/// `options`, and then those that describe the links.
inline std::vector<Option> with_link_options(Links& links, std::vector<Option> options) {
  options.insert(
      options.end(),
      {{"--node-size", &links.node_size, "The ranks that share a node's fast links", false, {{1, 65536}}},
       {"--in-node", &links.in_node, "GB/s that a rank sends within its node", false, {{0, 1'000'000}}},
       {"--between-nodes",
        &links.between_nodes,
        "GB/s that a rank sends to other nodes",
        false,
        {{0, 1'000'000}}},
       {"--latency", &links.latency, "Microseconds that each call adds", false, {{0, 1'000'000}}}});
  return options;
}

inline void check_links(const Links& links) {
  if (!(links.in_node > 0 && links.between_nodes > 0 && links.latency >= 0))
    reject_input("--in-node and --between-nodes must be above 0, and --latency must be a number");
}

}  // namespace sheaf
