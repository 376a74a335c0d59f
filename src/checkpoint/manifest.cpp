#include "checkpoint/manifest.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "checkpoint/provenance.hpp"
#include "io/file.hpp"
#include "io/json_object.hpp"

namespace sheaf {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* format_name = "sheaf checkpoint";
constexpr Index max_bytes = Index{64} << 20;
constexpr std::string_view seal_start = ",\n \"checksum\": \"";

/// Closes the object that `body` leaves open, with the checksum of `body`.
std::string seal(std::string_view body) {
  return fmt::format("{}{}{:016x}\"\n}}\n", body, seal_start, checksum_of(body));
}

/// Calls `visit(name, count)` for each of the state's counts that a format's `version` has.
template <class State, class Visit>
void for_counts(State& state, Index version, const Visit& visit) {
  visit("step", state.schedule.steps);
  visit("tokens", state.schedule.tokens);
  visit("warmup_steps", state.schedule.warmup_steps);
  visit("warmup_tokens", state.schedule.warmup_tokens);
  visit("updates", state.updates);
  visit("bad_steps", state.bad_steps);
  visit("epoch", state.data.epoch);
  visit("window_document", state.data.packs.place);
  visit("window_token", state.data.packs.offset);
  visit("window_packs", state.data.packs.packs);
  visit(version < 2 ? "step" : "stable_steps", state.schedule.stable_steps);
  visit(version < 2 ? "tokens" : "stable_tokens", state.schedule.stable_tokens);
  if (version >= 2) visit("phase_epoch", state.order.epoch);
}

/// The same for its sorted lists, which are left out if empty.
template <class State, class Visit>
void for_lists(State& state, const Visit& visit) {
  visit("skipped", state.skipped);
  visit("skipped_steps", state.skipped_steps);
  visit("phases", state.phases);
}

Index read_count(const json& value, const char* name, const fs::path& file) {
  if (!value.is_number_unsigned() || value.get<std::uint64_t>() >> 62 != 0)
    reject_input("{}: `{}` is not a count", file.string(), name);
  return value.get<Index>();
}

/// `left` is one text, since it may have more numbers than a manifest has values.
json json_of(const SourcePlace& place) {
  std::string left;
  for (const auto& [document, offset, length] : place.left)
    left += fmt::format("{}{} {} {}", left.empty() ? "" : " ", document, offset, length);
  return {{"stream", place.stream}, {"drawn", place.drawn}, {"left", left}};
}

SourcePlace read_place(const json& value, const fs::path& file) {
  SourcePlace place{read_count(value.at("stream"), "stream", file),
                    read_count(value.at("drawn"), "drawn", file)};
  std::istringstream numbers(value.at("left").get<std::string>());
  while (!(numbers >> std::ws).eof()) {
    auto& [document, offset, length] = place.left.emplace_back();
    if (!(numbers >> document >> offset >> length) || (document | offset | length) >> 62 != 0)
      reject_input("{}: `left` is not a list of counts in threes", file.string());
  }
  return place;
}

void write_sources(const RunState& state, json& root) {
  for (const SourcePlace& place : state.order.sources) root["phase_start"].push_back(json_of(place));
  for (const KnownSource& source : state.sources) {
    root["sources"].push_back({{"content", source.content},
                               {"paths", source.paths},
                               {"files", source.files},
                               {"read", source.is_read}});
    if (source.place) root["sources"].back()["place"] = json_of(*source.place);
  }
}

void read_sources(const json& root, const fs::path& file, RunState& state) {
  for (const json& place : root.value("phase_start", json::array()))
    state.order.sources.push_back(read_place(place, file));
  for (const json& source : root.value("sources", json::array())) {
    state.sources.push_back({source.at("content").get<std::string>(),
                             source.at("paths").get<std::vector<std::string>>(),
                             source.at("files").get<std::string>(), source.at("read").get<bool>()});
    if (source.contains("place")) state.sources.back().place = read_place(source.at("place"), file);
  }
}

Manifest read_fields(const json& root, Index version, const fs::path& file) {
  Manifest manifest;
  for_counts(manifest.state, version, [&](const char* name, Index& count) {
    count = read_count(root.at("state").at(name), name, file);
  });
  for_lists(manifest.state, [&](const char* name, std::vector<Index>& list) {
    for (const json& count : root.value(name, json::array())) list.push_back(read_count(count, name, file));
    std::ranges::sort(list);
  });
  read_sources(root, file, manifest.state);
  ScheduleState& schedule = manifest.state.schedule;
  schedule.rate = version < 2 ? 0 : root.at("state").at("lr").get<double>();
  schedule.is_warm =
      version < 2 ? schedule.steps > schedule.warmup_steps : root.at("state").at("warm").get<bool>();
  manifest.state.finished = root.at("finished").get<bool>();
  manifest.milestone = root.at("milestone").get<bool>();
  manifest.precision = root.value("precision", "");
  manifest.data_revision = read_count(root.value("data_revision", json(0U)), "data_revision", file);
  const auto text = [&](const char* name) { return root.at(name).get<std::string>(); };
  manifest.origin = {root.at("deck").get<Settings>(),
                     root.at("fixed").get<Settings>(),
                     text("source"),
                     text("config"),
                     text("tokenizer"),
                     root.value("chat_template", ""),
                     root.value("resolved", Settings()),
                     root.value("companions", Settings())};
  const json choices = root.value("choices", json::object());
  for (const auto& [name, count] : choices.items())
    manifest.origin.choices[name] = read_count(count, "choices", file);
  add_implied_keys(manifest.origin, manifest.data_revision);
  for (const auto& [name, entry] : root.at("files").items()) {
    if (name.find('/') != std::string::npos)
      reject_input("{}: '{}' is not a file of this folder", file.string(), name);
    manifest.files.push_back({name, read_count(entry.at("bytes"), "bytes", file),
                              std::strtoull(entry.at("checksum").get<std::string>().c_str(), nullptr, 16)});
  }
  return manifest;
}

}  // namespace

void write_manifest(const fs::path& checkpoint, const Manifest& manifest) {
  const RunOrigin& origin = manifest.origin;
  json root;
  root["format"] = format_name;
  root["version"] = Manifest::version;
  for_counts(manifest.state, Manifest::version,
             [&](const char* name, Index count) { root["state"][name] = count; });
  root["state"]["lr"] = manifest.state.schedule.rate;
  root["state"]["warm"] = manifest.state.schedule.is_warm;
  root["finished"] = manifest.state.finished;
  for_lists(manifest.state, [&](const char* name, const std::vector<Index>& list) {
    if (!list.empty()) root[name] = list;
  });
  write_sources(manifest.state, root);
  root["milestone"] = manifest.milestone;
  root["precision"] = manifest.precision;
  root["data_revision"] = manifest.data_revision;
  root["deck"] = origin.given;
  root["resolved"] = origin.resolved;
  root["companions"] = origin.companions;
  root["choices"] = origin.choices;
  root["fixed"] = origin.fixed;
  root["source"] = origin.source.string();
  root["config"] = origin.config;
  root["tokenizer"] = origin.tokenizer.string();
  if (!origin.chat_template.empty()) root["chat_template"] = origin.chat_template;
  root["files"] = json::object();
  for (const FileSum& file : manifest.files) {
    root["files"][file.name]["bytes"] = file.bytes;
    root["files"][file.name]["checksum"] = fmt::format("{:016x}", file.checksum);
  }
  const std::string text = root.dump(1, ' ', false, json::error_handler_t::replace);
  write_durably(checkpoint / Manifest::file_name, seal(text.substr(0, text.rfind('\n'))));
}

Manifest read_manifest(const fs::path& checkpoint) {
  const fs::path file = checkpoint / Manifest::file_name;
  if (File::to_read(file).size() > max_bytes)
    reject_input("{}: a manifest has at most {} bytes", file.string(), max_bytes);
  const std::string text = read_file(file);
  const json root = parse_json_object(text, file, "manifest");
  try {
    if (root.at("format") != format_name) reject_input("{}: this is not Sheaf's manifest", file.string());
    const Index version = read_count(root.at("version"), "version", file);
    if (version > Manifest::version) {
      throw NewerFormat(
          fmt::format("{}: it has format version {}, and this Sheaf reads up to {}; use a newer Sheaf",
                      file.string(), version, Manifest::version));
    }
    if (seal(text.substr(0, text.rfind(seal_start))) != text)
      reject_input("{}: its checksum is wrong", file.string());
    return read_fields(root, version, file);
  } catch (const json::exception& error) {
    reject_input("{}: {}", file.string(), std::string_view(error.what()).substr(0, 200));
  }
}

}  // namespace sheaf
