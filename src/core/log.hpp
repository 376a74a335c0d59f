#pragma once

#include <functional>
#include <string_view>

namespace sheaf {

/// Receives whole lines for the user, without their newline. The library itself never prints.
using Log = std::function<void(std::string_view)>;

}  // namespace sheaf
