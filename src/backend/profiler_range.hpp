#pragma once

#include "core/scalar.hpp"

namespace sheaf {

/// Names the work that the host enqueues while it lives, for Kokkos Tools and for the vendor's profiler.
/// It neither allocates nor waits unless a tool listens.
class ProfilerRange {
 public:
  explicit ProfilerRange(const char* label);
  /// `Sheaf::<module><number>::<action>`, such as `Sheaf::Layer3::forward`.
  ProfilerRange(const char* module, Index number, const char* action);
  ~ProfilerRange();
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
};

}  // namespace sheaf
