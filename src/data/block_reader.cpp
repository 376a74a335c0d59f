#include "data/block_reader.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace sheaf {
namespace {

/// Rewrites CRLF and CR as LF from `from` on, as Python does when it reads text.
void unify_newlines(std::string& text, std::size_t from, bool& after_return) {
  if (!after_return) from = std::min(text.find('\r', from), text.size());
  std::size_t out = from;
  for (std::size_t in = from; in < text.size(); ++in) {
    const char c = text[in];
    if (c != '\n' || !after_return) text[out++] = c == '\r' ? '\n' : c;
    after_return = c == '\r';
  }
  text.resize(out);
}

[[noreturn]] void reject_changed(const Source& source) {
  reject_input("{} changed while it was read; run again once it is complete", source.path.string());
}

}  // namespace

Place Place::after(std::string_view text) const {
  Place place = *this;
  for (auto at = text.find('\n'); at != std::string_view::npos; at = text.find('\n', at + 1)) ++place.line;
  return place;
}

void Place::reject(std::string_view why) const { reject_input("{}:{}: {}", file->string(), line, why); }

BlockReader::BlockReader(const Source& source)
    : source_(source), file_(File::to_read(source.path)), place_{&source.path} {}

std::optional<Block> BlockReader::next(const FindCut& find_cut) {
  if (finished_) return std::nullopt;
  while (true) {
    const std::size_t searched = buffer_.size();
    read_more();
    if (offset_ == source_.state.size) break;
    std::size_t cut = 0;
    if (format_ == Format::text) {
      cut = find_cut(buffer_, searched);
    } else if (buffer_.find('\n', searched) != std::string::npos) {
      cut = buffer_.rfind('\n') + 1;
    }
    if (cut > 0) return take(cut);
    if (std::ssize(buffer_) > record_limit) {
      place_.reject(fmt::format(
          "{} longer than the limit of {} MiB; split it",
          format_ == Format::text ? "the text from here to the next break between words is" : "the record is",
          record_limit >> 20));
    }
    // Growing by doubling would need three times the limit before the refusal.
    if (std::ssize(buffer_) > record_limit / 16) buffer_.reserve(record_limit + 2 * block_bytes);
  }
  if (state_of(source_.path) != source_.state) reject_changed(source_);
  finished_ = true;
  return take(buffer_.size());
}

void BlockReader::read_more() {
  const Index count = std::min(block_bytes, source_.state.size - offset_);
  const std::size_t kept = buffer_.size();
  buffer_.resize(kept + count);
  if (file_.read(offset_, std::span(buffer_).subspan(kept)) != count) reject_changed(source_);
  if (offset_ == 0) {
    format_ = format_of(source_.path, buffer_);
    buffer_.erase(0, buffer_.size() - without_byte_order_mark(buffer_).size());
  }
  offset_ += count;
  unify_newlines(buffer_, kept, after_return_);
}

Block BlockReader::take(std::size_t size) {
  std::string rest = buffer_.substr(size);
  buffer_.resize(size);
  Block block{std::exchange(buffer_, std::move(rest)), format_, place_, !started_, finished_};
  started_ = true;
  if (!finished_) place_ = place_.after(block.text);
  return block;
}

}  // namespace sheaf
