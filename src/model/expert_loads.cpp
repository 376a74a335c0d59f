#include "model/expert_loads.hpp"

#include <algorithm>

#include "backend/profiling.hpp"
#include "kernels/router.hpp"

namespace sheaf {

ExpertLoads::ExpertLoads(const ModelSpec& model, const Mesh& mesh)
    : mesh_(mesh), layers_(model.all_layers()), experts_(model.layout_needs().experts) {}

void ExpertLoads::bind(Arena& state) {
  current_ = state.take<std::int32_t>(size());
  previous_ = state.take<std::int32_t>(size());
}

void ExpertLoads::end_step(const StepTotals* totals) const {
  if (size() == 0) return;
  const PartScope part(Part::exchange);
  mesh_[Group::replicas].all_reduce(current_, size(), Element::i32);
  mesh_[Group::pipeline].all_reduce(current_, size(), Element::i32);
  keep_loads(mesh_.device(), totals, current_, size(), previous_);
  for (const auto& [layer, values, rate] : biases_)
    move_bias(mesh_.device(), &totals->applied, current(layer), experts_, rate, values->floats());
}

void ExpertLoads::report(std::int32_t* counts) const {
  if (size() == 0) return;
  const Index bytes = size() * size_of(Element::i32);
  mesh_.device().copy_staged(counts, current_, bytes);
  // The next step overwrites only this stage's layers.
  if (mesh_.size(Group::pipeline) > 1) mesh_.device().fill(current_, 0, bytes);
}

LoadSummary ExpertLoads::summarize(const std::int32_t* counts) const {
  LoadSummary summary;
  for (Index first = 0; first < size(); first += experts_) {
    const std::span layer(counts + first, experts_);
    const double mean = std::accumulate(layer.begin(), layer.end(), 0.0) / static_cast<double>(experts_);
    summary.busiest_over_mean.push_back(mean > 0 ? std::ranges::max(layer) / mean : 0);
    if (mean > 0) summary.dead += std::ranges::count(layer, 0);
  }
  return summary;
}

}  // namespace sheaf
