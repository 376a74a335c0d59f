#include "data/chat/conversation.hpp"

#include <algorithm>
#include <array>

#include "core/error.hpp"
#include "data/chat/python_text.hpp"

namespace sheaf::chat {
namespace {

constexpr int deepest_nesting = 100;

/// ShareGPT's role for a turn whose text is a tool call.
constexpr std::string_view call_role = "function_call";

constexpr auto roles = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"system", "system"},
    {"developer", "developer"},
    {"user", "user"},
    {"human", "user"},
    {"assistant", "assistant"},
    {"gpt", "assistant"},
    {call_role, "assistant"},
    {"tool", "tool"},
    {"observation", "tool"},
    {"ipython", "tool"},
});

bool is_deeper(const Json& value, int levels) {
  if (!value.is_structured()) return false;
  return levels == 0 ||
         std::ranges::any_of(value, [&](const Json& item) { return is_deeper(item, levels - 1); });
}

/// Tables give every row all their columns, and templates take a null field for a present one.
void drop_nulls(Json& object) {
  for (auto field = object.begin(); field != object.end();) {
    field = field->is_null() ? object.erase(field) : std::next(field);
  }
}

void rename(Json& object, const char* from, const char* to) {
  if (object.contains(to) || !object.contains(from)) return;
  Json value = std::move(object[from]);
  object.erase(from);
  object[to] = std::move(value);
}

/// Many files keep structures as strings of JSON.
void unquote(Json& value, std::string_view name, const Json& if_empty) {
  if (!value.is_string()) return;
  const auto text = value.get<std::string>();
  value = text.empty() ? if_empty : parse_json(text, name);
}

std::string_view standard_role(const std::string& name) {
  const auto* role = std::ranges::find(roles, name, &std::pair<std::string_view, std::string_view>::first);
  if (role != roles.end()) return role->second;
  reject_input("the role `{:.40}` is unknown; use system, user, assistant or tool", name);
}

void read_calls(Json& calls) {
  unquote(calls, "`tool_calls`", Json::array());
  if (calls.is_object()) calls = Json::array({calls});
  if (!calls.is_array()) reject_input("`tool_calls` must be a list");
  for (Json& call : calls) {
    if (call.is_object()) drop_nulls(call);
    if (!call.contains("function")) call = Json{{"type", "function"}, {"function", call}};
    Json& function = call["function"];
    if (!function.contains("name") || !function["name"].is_string())
      reject_input("a tool call has no `name`");
    drop_nulls(function);
    rename(function, "parameters", "arguments");
    Json& arguments = function["arguments"];
    unquote(arguments, "a tool call's `arguments`", {});
    if (arguments.is_null()) arguments = Json::object();
    if (!arguments.is_object()) reject_input("a tool call's `arguments` must be a JSON object");
  }
}

Json text_part(std::string_view text) { return {{"type", "text"}, {"text", text}}; }
Json image_part() { return {{"type", "image"}}; }

/// Notes the image's path, if the part is one that has it.
bool read_image_part(Json part, std::vector<std::string>& paths) {
  if (!part.is_object()) return false;
  drop_nulls(part);
  const Json type = part.value("type", Json(part.contains("image") ? "image" : ""));
  if (type != "image" && type != "image_url") return false;
  for (const char* key : {"image", "image_url", "path", "url"}) {
    if (!part.contains(key)) continue;
    const Json path = part[key].is_object() ? part[key].value("url", Json()) : part[key];
    if (!path.is_string())
      reject_input("an image part's `{}` must be a path; frames go in a list in the record's `images`", key);
    const auto text = path.get<std::string>();
    paths.push_back(text.starts_with("file://") ? text.substr(text.find(':') + 3) : text);
    break;
  }
  return true;
}

/// Without an image the parts become one string: templates for text alone would drop a list, or print it.
Json read_parts(const Json& given, std::vector<std::string>& paths) {
  Json parts = Json::array();
  std::string text;
  bool has_image = false;
  for (const Json& part : given) {
    if (read_image_part(part, paths)) {
      parts.push_back(image_part());
      has_image = true;
      continue;
    }
    const Json words = part.is_object() ? part.value("text", Json()) : part;
    if (!words.is_string())
      reject_input("a part of `content` must be text or an image, not {:.60}", part.dump());
    parts.push_back(text_part(words.get<std::string>()));
    text += words.get<std::string>();
  }
  return has_image ? parts : Json(text);
}

/// LLaVA's form: `<image>` in the text stands for the record's next image.
void split_at_placeholders(Json& content) {
  constexpr std::string_view placeholder = "<image>";
  std::string_view rest = content.get_ref<const std::string&>();
  Json parts = Json::array();
  for (std::size_t at = rest.find(placeholder); at != std::string_view::npos; at = rest.find(placeholder)) {
    parts.insert(parts.end(), {text_part(rest.substr(0, at)), image_part()});
    rest.remove_prefix(at + placeholder.size());
  }
  if (parts.empty()) return;
  parts.push_back(text_part(rest));
  content = std::move(parts);
}

void read_images(const Json& record, Conversation& chat) {
  const bool has_list = !record.value("images", Json()).empty();
  if (!chat.images.empty()) {
    if (has_list) reject_input("give the images' paths in their parts or in `images`, and not in both");
    return;
  }
  if (!has_list) {
    for (const Json& path : record.value("image", Json())) {
      if (!path.is_string()) reject_input("`image` must be a path or a list of paths");
      if (!path.get<std::string>().empty()) chat.images.push_back(path.get<std::string>());
    }
    if (chat.images.empty()) return;
  }
  const auto has_parts = [](const Json& turn) {
    return turn["role"] != "tool" && turn["content"].is_array();
  };
  if (std::ranges::any_of(chat.messages, has_parts)) return;
  for (Json& turn : chat.messages) {
    if (turn["content"].is_string()) split_at_placeholders(turn["content"]);
  }
}

void read_content(Json& content, bool is_result, std::vector<std::string>& image_paths) {
  const auto is_part = [](const Json& part) { return part.contains("type"); };
  if (content.is_null()) content = "";
  if (content.is_array() && (!is_result || (!content.empty() && std::ranges::all_of(content, is_part)))) {
    content = read_parts(content, image_paths);
  } else if (!content.is_string() && !is_result) {
    reject_input("`content` must be a string or a list of parts");
  }
}

/// Templates differ in their name for the reasoning, so transformers gives it under two.
void name_reasoning(Json& message) {
  for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {
    if (!message.contains(name)) continue;
    const Json reasoning = message[name];
    message["reasoning_content"] = reasoning;
    if (!message.contains("thinking")) message["thinking"] = reasoning;
    return;
  }
}

void add_message(Json message, bool trained, Conversation& chat) {
  if (!message.is_object()) reject_input("it must be an object with `role` and `content`");
  rename(message, "from", "role");
  rename(message, "value", "content");
  const bool has_content = message.contains("content") || message.contains("tool_calls");
  drop_nulls(message);
  if (!message.contains("role") || !message["role"].is_string()) reject_input("it has no `role` or `from`");
  if (!has_content) reject_input("it has no `content` or `value`");
  std::string name(strip(message["role"].get<std::string>()));
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  const std::string_view role = standard_role(name);
  message["role"] = role;
  if (name == call_role) rename(message, "content", "tool_calls");
  if (message.contains("tool_calls")) {
    read_calls(message["tool_calls"]);
    if (message["tool_calls"].empty()) message.erase("tool_calls");
  }
  name_reasoning(message);
  read_content(message["content"], role == "tool", chat.images);
  if (role == "assistant") {
    const Json weight = message.value("weight", Json(1));
    if (weight != 0 && weight != 1) reject_input("`weight` must be 0 or 1");
    chat.trained.push_back(trained && weight == 1);
  }
  chat.messages.push_back(std::move(message));
}

void add_messages(Json& record, const char* field, bool trained, Conversation& chat) {
  Json& messages = record[field];
  if (!messages.is_array()) reject_input("`{}` must be a list of messages", field);
  for (std::size_t i = 0; i < messages.size(); ++i) {
    try {
      add_message(std::move(messages[i]), trained, chat);
    } catch (const InputError& error) {
      reject_input("message {} of `{}`: {}", i + 1, field, error.what());
    }
  }
}

void read_variables(Json& record, Json& variables) {
  if (record.contains("chat_template_kwargs")) variables = std::move(record["chat_template_kwargs"]);
  if (!variables.is_object()) reject_input("`chat_template_kwargs` must be an object");
  if (!record.contains("tools")) return;
  Json& tools = record["tools"];
  unquote(tools, "`tools`", Json::array());
  if (!tools.is_array()) reject_input("`tools` must be a list");
  for (Json& tool : tools) unquote(tool, "an item of `tools`", {});
  if (!tools.empty()) variables["tools"] = std::move(tools);
}

}  // namespace

Json parse_json(std::string_view text, std::string_view name) {
  try {
    Json value = Json::parse(text);
    if (!is_deeper(value, deepest_nesting)) return value;
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    reject_input("{} is not valid JSON: {:.200}", name, message.substr(message.find(' ') + 1));
  }
  reject_input("{} is nested more than {} deep", name, deepest_nesting);
}

Conversation read_conversation(std::string_view text) {
  Json record = parse_json(text, "the chat");
  drop_nulls(record);
  Conversation chat;
  read_variables(record, chat.variables);
  const auto is_list = [&](const char* field) { return record.contains(field) && record[field].is_array(); };
  if (is_list("messages") || is_list("conversations")) {
    add_messages(record, is_list("messages") ? "messages" : "conversations", true, chat);
  } else {
    add_messages(record, "prompt", false, chat);
    add_messages(record, "completion", true, chat);
  }
  read_images(record, chat);
  const Json system = record.value("system", Json(""));
  if (system.is_string() && !system.get<std::string>().empty() && !chat.messages.empty() &&
      chat.messages[0]["role"] != "system") {
    chat.messages.insert(chat.messages.begin(), Json{{"role", "system"}, {"content", system}});
  }
  return chat;
}

}  // namespace sheaf::chat
