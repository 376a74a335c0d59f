#pragma once

#include <filesystem>
#include <map>

#include "report/machine.hpp"

// What `sheaf bench` measured on one machine. Rates and FLOPs are one rank's, and tokens all ranks'.

namespace sheaf {

inline constexpr Index kept_losses = 20;

/// The steps that a mean is over, from 1, with both ends included.
struct StepRange {
  Index first = 0;
  Index last = 0;
};

/// Whole steps under one setting of graphs and padding.
struct StepTime {
  std::string name;
  double ms = 0;
  double tokens_per_s = 0;
  double tflops = 0;
  std::vector<double> losses;  ///< of the first steps; NaN for one without a target
  double grad_norm = 0;        ///< of the first step
};

/// One part of an eager step.
struct PartTime {
  std::string name;
  double ms = 0;  ///< the mean over the ranks
  std::vector<double> stage_ms;
  double floor_ms = 0;
  std::string bound_by;
};

/// One backend in one precision.
struct BenchRun {
  std::string backend;
  std::string precision;
  Index packs_per_pass = 0;
  // Over all stages. Both are 0 in a file of release 0.1.0.
  Index blocks = 0;
  Index recomputed_blocks = 0;
  double fill = 0;
  double expert_load = 0;  ///< of the last step; 0 without experts
  StepRange timed;
  std::vector<StepTime> steps;
  std::size_t baseline = 0;  ///< among `steps`
  StepRange profiled;
  std::vector<PartTime> parts;
  // What the floors assume.
  double peak_tflops = 0;
  double peak_fp8_tflops = 0;
  double copy_gb_per_s = 0;

  double parts_ms() const;
};

struct BenchRecord {
  std::string name;  ///< of the machine
  std::string time;
  Machine machine;
  std::string layout;  ///< the keys that change the speed and not the losses, in words
  std::string deck_name;
  std::map<std::string, std::string> deck;  ///< all that decides the packs and the losses
  std::vector<BenchRun> runs;
};

std::string bench_json(const BenchRecord& record);

/// Throws `InputError` for a file that `bench_json` did not write.
BenchRecord read_bench_file(const std::filesystem::path& path);
bool is_bench_file(const std::filesystem::path& path);

}  // namespace sheaf
