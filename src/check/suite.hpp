#pragma once

#include <optional>

#include "check/trial.hpp"

namespace sheaf::check {

/// What one shape of one operation showed.
struct Finding {
  std::string operation;
  std::string shape;
  std::string precision;
  std::string path;                ///< the kernels that ran, or why the backend declined
  std::optional<Verdict> verdict;  ///< absent if it declined

  bool missed() const { return verdict && !verdict->fault.empty(); }
};

/// Holds every operation of `backend`, in each of its precisions, to the fp32 results of `reference`. On a
/// GPU the shapes have the widths of real models; a host gets smaller ones. An operation that throws is a
/// miss.
void run_suite(Backend& backend, Backend& reference, const std::function<void(const Finding&)>& report);

// The lines of a table.
std::string table_heading();
std::string table_row(const Finding& finding);

}  // namespace sheaf::check
