#pragma once

#include "deck/deck.hpp"

namespace sheaf::chat {

/// A chat of one question, up to where the assistant's answer begins.
std::string render_question(const DataKeys& keys, std::string_view question);

}  // namespace sheaf::chat
