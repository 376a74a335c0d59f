#pragma once

#include <sheaf/error.hpp>

namespace sheaf {

/// A fault of one record, which says nothing about the others.
class RecordError : public InputError {
 public:
  using InputError::InputError;
};

}  // namespace sheaf
