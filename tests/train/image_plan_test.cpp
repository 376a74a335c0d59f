#include "parallel/image_plan.hpp"

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <numeric>

#include "core/random.hpp"

namespace sheaf::test {
namespace {

TEST_CASE("An image stays with its rows while that costs at most the slack") {
  const std::vector<ImageJob> jobs{{1000, 1}, {1000, 1}, {1010, 1}, {4, 0}};
  const ImagePlan plan = plan_images(jobs, 2, 10);
  CHECK(plan.order == std::vector<Index>{2, 0, 1, 3});
  CHECK(plan.workers == std::vector<Index>{0, 1, 1, 0});
  CHECK(plan.loads == std::vector<Index>{1004, 2010});
  CHECK(plan_images(jobs, 2, 9).workers == std::vector<Index>{0, 0, 1, 1});
  CHECK(plan_images(jobs, 2, 10).digest == plan.digest);
  CHECK(plan_images(jobs, 2, 9).digest != plan.digest);
  CHECK(plan_images({}, 3, 10).loads == std::vector<Index>{0, 0, 0});
}

TEST_CASE("The busiest encoder stays near the mean load, however skewed the images") {
  int fine_grained = 0;
  for (const Index workers : {4, 8, 64}) {
    for (std::uint64_t seed = 0; seed < 40; ++seed) {
      const Random random = Random(seed).fork(workers);
      std::vector<ImageJob> jobs(workers << seed % 10);
      Index largest = 0;
      for (std::size_t i = 0; i < jobs.size(); ++i) {
        const float crowded = random.uniform(2 * i) * random.uniform(2 * i);
        jobs[i] = {std::min<Index>(std::lround(16 / random.uniform(2 * i + 1)), 512),
                   static_cast<Index>(crowded * static_cast<float>(workers))};
        largest = std::max(largest, jobs[i].cost);
      }
      const ImagePlan plan = plan_images(jobs, workers, 10);
      std::vector<Index> loads(workers);
      for (std::size_t i = 0; i < jobs.size(); ++i) loads.at(plan.workers[i]) += jobs[i].cost;
      REQUIRE(loads == plan.loads);
      const Index total = std::accumulate(loads.begin(), loads.end(), Index{0});
      const Index busiest = std::ranges::max(loads);
      CHECK(100 * workers * busiest <= 100 * total + 101 * workers * largest);
      if (100 * workers * largest > 4 * total) continue;
      CHECK(100 * workers * busiest <= 105 * total);
      ++fine_grained;
    }
  }
  CHECK(fine_grained >= 12);
}

}  // namespace
}  // namespace sheaf::test
