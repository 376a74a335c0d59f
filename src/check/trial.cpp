#include "check/trial.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace sheaf::check {

Verdict judge(Backend& backend, const Subject& subject, const std::vector<Tensor>& expected, double bound) {
  Verdict verdict{.bound = bound};
  const auto blame = [&](const Tensor& tensor, const char* fault) {
    if (verdict.fault.empty()) verdict.fault = fmt::format("{} {}", tensor.name, fault);
  };
  const auto measure = [&](const std::vector<Tensor>& got, const char* fault) {
    for (std::size_t i = 0; i < got.size(); ++i) {
      const double error = relative_error(got[i].values, expected[i].values);
      verdict.error = std::max(verdict.error, error);
      if (error > bound) blame(got[i], fault);
    }
  };

  subject.enqueue();
  const std::vector<Tensor> first = subject.tensors();
  measure(first, "is wrong");

  const auto repeat = [&](const std::function<void()>& run, const char* fault) {
    subject.load();
    subject.clear();
    run();
    const std::vector<Tensor> again = subject.tensors();
    for (std::size_t i = 0; i < again.size(); ++i) {
      if (!same_bits(again[i].values, first[i].values)) blame(again[i], fault);
    }
  };
  repeat(subject.enqueue, "does not repeat");
  if (backend.can_capture()) {
    const std::unique_ptr<Graph> graph = backend.capture(subject.enqueue);
    repeat([&] { graph->replay(); }, "differs in a graph");
  }

  if (subject.accumulate == nullptr) return verdict;
  *subject.accumulate = true;
  subject.load();
  subject.enqueue();
  std::vector<Tensor> sums = subject.tensors();
  for (Tensor& sum : sums) {
    if (!sum.accumulates) continue;
    for (float& value : sum.values) value /= 2;
  }
  measure(sums, "is wrong when gradients accumulate");
  return verdict;
}

}  // namespace sheaf::check
