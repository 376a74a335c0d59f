#include "tools/bench/record.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/error.hpp"
#include "io/file.hpp"

namespace sheaf {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* format_name = "sheaf bench";
constexpr int format_version = 1;
constexpr Index max_file_bytes = 1 << 20;
/// Older files of this version lack these.
constexpr auto optional_keys = std::to_array<std::string_view>({"blocks", "recomputed_blocks"});

// Each struct's keys stand once, for both directions.

void fields(StepRange& range, auto&& field) {
  field("first", range.first);
  field("last", range.last);
}

void fields(StepTime& step, auto&& field) {
  field("name", step.name);
  field("ms", step.ms);
  field("tokens_per_s", step.tokens_per_s);
  field("tflops", step.tflops);
  field("losses", step.losses);
  field("grad_norm", step.grad_norm);
}

void fields(PartTime& part, auto&& field) {
  field("name", part.name);
  field("ms", part.ms);
  field("stage_ms", part.stage_ms);
  field("floor_ms", part.floor_ms);
  field("bound_by", part.bound_by);
}

void fields(BenchRun& run, auto&& field) {
  field("backend", run.backend);
  field("precision", run.precision);
  field("packs_per_pass", run.packs_per_pass);
  field("blocks", run.blocks);
  field("recomputed_blocks", run.recomputed_blocks);
  field("fill", run.fill);
  field("expert_load", run.expert_load);
  field("timed", run.timed);
  field("steps", run.steps);
  field("baseline", run.baseline);
  field("profiled", run.profiled);
  field("parts", run.parts);
  field("peak_tflops", run.peak_tflops);
  field("peak_fp8_tflops", run.peak_fp8_tflops);
  field("copy_gb_per_s", run.copy_gb_per_s);
}

void fields(BenchRecord& record, auto&& field) {
  field("name", record.name);
  field("time", record.time);
  field("machine", record.machine);
  field("layout", record.layout);
  field("deck_name", record.deck_name);
  field("deck", record.deck);
  field("runs", record.runs);
}

template <class T>
concept HasFields = requires(T& value) { fields(value, [](const char*, auto&) {}); };

/// JSON has null for a number that is not finite.
void read(const Json& json, double& value) {
  value = json.is_null() ? std::numeric_limits<double>::quiet_NaN() : json.get<double>();
}

template <class T>
void read(const Json& json, T& value) {
  if constexpr (HasFields<T>) {
    fields(value, [&](const char* key, auto& member) {
      if (json.contains(key) || std::ranges::count(optional_keys, key) == 0) read(json.at(key), member);
    });
  } else if constexpr (requires { value.emplace_back(); }) {
    for (const Json& item : json.get_ref<const Json::array_t&>()) read(item, value.emplace_back());
  } else {
    json.get_to(value);
  }
}

/// What the tables and the chart rely on.
bool is_sound(const BenchRun& run) {
  const auto is_figure = [](double value) { return value > 1e-12 && value < 1e15; };
  const auto has_figures = [&](const StepTime& step) {
    return is_figure(step.ms) && is_figure(step.tokens_per_s) && !step.losses.empty();
  };
  return (run.precision == "fp32" || run.precision == "bf16" || run.precision == "fp8") &&
         run.baseline < run.steps.size() && std::ranges::all_of(run.steps, has_figures) &&
         std::ranges::all_of(run.parts, is_figure, &PartTime::ms);
}

}  // namespace

/// The JSON library calls this for each of the structs, also within lists.
template <HasFields T>
void to_json(Json& json, T value) {
  fields(value, [&](const char* key, const auto& member) { json[key] = member; });
}

double BenchRun::parts_ms() const {
  double sum = 0;
  for (const PartTime& part : parts) sum += part.ms;
  return sum;
}

std::string bench_json(const BenchRecord& record) {
  Json json{{"format", format_name}, {"version", format_version}};
  to_json(json, record);
  return json_text(json);
}

BenchRecord read_bench_file(const std::filesystem::path& path) {
  const auto refuse = [&](std::string_view cause) {
    reject_input("{} is not a file of `sheaf bench --json`: {}", path.string(), cause);
  };
  if (File::to_read(path).size() > max_file_bytes) refuse("it is larger than 1 MiB");
  BenchRecord record;
  try {
    const Json json = Json::parse(read_file(path), [&](int depth, Json::parse_event_t, Json&) {
      if (depth > 16) refuse("its values nest too deep");
      return true;
    });
    if (json.at("format") != format_name) refuse("it has another format");
    if (const int version = json.at("version"); version != format_version) {
      reject_input(
          "{} has version {} of the format, and this Sheaf reads version {}; use the one that wrote it",
          path.string(), version, format_version);
    }
    read(json, record);
  } catch (const Json::exception& error) {
    refuse(error.what());
  }
  if (record.runs.empty() || !std::ranges::all_of(record.runs, is_sound))
    refuse("a run lacks a precision, a loss, or a time above 0");
  return record;
}

bool is_bench_file(const std::filesystem::path& path) {
  try {
    return !read_bench_file(path).runs.empty();
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace sheaf
