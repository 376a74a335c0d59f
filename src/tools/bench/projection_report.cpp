#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "engine/memory_plan.hpp"
#include "tools/bench/projection.hpp"

namespace sheaf {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view file_start = "{\n \"format\": \"sheaf projection\"";

std::string describe_loads(const std::vector<double>& loads) {
  if (loads.empty()) return "";
  return fmt::format("{:.2f}, at worst {:.2f}",
                     std::accumulate(loads.begin(), loads.end(), 0.0) / static_cast<double>(loads.size()),
                     std::ranges::max(loads));
}

}  // namespace

void print_projection(const Projection& projection, const ProjectionOptions& options, const Log& out) {
  const Links& links = options.links;
  const Index ranks = options.ranks.value();
  out(fmt::format("A projection for {} × {}: one rank of each stage ran here, and the others are modelled.",
                  ranks, projection.device));
  out(fmt::format("Links: {} GB/s within a node of {}, {} GB/s between nodes, {} µs a call", links.in_node,
                  links.node_size, links.between_nodes, links.latency));
  out(fmt::format("A step has {} tokens, and {} passes on each rank\n", projection.tokens,
                  projection.passes));

  constexpr const char* stage_columns = "{:>6}  {:>10}  {:>9}  {:>14}  {}";
  out(fmt::format(stage_columns, "rank", "memory", "ms a pass", "ms once a step",
                  "experts' load over the mean"));
  for (const Projection::Stage& stage : projection.settings.front().stages) {
    out(fmt::format(stage_columns, stage.rank, format_bytes(stage.memory_bytes),
                    fmt::format("{:.1f}", 1e3 * stage.pass_seconds),
                    fmt::format("{:.1f}", 1e3 * stage.other_seconds), describe_loads(stage.loads)));
  }
  out(fmt::format("\n{:<14}  {:>9}  {:>14}  {:>6}  {}", "projected", "ms a step", "tokens/s a rank", "bubble",
                  "redone"));
  for (const Projection::Setting& setting : projection.settings) {
    out(fmt::format("{:<14}  {:>9.1f}  {:>15.0f}  {:>5.1f}%  {} of {}", setting.name, 1e3 * setting.seconds,
                    projection.tokens_per_s(setting, ranks), 100 * setting.bubble_seconds / setting.seconds,
                    setting.redone, setting.steps));
  }
  if (const std::optional<double> exposed = projection.exposed())
    out(fmt::format("\nExposed communication: {:.1f}% of a step", 100 * *exposed));
}

std::string projection_json(const Projection& projection, const ProjectionOptions& options) {
  const Links& links = options.links;
  Json json{{"format", "sheaf projection"},
            {"version", 1},
            {"device", projection.device},
            {"ranks", options.ranks.value()},
            {"links",
             {{"node_size", links.node_size},
              {"in_node_gb_per_s", links.in_node},
              {"between_nodes_gb_per_s", links.between_nodes},
              {"latency_us", links.latency}}},
            {"tokens", projection.tokens},
            {"passes", projection.passes}};
  if (const std::optional<double> exposed = projection.exposed()) json["exposed"] = *exposed;
  for (const Projection::Setting& setting : projection.settings) {
    Json stages;
    for (const Projection::Stage& stage : setting.stages) {
      stages.push_back({{"rank", stage.rank},
                        {"memory_bytes", stage.memory_bytes},
                        {"pass_ms", 1e3 * stage.pass_seconds},
                        {"other_ms", 1e3 * stage.other_seconds},
                        {"loads", stage.loads}});
    }
    json["settings"].push_back(
        {{"name", setting.name},
         {"ms", 1e3 * setting.seconds},
         {"tokens_per_s_per_rank", projection.tokens_per_s(setting, options.ranks.value())},
         {"bubble_ms", 1e3 * setting.bubble_seconds},
         {"steps", setting.steps},
         {"redone", setting.redone},
         {"stages", stages}});
  }
  return json.dump(1, ' ', false, Json::error_handler_t::replace) + '\n';
}

bool is_projection_file(const std::filesystem::path& path) {
  std::string start(file_start.size(), '\0');
  std::ifstream(path).read(start.data(), std::ssize(start));
  return start == file_start;
}

}  // namespace sheaf
