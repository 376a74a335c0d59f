#pragma once

#include <stdexcept>

namespace sheaf {

/// Any failure that Sheaf reports. The program exits with status 1.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A wrong deck, model folder or data file: the user can mend it. The program exits with status 2.
class InputError : public Error {
 public:
  using Error::Error;
};

}  // namespace sheaf
