#pragma once

#include <sheaf/shard.hpp>

#include "api/shard_tables.hpp"

namespace sheaf {

struct ContextShard::State : ShardTables {
  using ShardTables::ShardTables;
};

}  // namespace sheaf
