#pragma once

#include <span>

#include "cli/command.hpp"

namespace sheaf {

/// Fills the options of the command that the arguments name, and returns it. Returns null after `--help` or
/// `--version`, whose answer goes to `out`. Throws `InputError` for wrong arguments.
const Command* parse_arguments(std::span<const Command> commands, int argc, char** argv, const Log& out);

}  // namespace sheaf
