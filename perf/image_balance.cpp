// Prints the busiest rank's encoder load over the mean, with MDP's planner and with each image left at its
// rows.

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <cmath>

#include "core/random.hpp"
#include "deck/deck.hpp"
#include "parallel/image_plan.hpp"

namespace sheaf {
namespace {

/// Lognormal costs from icons to photos: a median of 256 patches, and at most 4,096.
std::vector<ImageJob> draw_jobs(Index ranks, Index images_per_rank, const Random& random) {
  std::vector<ImageJob> jobs(ranks * images_per_rank);
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    const Index tokens = std::clamp<Index>(std::lround(64 * std::exp(1.3 * random.normal(2 * i))), 4, 1024);
    jobs[i] = {4 * tokens, static_cast<Index>(random.bits(2 * i + 1) % ranks)};
  }
  return jobs;
}

/// Prints a row, and returns whether every step kept the planner's bounds.
bool measure(Index ranks, Index images_per_rank, Index steps) {
  double baseline = 0;
  double planned = 0;
  double worst = 0;
  double largest_share = 0;
  bool is_bounded = true;
  std::chrono::duration<double, std::milli> time{};
  for (Index step = 0; step < steps; ++step) {
    const std::vector<ImageJob> jobs = draw_jobs(ranks, images_per_rank, Random(step).fork(ranks));
    std::vector<Index> unplanned(ranks);
    double mean = 0;
    for (const ImageJob& job : jobs) {
      unplanned[job.preferred] += job.cost;
      mean += static_cast<double>(job.cost) / static_cast<double>(ranks);
    }
    const auto start = std::chrono::steady_clock::now();
    const ImagePlan plan = plan_images(jobs, ranks, VisionKeys().locality_slack);
    time += std::chrono::steady_clock::now() - start;

    const double busiest = static_cast<double>(std::ranges::max(plan.loads)) / mean;
    const double largest = static_cast<double>(jobs[plan.order.front()].cost) / mean;
    is_bounded = is_bounded && busiest <= 1 + 1.01 * largest && (largest > 0.04 || busiest <= 1.05);
    baseline += static_cast<double>(std::ranges::max(unplanned)) / mean;
    planned += busiest;
    worst = std::max(worst, busiest);
    largest_share = std::max(largest_share, largest);
  }
  const auto count = static_cast<double>(steps);
  fmt::print("| {} | {} | {:.1f}% | {:.3f} | {:.3f} | {:.3f} | {} | {:.3f} |\n", ranks, images_per_rank,
             100 * largest_share, baseline / count, planned / count, worst, is_bounded ? "kept" : "BROKEN",
             time.count() / count);
  return is_bounded;
}

}  // namespace
}  // namespace sheaf

int main(int argc, char** argv) try {
  sheaf::Index steps = 100;
  CLI::App app("Measure how evenly MDP's planner spreads skewed images");
  app.add_option("--steps", steps)->check(CLI::PositiveNumber)->capture_default_str();
  CLI11_PARSE(app, argc, argv);
  fmt::print(
      "| Ranks | Images a rank | Largest image | `mdp: false` | MDP | MDP's worst step | Bounds | Planning, "
      "ms |\n"
      "|---|---|---|---|---|---|---|---|\n");
  bool is_bounded = true;
  for (const sheaf::Index ranks : {4, 8, 64}) {
    for (const sheaf::Index images : {4, 16, 256}) is_bounded &= sheaf::measure(ranks, images, steps);
  }
  return is_bounded ? 0 : 1;
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "%s\n", error.what()));
  return 1;
}
