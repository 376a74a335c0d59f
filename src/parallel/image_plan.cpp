#include "parallel/image_plan.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "core/error.hpp"
#include "core/random.hpp"

namespace sheaf {

ImagePlan plan_images(std::span<const ImageJob> jobs, Index workers, Index slack_permille) {
  ImagePlan plan{std::vector<Index>(jobs.size()), std::vector<Index>(jobs.size()),
                 std::vector<Index>(workers), Random(jobs.size()).bits(workers)};
  std::iota(plan.order.begin(), plan.order.end(), 0);
  std::ranges::sort(plan.order, {}, [&](Index job) { return std::pair(-jobs[job].cost, job); });

  std::set<std::pair<Index, Index>> by_load;
  for (Index worker = 0; worker < workers; ++worker) by_load.emplace(0, worker);
  for (const Index job : plan.order) {
    const auto [cost, preferred] = jobs[job];
    if (cost < 0 || preferred < 0 || preferred >= workers) {
      fail("cannot plan an image of cost {} that prefers worker {} of {}", cost, preferred, workers);
    }
    const auto [least, idlest] = *by_load.begin();
    const bool stays = 1000 * (plan.loads[preferred] - least) <= slack_permille * std::max<Index>(cost, 1);
    const Index worker = stays ? preferred : idlest;
    by_load.erase({plan.loads[worker], worker});
    plan.loads[worker] += cost;
    by_load.emplace(plan.loads[worker], worker);
    plan.workers[job] = worker;
    for (const Index value : {job, cost, preferred, worker}) plan.digest = Random(plan.digest).bits(value);
  }
  return plan;
}

}  // namespace sheaf
