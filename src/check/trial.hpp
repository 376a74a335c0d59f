#pragma once

#include <functional>
#include <string>

#include "backend/backend.hpp"
#include "check/values.hpp"

// Holds one operation to a reference, and to the rest of what `Operation` promises.

namespace sheaf::check {

struct Verdict {
  double error = 0;  ///< the largest relative error of any result
  double bound = 0;
  std::string fault;  ///< the first that was found; empty if there is none
};

/// A problem on the device, whatever its operation.
struct Subject {
  std::function<void()> load;
  std::function<void()> clear;
  std::function<void()> enqueue;
  std::function<std::vector<Tensor>()> tensors;
  bool* accumulate = nullptr;  ///< null if it has no parameters
};

/// Runs both passes on poisoned memory, on cleared memory, from a graph if `backend` captures them, and
/// adding to the gradients. Throws what the operation throws.
Verdict judge(Backend& backend, const Subject& subject, const std::vector<Tensor>& expected, double bound);

template <class Run, class Op, class Problem>
Verdict hold(Backend& backend, Op& operation, const Problem& problem, const std::vector<Tensor>& expected,
             double bound) {
  Run run(backend.device(), operation, problem);
  Subject subject{[&] { run.load(problem); }, [&] { run.clear(); }, [&] { run.enqueue(); },
                  [&] { return run.tensors(); }};
  if constexpr (requires { run.grads.accumulate; }) subject.accumulate = &run.grads.accumulate;
  return judge(backend, subject, expected, bound);
}

template <class Run, class Op, class Problem>
std::vector<Tensor> results_of(const Device& device, Op& operation, const Problem& problem) {
  const Run run(device, operation, problem);
  run.enqueue();
  return run.tensors();
}

}  // namespace sheaf::check
