#pragma once

#include <cstdint>

#include "cuda/context.hpp"

namespace sheaf::cuda {

/// The two forms of each tensor-core kernel. Only Hopper has `wgmma`; Blackwell has `mma.sync` too.
enum class Instruction : std::uint8_t { wgmma, mma_sync };

inline Instruction best_instruction(const Context& context) {
  return context.compute_capability == 90 ? Instruction::wgmma : Instruction::mma_sync;
}

constexpr const char* name_of(Instruction instruction) {
  return instruction == Instruction::wgmma ? "wgmma" : "mma.sync";
}

}  // namespace sheaf::cuda
