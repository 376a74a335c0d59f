#include <nlohmann/json.hpp>

#include "tools/plan/report.hpp"

namespace sheaf {
namespace {

using Json = nlohmann::ordered_json;

Json named(std::span<const char* const> names, std::span<const Index> values) {
  Json object;
  for (std::size_t i = 0; i < names.size(); ++i) object[names[i]] = values[i];
  return object;
}

Json json_of(std::span<const Stretch> stretches) {
  Json list = Json::array();
  for (const Stretch& stretch : stretches)
    list.push_back(
        {{"document", stretch.document}, {"first_row", stretch.first_row}, {"rows", stretch.rows}});
  return list;
}

}  // namespace

std::string to_json(const PlanReport& report) {
  Json json{{"device", report.device},
            {"device_bytes", report.device_bytes},
            {"runtime_bytes", report.runtime_bytes},
            {"nccl_bytes", report.nccl_bytes},
            {"ranks", report.ranks},
            {"packs_per_pass", report.packs_per_pass},
            {"fits", report.misfit.empty()},
            {"fill", report.fill}};
  if (const std::optional<RunLength>& length = report.length) {
    json.update({{"steps", length->steps},
                 {"tokens", length->tokens},
                 {"targets", length->targets},
                 {"counted_steps", length->counted_steps}});
  }
  if (report.fewest_ranks) json["fewest_ranks"] = *report.fewest_ranks;
  for (const char* list : {"sources", "packs", "stages", "layouts"}) json[list] = Json::array();
  for (const PlanReport::Source& source : report.sources) {
    json["sources"].push_back({{"name", source.name},
                               {"share", source.share},
                               {"documents", source.documents},
                               {"tokens", source.tokens},
                               {"sample", source.sample}});
  }
  for (const PlacedPack& pack : report.packs) {
    Json shards = Json::array();
    for (const std::vector<Stretch>& shard : pack.shards) shards.push_back(json_of(shard));
    json["packs"].push_back(
        {{"data_rank", pack.data_rank}, {"documents", json_of(pack.documents)}, {"shards", shards}});
  }
  for (const PlanReport::Stage& stage : report.stages) {
    json["stages"].push_back({{"rank", stage.rank},
                              {"memory_bytes", named(owner_names, stage.memory)},
                              {"peak_bytes", stage.peak_bytes},
                              {"host_bytes", stage.host_bytes},
                              {"sent_bytes", named(Traffic::names, stage.traffic.bytes)}});
  }
  for (const FittingLayout& layout : report.layouts.value_or(std::vector<FittingLayout>{})) {
    json["layouts"].push_back({{"ranks", report.layout_ranks},
                               {"overrides", layout.overrides},
                               {"estimated_seconds", layout.seconds},
                               {"data", layout.data},
                               {"context", layout.keys.context},
                               {"pipeline", layout.keys.pipeline},
                               {"tensor", layout.keys.tensor},
                               {"expert", layout.keys.expert},
                               {"recompute", layout.recompute},
                               {"packs_per_pass", layout.packs_per_pass},
                               {"peak_bytes", layout.memory_bytes + report.runtime_bytes},
                               {"sent_bytes", layout.sent_bytes},
                               {"idle", layout.idle}});
  }
  // In ASCII. A sample may end inside a character.
  return json.dump(-1, ' ', true, Json::error_handler_t::replace);
}

}  // namespace sheaf
