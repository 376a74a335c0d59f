#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "core/scalar.hpp"

namespace sheaf {

/// A folder's entries that are named by a stem and a number of fixed width, and so sort in order.
class NumberedEntries {
 public:
  /// Makes the folder if it is missing.
  NumberedEntries(std::filesystem::path folder, std::string stem, int digits);

  std::vector<std::filesystem::path> existing() const;
  /// The one after the highest, unless that is below `least`.
  std::filesystem::path next(Index least = 1) const;

 private:
  std::filesystem::path path_of(Index number) const;

  std::filesystem::path folder_;
  std::string stem_;
  int digits_;
  std::vector<Index> numbers_;  ///< rising
};

}  // namespace sheaf
