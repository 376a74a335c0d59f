#pragma once

#include <memory>

#include "model/block.hpp"

namespace sheaf {

// `context` must outlive the block.
std::unique_ptr<Block> make_attention_block(const ModelContext& context, Index layer);
std::unique_ptr<Block> make_delta_block(const ModelContext& context, Index layer);
std::unique_ptr<Block> make_mlp_block(const ModelContext& context, Index layer);
std::unique_ptr<Block> make_moe_block(const ModelContext& context, Index layer);

}  // namespace sheaf
