#include "engine/graphs.hpp"

#include <fmt/ranges.h>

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

std::set<Scope> scopes_to_capture(const Deck& deck, const Backend& backend, const World& world,
                                  const Log& log) {
  std::set<Scope> scopes = scopes_asked_for(deck.graphs);
  if (scopes.empty() || !deck.packing.is_static) {
    log("graphs: none");
    return {};
  }
  if (!backend.can_capture()) {
    log(fmt::format("graphs: none, since the {} backend cannot capture them", backend.name()));
    return {};
  }
  if (!world.can_capture()) {
    log(fmt::format("graphs: none, since they cannot hold the messages of {}", world.name()));
    return {};
  }
  // By the whole model's layers, since all stages must agree on whether to warm up.
  std::erase_if(scopes, [&](Scope scope) {
    const bool unused = scope != Scope::step && !deck.model.uses(scope);
    if (unused) log(fmt::format("graphs: this model has no layer for scope {}", name_of(scope)));
    return unused;
  });
  return scopes;
}

void Graphs::capture(const std::function<void()>& steps, const Log& log) {
  if (scopes_.empty()) return;
  for (const Mode mode : {Mode::warm_up, Mode::capture}) {
    mode_ = mode;
    steps();
  }
  mode_ = Mode::replay;
  replays_ = 0;

  std::vector<const char*> names;
  for (const Scope scope : scopes_) names.push_back(name_of(scope));
  log(fmt::format("graphs: {}; {} graphable layers, {} graphs captured", fmt::join(names, ", "),
                  layers_.size(), graphs_.size()));
}

void Graphs::run(const Region& region, const std::function<void()>& enqueue) {
  const bool is_graphed = scopes_.contains(region.scope) || scopes_.contains(Scope::step);
  if (mode_ == Mode::warm_up && is_graphed && region.scope != Scope::step) layers_.insert(region.layer);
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
  // Collectives in the graph must come after those that are under way, on every rank alike.
  backend_.device().finish_messages();
  // Also straight after a capture, since the work that follows reads this region's results.
  found->second->replay();
  ++replays_;
}

}  // namespace sheaf
