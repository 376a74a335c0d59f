#pragma once

#include <functional>

namespace sheaf {

/// The cores that this thread's affinity mask allows.
int usable_cores();

/// Runs on the calling thread, in the order of the jobs.
using Delivery = std::function<void()>;
/// Runs on any of the threads, whose number it is given.
using Job = std::function<Delivery(int thread)>;

/// Runs jobs on `threads` threads until `next_job` returns an empty one. Calls of `next_job` never overlap,
/// and at most `ahead` jobs have begun beyond the one that is being delivered; by default four a thread. Of
/// several exceptions, the earliest job's is thrown.
void run_in_order(int threads, const std::function<Job(int thread)>& next_job, int ahead = 0);

}  // namespace sheaf
