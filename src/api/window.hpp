#pragma once

#include <initializer_list>
#include <sheaf/detail/view_info.hpp>

#include "core/scalar.hpp"

namespace sheaf {

/// A caller's view as rows of bytes.
struct Window {
  const char* name;  ///< for errors
  char* data;
  Index rows;
  Index row_bytes;
  Index stride_bytes;
};

/// How many rows a view must have, and whose they are, such as "the shard's".
struct WantedRows {
  Index count;
  const char* whose;
};

/// Throws `InputError` unless kernels reach the view, and it has these rows, each of them contiguous.
Window window_of(const char* name, const views::Info& view, const WantedRows& rows);

/// Throws `InputError` if `written` shares memory with one of `others`. Columns of one view may interleave.
void check_apart(const Window& written, std::initializer_list<Window> others);

}  // namespace sheaf
