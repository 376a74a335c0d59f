#pragma once

namespace sheaf {

/// Whether SIGTERM, SIGUSR1 or SIGINT has come. They are caught from the first call on: until the first
/// step there is nothing to save, and they should end the program at once. So does a second Ctrl-C.
bool stop_was_signalled();

}  // namespace sheaf
