#include "model/spec.hpp"

#include <fmt/ranges.h>

#include <algorithm>

namespace sheaf {
namespace {

template <class Visitor>
void for_each_block(const ModelSpec& model, const Visitor& visitor) {
  for (Index index = 0; index < model.all_layers(); ++index) {
    for (const BlockSpec& block : model.layer(index)) std::visit(visitor, block);
  }
}

}  // namespace

void ModelSpec::count(const BlockSpec& block, Flops& flops) const {
  std::visit([&](const auto& spec) { spec.count(flops, hidden); }, block);
  if (streams > 1) flops.per_token(Part::products, stream_width() * (2 * stream_rank + streams));
}

std::vector<NgramSpec> ModelSpec::ngram_tables(const std::function<bool(Index)>& in_layer) const {
  std::vector<NgramSpec> tables;
  for (Index i = 0; i < std::ssize(layers); ++i) {
    const auto* table = std::get_if<NgramSpec>(&layers[i].front());
    if (table != nullptr && (!in_layer || in_layer(i))) tables.push_back(*table);
  }
  return tables;
}

Index ModelSpec::ngram_heads() const {
  const std::vector<NgramSpec> tables = ngram_tables();
  return tables.empty() ? 0 : tables.back().first_head + std::ssize(tables.back().heads);
}

bool ModelSpec::uses(Scope scope) const {
  bool used = false;
  for_each_block(*this, [&](const auto& spec) { used |= std::ranges::count(spec.scopes, scope) > 0; });
  return used;
}

Flops ModelSpec::flops(double tokens, double length_squares) const {
  Flops flops{tokens, length_squares};
  for (Index index = 0; index < all_layers(); ++index) {
    for (const BlockSpec& block : layer(index)) count(block, flops);
  }
  flops.per_token(Part::products, 2 * stream_width() * stream_rank);
  flops.per_token(Part::head, (has_mtp ? 2 : 1) * hidden * vocabulary);
  if (has_mtp) flops.per_token(Part::products, 2 * hidden * hidden);
  return flops;
}

LayoutNeeds ModelSpec::layout_needs() const {
  LayoutNeeds needs{.layers = std::ssize(layers), .widths = {vocabulary}};
  for_each_block(*this, [&](const auto& spec) { spec.require(needs); });
  Flops so_far{1, document_length};
  Index counted = 0;
  const auto add_work = [&](const Flops& up_to) {
    // On an H100, a FLOP of attention, the delta mixer or the experts takes as long as 2.5 of a large GEMM.
    const auto of = [&](Part part) { return up_to.parts.at(static_cast<std::size_t>(part)); };
    const double work = 2.5 * up_to.total() - 1.5 * (of(Part::products) + of(Part::head));
    counted += needs.work.emplace_back(static_cast<Index>(work) - counted);
  };
  for (const LayerSpec& blocks : layers) {
    for (const BlockSpec& block : blocks) count(block, so_far);
    add_work(so_far);
  }
  add_work(flops(1, document_length));
  return needs;
}

std::map<std::string, std::string> ModelSpec::facts() const {
  ModelFacts facts;
  for (const LayerSpec& blocks : layers) {
    facts.layer_types += '?';
    for (const BlockSpec& block : blocks) std::visit([&](const auto& spec) { spec.record(facts); }, block);
  }
  facts.add("layer_types", facts.layer_types);
  facts.add("model_type", model_type);
  facts.add("vocab_size", vocabulary);
  facts.add("hidden_size", hidden);
  facts.add("num_hidden_layers", layers.size());
  facts.add("rms_norm_eps", norm_eps);
  facts.add("tie_word_embeddings", tied_head);
  facts.add("embedding_multiplier", embedding_scale);
  facts.add("residual_multiplier", residual_scale);
  facts.add("logits_scaling", 1 / logit_scale);
  // Few digits, since the last ones may depend on the machine.
  const std::vector<float>& rope = inverse_frequencies;
  facts.add("rope_parameters",
            fmt::format("{} frequencies down to {:.3e}, with a sum of {:.4f}{}", rope.size(),
                        rope.empty() ? 0 : rope.back(), std::accumulate(rope.begin(), rope.end(), 0.0),
                        rope_scale == 1 ? "" : fmt::format(" and a factor of {:.4f}", rope_scale)));
  if (rope_score_scale != 1)
    facts.values["rope_parameters"].front() += fmt::format(", and {:.4f} on the scores", rope_score_scale);
  if (const auto& [first, count, stored_rows, rows] = new_tokens; count > 0)
    facts.add("new_tokens", fmt::format("[{}, {}, {}, {}]", first, count, stored_rows, rows));
  if (streams > 1) {
    facts.add("hc_count", streams);
    facts.add("hc_lowrank", stream_rank);
  }
  if (vision) vision->record(facts);

  std::map<std::string, std::string> texts;
  for (const auto& [key, values] : facts.values) {
    const bool is_uniform = std::ranges::count(values, values.front()) == std::ssize(values);
    texts["model." + key] = is_uniform ? values.front() : fmt::format("{}", fmt::join(values, ", "));
  }
  return texts;
}

}  // namespace sheaf
