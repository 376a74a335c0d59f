#include "data/jsonl.hpp"

#include <simdjson.h>

#include <algorithm>
#include <cmath>
#include <new>

#include "core/error.hpp"
#include "data/chat/example_encoder.hpp"
#include "data/corpus.hpp"
#include "data/image/record.hpp"
#include "data/unicode.hpp"

namespace sheaf {
namespace {

namespace json = simdjson::ondemand;

constexpr std::int64_t ignored_label = -100;

struct Numbers {
  bool present = false;
  std::vector<std::int64_t> values;
};

std::string excerpt(std::string_view text) {
  constexpr std::size_t most = 40;
  text = text.substr(0, text.find_last_not_of(" \t\n") + 1);
  if (text.size() <= most) return std::string(text);
  const std::size_t head = character_start(text, most / 2);
  return fmt::format("{} ... {}", text.substr(0, head),
                     text.substr(character_start(text, text.size() - head)));
}

std::string explain(simdjson::error_code error, std::string_view line) {
  switch (error) {
    case simdjson::UTF8_ERROR:
      return std::string(not_utf8);
    case simdjson::UNCLOSED_STRING:
      return "a string is not closed: the line is cut short, or a line break in it is not written as \\n";
    case simdjson::UNESCAPED_CHARS:
      return "a string holds a raw tab or other control character; escape it, as in \\t";
    case simdjson::STRING_ERROR:
      return "a string holds an invalid escape, or half of a \\uD800-\\uDFFF pair";
    case simdjson::MEMALLOC:
      return "there is not enough memory for this record";
    default:
      return fmt::format(
          "`{}` is not a JSON object; each line must hold one whole record, and no comment or final comma",
          excerpt(line));
  }
}

}  // namespace

class JsonlParser::Records {
 public:
  Records(const Deck& deck, TextEncoder& encoder)
      : model_(deck.model),
        vocabulary_(deck.model.vocabulary),
        text_is_named_(!deck.data.text_fields.empty()),
        text_fields_(text_is_named_ ? deck.data.text_fields : std::vector<std::string>{"text"}),
        encoder_(encoder),
        examples_(deck, encoder) {}

  /// simdjson's padding must follow `line`.
  void append(std::string_view line, const Place& place, RecordBatch& batch) {
    place_ = place;
    line_ = line;
    parse();
    const Index first_value = std::ssize(batch.values);
    const bool is_chat =
        !ids_.present && (has_chat_ || (prompt_ == json::json_type::array && completion_ == prompt_));
    if (has_video_ && (is_chat || (model_.vision && !text_is_named_))) {
      place.reject(
          "the record has a video, which Sheaf does not read; give its frames as one item of `images`");
    }
    if (!is_chat && images_.empty()) images_ = std::move(lone_images_);  // a chat reads its own
    if (ids_.present) {
      append_ids(batch);
    } else if (is_chat) {
      append_chat(batch);
    } else if (prompt_ && completion_) {
      append_pair(batch);
    } else if (!text_) {
      place.reject(
          fmt::format("the record has no `{}`, `input_ids`, list of `messages` or `prompt` with "
                      "`completion`, or only null; its fields are: {}; data.text_field can name one",
                      text_fields_.front(), field_names()));
    } else if (text_->empty()) {
      ++batch.tally.empty_records;
    } else {
      encoder_.append_record(*text_, place, batch);
    }
    attach_images(images_, model_, place, first_value, batch);
  }

 private:
  template <class T>
  T valid(simdjson::simdjson_result<T> result) const {
    if (result.error() != simdjson::SUCCESS) place_.reject(explain(result.error(), line_));
    return std::move(result).value_unsafe();
  }

  // Fields that Sheaf does not use are skipped unread, so a NaN or a huge number there does no harm.
  void parse() {
    text_.reset();
    prompt_.reset();
    completion_.reset();
    text_rank_ = text_fields_.size();
    ids_.present = labels_.present = mask_.present = has_chat_ = has_video_ = false;
    images_.clear();
    lone_images_.clear();
    document_ = valid(parser_.iterate(line_.data(), line_.size(), line_.size() + simdjson::SIMDJSON_PADDING));
    for (auto result : valid(document_.get_object())) {
      json::field field = valid(std::move(result));
      const std::string_view key = valid(field.unescaped_key());
      json::value& value = field.value();
      const auto type = [&] { return valid(value.type()); };
      const std::size_t rank = std::ranges::find(text_fields_, key) - text_fields_.begin();
      if (rank < text_fields_.size() && rank <= text_rank_ && type() != json::json_type::null) {
        if (rank == text_rank_) place_.reject(fmt::format("the record has `{}` twice", key));
        if (type() != json::json_type::string) place_.reject(fmt::format("`{}` must be a string", key));
        text_ = valid(value.get_string());
        text_rank_ = rank;
      } else if (key == "input_ids" && type() != json::json_type::null) {
        read_numbers(key, value, ids_);
      } else if (key == "messages" || key == "conversations") {
        has_chat_ |= type() == json::json_type::array;
      } else if ((key == "prompt" || key == "completion") && type() != json::json_type::null) {
        (key == "prompt" ? prompt_ : completion_) = type();
      } else if (key == "images" && type() != json::json_type::null) {
        read_images(value);
      } else if (key == "image" && model_.vision) {
        for_texts(value, [&](std::string_view path) { lone_images_.push_back({std::string(path)}); });
      } else if (key == "video" || key == "videos") {
        for_texts(value, [&](std::string_view /*path*/) { has_video_ = true; });
      }
    }
    if (document_.current_location().error() == simdjson::SUCCESS) {
      place_.reject(
          "more follows the record; JSONL has one on each line, and an array has commas between them");
    }
    if (text_ && text_is_named_) {
      ids_.present = has_chat_ = false;
      prompt_.reset();
    }
    if (!ids_.present) return;
    // Beside `text` these are another task's fields, so they are read only once the ids are seen.
    for_fields({"labels", "attention_mask"}, [&](std::string_view key, json::value& value) {
      if (valid(value.type()) != json::json_type::null)
        read_per_token(key, value, key == "labels" ? labels_ : mask_);
    });
  }

  /// Calls `visit(key, value)` for each field with one of these names. It ends the life of `text_`.
  template <class Visit>
  void for_fields(std::initializer_list<std::string_view> names, const Visit& visit) {
    document_.rewind();
    for (auto result : valid(document_.get_object())) {
      json::field field = valid(std::move(result));
      const std::string_view key = valid(field.unescaped_key());
      if (std::ranges::find(names, key) != names.end()) visit(key, field.value());
    }
  }

  void append_chat(RecordBatch& batch) {
    std::string chat;
    for_fields({"messages", "conversations", "prompt", "completion", "system", "tools",
                "chat_template_kwargs", "images", "image"},
               [&](std::string_view key, json::value& value) {
                 chat += fmt::format("{}\"{}\":{}", chat.empty() ? '{' : ',', key,
                                     valid(simdjson::to_json_string(value)));
               });
    examples_.append_chat(std::move(chat += '}'), images_, place_, batch);
  }

  void append_pair(RecordBatch& batch) {
    std::string_view prompt;
    std::string_view completion;
    for_fields({"prompt", "completion"}, [&](std::string_view key, json::value& value) {
      if (valid(value.type()) != json::json_type::string) {
        place_.reject("`prompt` and `completion` must be two strings, or two lists of messages");
      }
      (key == "prompt" ? prompt : completion) = valid(value.get_string());
    });
    examples_.append_pair(prompt, completion, images_, place_, batch);
  }

  void read_numbers(std::string_view key, json::value& value, Numbers& numbers) const {
    if (numbers.present) place_.reject(fmt::format("the record has `{}` twice", key));
    if (valid(value.type()) != json::json_type::array) {
      place_.reject(fmt::format("`{}` must be a list of whole numbers", key));
    }
    numbers.present = true;
    numbers.values.clear();
    for (auto result : valid(value.get_array())) {
      json::value element = valid(result);
      std::int64_t number = 0;
      if (element.get_int64().get(number) != simdjson::SUCCESS) {
        double real = 0;  // a data frame may write 17 as 17.0
        if (element.get_double().get(real) != simdjson::SUCCESS || real != std::trunc(real) ||
            std::abs(real) > 1e18) {
          place_.reject(fmt::format("`{}` must be a flat list of whole numbers, but item {} is `{}`", key,
                                    numbers.values.size(), excerpt(element.raw_json_token())));
        }
        number = static_cast<std::int64_t>(real);
      }
      numbers.values.push_back(number);
    }
  }

  /// Visits the elements of a list, or else the value itself.
  template <class Visit>
  void for_one_or_list(json::value value, const Visit& visit) const {
    if (valid(value.type()) != json::json_type::array) return visit(value);
    for (auto element : valid(value.get_array())) visit(valid(element));
  }

  /// Visits a string or those of a list, unless they are empty.
  template <class Visit>
  void for_texts(json::value value, const Visit& visit) const {
    for_one_or_list(value, [&](json::value item) {
      if (valid(item.type()) != json::json_type::string) return;
      if (const std::string_view text = valid(item.get_string()); !text.empty()) visit(text);
    });
  }

  void read_images(json::value& value) {
    if (!images_.empty()) place_.reject("the record has `images` twice");
    constexpr std::string_view form = "each of `images` must be a path, or a list of the paths of its frames";
    for_one_or_list(value, [&](json::value item) {
      std::vector<std::string>& paths = images_.emplace_back();
      for_one_or_list(item, [&](json::value path) {
        if (valid(path.type()) != json::json_type::string) place_.reject(form);
        paths.emplace_back(valid(path.get_string()));
      });
      if (paths.empty()) place_.reject(form);
    });
  }

  void read_per_token(std::string_view key, json::value& value, Numbers& numbers) const {
    read_numbers(key, value, numbers);
    if (numbers.values.size() != ids_.values.size()) {
      place_.reject(fmt::format("`{}` has {} items but `input_ids` has {}; give one for each id", key,
                                numbers.values.size(), ids_.values.size()));
    }
  }

  std::string field_names() {
    std::string names;
    document_.rewind();
    for (auto field : valid(document_.get_object())) {
      if (names.size() > 200) return names + ", ...";
      names += fmt::format("{}{:.60}", names.empty() ? "" : ", ", valid(field.unescaped_key()));
    }
    return names.empty() ? "none" : names;
  }

  /// Appends the numbers that are not padding.
  void append_checked(const Numbers& numbers, bool are_labels, RecordBatch& batch) const {
    for (std::size_t i = 0; i < numbers.values.size(); ++i) {
      if (mask_.present && mask_.values[i] == 0) continue;
      const std::int64_t number = numbers.values[i];
      const bool ignored = are_labels && number == ignored_label;
      if (!ignored && (number < 0 || number >= vocabulary_)) {
        place_.reject(fmt::format("{} {} at position {} is outside the model's vocabulary of {}{}",
                                  are_labels ? "label" : "token id", number, i, vocabulary_,
                                  are_labels ? "; -100 stands for no target" : ""));
      }
      batch.values.push_back(ignored ? no_target : static_cast<std::int32_t>(number));
    }
  }

  void append_ids(RecordBatch& batch) const {
    const Index before = std::ssize(batch.values);
    append_checked(ids_, false, batch);
    const Index length = std::ssize(batch.values) - before;
    batch.tally.padding_tokens += std::ssize(ids_.values) - length;
    if (length == 0) {
      ++batch.tally.empty_records;
      return;
    }
    if (labels_.present) append_checked(labels_, true, batch);
    batch.end_record(length, labels_.present);
  }

  const ModelConfig& model_;
  Index vocabulary_;
  bool text_is_named_;  ///< by the deck, which makes it win over a record's other fields
  std::vector<std::string> text_fields_;
  TextEncoder& encoder_;
  chat::ExampleEncoder examples_;
  json::parser parser_;

  // The current record.
  Place place_;
  std::string_view line_;
  json::document document_;
  std::optional<std::string_view> text_;
  std::size_t text_rank_ = 0;  ///< its field's place in `text_fields_`
  Numbers ids_;
  Numbers labels_;
  Numbers mask_;
  bool has_chat_ = false;
  std::optional<json::json_type> prompt_;
  std::optional<json::json_type> completion_;
  ImagePaths images_;
  ImagePaths lone_images_;  ///< of `image`
  bool has_video_ = false;
};

JsonlParser::JsonlParser(const Deck& deck, TextEncoder& encoder)
    : records_(std::make_unique<Records>(deck, encoder)) {}

JsonlParser::~JsonlParser() = default;

void JsonlParser::append(std::string_view record, const Place& place, RecordBatch& batch) {
  try {
    records_->append(record, place, batch);
  } catch (const std::bad_alloc&) {
    fail("{}:{}: there is not enough memory for this record of {} bytes", place.file->string(), place.line,
         record.size());
  }
}

void for_records(InputBlock& block, const RecordVisitor& visit) {
  const std::size_t size = block.text.size();
  block.text.append(simdjson::SIMDJSON_PADDING, ' ');
  std::string_view rest(block.text.data(), size);
  const char separator = separator_of(block.format);
  for (Place place = block.place; !rest.empty();) {
    const std::string_view whole = rest.substr(0, rest.find(separator));
    // Files that were joined with `cat` keep their byte-order marks.
    const std::string_view record = without_byte_order_mark(whole);
    if (const std::size_t start = record.find_first_not_of(" \t\n"); start != std::string_view::npos) {
      visit(record.substr(start), place.after(record.substr(0, start)));
    }
    place = separator == '\n' ? Place{place.file, place.line + 1} : place.after(whole);
    rest.remove_prefix(std::min(whole.size() + 1, rest.size()));
  }
}

}  // namespace sheaf
