#pragma once

#include "tools/bench/part_profile.hpp"
#include "tools/bench/record.hpp"
#include "tools/bench/roofline.hpp"
#include "train/loop.hpp"

namespace sheaf {

/// Times one deck on one backend.
class BenchRunner {
 public:
  /// Plans the run and logs the plan. Throws `InputError` if the backend declines an operation.
  BenchRunner(Deck deck, const Corpus& corpus, Backend& backend, const Mesh& mesh, const Log& log);

  BenchRun measure(bool deck_only, Roofline& roofline) const;

 private:
  struct Variant;
  struct Steps;

  std::vector<Variant> variants() const;
  Steps run(const Variant& variant, Index steps, PartListener* listener) const;
  std::vector<PartTime> parts(const PartProfile& profile, const Steps& steps, const BenchRun& run) const;

  Deck deck_;
  const Corpus& corpus_;
  Backend& backend_;
  const Mesh& mesh_;
  const Log& log_;
  DType type_ = DType::f32;
  const char* precision_ = "";
  std::array<double, part_count> fp8_shares_{};
};

}  // namespace sheaf
