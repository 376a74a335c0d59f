#include "train/graphs.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "core/error.hpp"

namespace sheaf {
namespace {

const char* name_of(Scope scope) {
  constexpr std::array names{"step", "attn", "moe_router", "moe_preprocess", "mlp"};
  return names.at(static_cast<std::size_t>(scope));
}

[[noreturn]] void report_missing(const Region& region) {
  fail("graph scope {} was asked for, but a region of it{} was not captured", name_of(region.scope),
       region.scope == Scope::step ? "" : fmt::format(" in layer {}", region.layer));
}

std::set<Scope> scopes_asked_for(const GraphKeys& keys) {
  if (keys.automatic || keys.step) return {Scope::step};  // which contains all the others
  std::set<Scope> scopes;
  if (keys.attn) scopes.insert(Scope::attn);
  if (keys.moe_router) scopes.insert(Scope::moe_router);
  if (keys.moe_preprocess) scopes.insert(Scope::moe_preprocess);
  if (keys.mlp) scopes.insert(Scope::mlp);
  return scopes;
}

}  // namespace

std::set<Scope> scopes_to_capture(const Plan& plan, const Log& log) {
  if (plan.use != DeckUse::train) return {};
  std::set<Scope> scopes = scopes_asked_for(plan.deck.graphs);
  if (scopes.empty() || !plan.deck.packing.is_static) {
    log("graphs: none");
    return {};
  }
  if (!plan.backend.can_capture()) {
    log(fmt::format("graphs: none, since the {} backend cannot capture them", plan.backend.name()));
    return {};
  }
  if (!plan.mesh.world().can_capture()) {
    log(fmt::format("graphs: none, since they cannot hold the messages of {}", plan.mesh.world().name()));
    return {};
  }
  // By the whole model's layers, since all stages must agree on whether to rehearse.
  const auto& layers = plan.deck.model.layers;
  std::erase_if(scopes, [&](Scope scope) {
    const bool needs_experts = scope == Scope::moe_router || scope == Scope::moe_preprocess;
    const bool unused = (needs_experts || scope == Scope::mlp) &&
                        std::ranges::count(layers, needs_experts, &LayerKind::routed) == 0;
    if (unused) log(fmt::format("graphs: this model has no layer for scope {}", name_of(scope)));
    return unused;
  });
  return scopes;
}

void Graphs::capture(const std::function<void()>& rehearse, const std::vector<Region>& expected,
                     const Log& log) {
  if (scopes_.empty()) return;
  for (const Mode mode : {Mode::warm_up, Mode::capture}) {
    mode_ = mode;
    rehearse();
  }
  mode_ = Mode::replay;
  replays_ = 0;

  std::set<Index> layers;
  for (const Region& region : expected) {
    const bool wanted = scopes_.contains(region.scope);
    if (region.scope != Scope::step && (wanted || scopes_.contains(Scope::step))) layers.insert(region.layer);
    const auto first = graphs_.lower_bound(region);  // any variant of it
    const bool captured = first != graphs_.end() &&
                          Region{first->first.scope, first->first.phase, first->first.layer} == region;
    if (wanted && !captured) report_missing(region);
  }
  std::vector<const char*> names;
  for (const Scope scope : scopes_) names.push_back(name_of(scope));
  log(fmt::format("graphs: {}; {} graphable layers, {} graphs captured", fmt::join(names, ", "),
                  layers.size(), graphs_.size()));
}

void Graphs::run(const Region& region, const std::function<void()>& enqueue) {
  if (mode_ == Mode::warm_up || !scopes_.contains(region.scope)) {
    enqueue();
    return;
  }
  auto found = graphs_.find(region);
  if (found == graphs_.end()) {
    std::unique_ptr<Graph> graph = mode_ == Mode::capture ? backend_.capture(enqueue) : nullptr;
    if (!graph) report_missing(region);
    found = graphs_.emplace(region, std::move(graph)).first;
  }
  // Also straight after a capture, since the work that follows reads this region's results.
  found->second->replay();
  ++replays_;
}

}  // namespace sheaf
