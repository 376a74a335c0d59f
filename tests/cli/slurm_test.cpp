// Runs inputs/train.slurm with the real program, and scripts in place of Slurm's commands.

#include <fmt/core.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstdlib>

#include "cli/user.hpp"

namespace sheaf::test {
namespace {

using Catch::Matchers::ContainsSubstring;

/// With TIME_IS_UP, the task gets the signal that the script's directive names once it has made a step.
constexpr const char* srun = R"sh(#!/bin/bash
while [[ $1 == --* ]]; do shift; done
[[ $TIME_IS_UP ]] || exec "$@"
"$@" &
until [[ -s $TIME_IS_UP/metrics.jsonl ]] || ! kill -0 $!; do sleep 0.02; done
kill -"$(sed -n 's/^#SBATCH --signal=\(.*\)@.*/\1/p' "$SCRIPT")" $!
wait $!
)sh";

const std::string folder = "it's: a #run";

class Cluster : public User {
 public:
  Cluster() {
    std::filesystem::create_directory(path() / "bin");
    std::filesystem::create_symlink(program(), path() / "bin/sheaf");
    for (const auto& script :
         {write("bin/srun", srun), write("bin/scontrol", "#!/bin/sh\necho \"$@\" >>asked\n")})
      std::filesystem::permissions(script, std::filesystem::perms::owner_all);
  }

  /// The script's exit status.
  int job(const std::string& arguments, bool time_is_up = false) const {
    write("asked", "");
    const std::string command = fmt::format(
        "cd {0} && export PATH={0}/bin:\"$PATH\" XDG_CACHE_HOME={0}/cache SLURM_JOB_ID=41 SCRIPT={1} "
        "TIME_IS_UP={2} && "
        "bash \"$SCRIPT\" deck.yaml {3} >log 2>&1",
        shell_word(path()), input_deck("train.slurm"), shell_word(time_is_up ? folder : ""), arguments);
    return WEXITSTATUS(std::system(command.c_str()));
  }
};

TEST_CASE("the Slurm script requeues a run that ran out of time, and no other") {
  const Cluster cluster;
  REQUIRE(cluster.job(shell_word(folder) + " train.steps=1000000", true) == 0);
  CHECK(cluster.read("asked") == "requeue 41\n");
  const std::size_t steps = cluster.records(folder + "/metrics.jsonl").size();

  // The status file still says "interrupted".
  CHECK(cluster.job(shell_word(folder) + " train.stpes=1") == 2);
  CHECK(cluster.read("asked").empty());

  CHECK(cluster.job(fmt::format("{} train.steps={}", shell_word(folder), steps + 2)) == 0);
  CHECK_THAT(cluster.read("log"), ContainsSubstring(fmt::format("continuing after step {}", steps)));
  CHECK(cluster.read(folder + "/status") == "finished\n");
  CHECK(cluster.read("asked").empty());
}

TEST_CASE("the Slurm script does not requeue a run that would start anew") {
  const Cluster cluster;
  CHECK(cluster.job(shell_word(folder) + " train.steps=1000000 output.checkpoint_every=0", true) == 1);
  CHECK_THAT(cluster.read("log"), ContainsSubstring("set output.checkpoint_every"));
  CHECK(cluster.read("asked").empty());
}

TEST_CASE("the Slurm script does not requeue a job that got no further") {
  const Cluster cluster;
  cluster.succeed("train deck.yaml output.dir=out train.stop_after=1");
  cluster.write("bin/srun", "#!/bin/sh\necho interrupted >out/status\n");
  CHECK(cluster.job("out") == 1);
  CHECK_THAT(cluster.read("log"), ContainsSubstring("no step and no evaluation"));
  CHECK(cluster.read("asked").empty());
}

TEST_CASE("the Slurm script requeues a job that lost a rank, until three have got no further") {
  const Cluster cluster;
  const std::string killing = R"sh(#!/bin/bash
while [[ $1 == --* ]]; do shift; done
"$@" >progress &
until grep -q "^step" progress || ! kill -0 $!; do sleep 0.02; done
kill -KILL $!
wait $!
)sh";
  const auto is_requeued = [&] {
    cluster.write("bin/srun", killing);
    cluster.write("progress", "");
    const int status = cluster.job("out train.steps=1000000 output.checkpoint_every=1000000");
    CHECK((status == 0) == !cluster.read("asked").empty());
    return status == 0;
  };
  CHECK(is_requeued());
  CHECK(is_requeued());
  CHECK(!is_requeued());
  CHECK_THAT(cluster.read("log"), ContainsSubstring("three jobs have failed"));
  cluster.succeed("train deck.yaml output.dir=out train.stop_after=1");
  CHECK(is_requeued());

  cluster.write("bin/srun", "#!/bin/sh\necho failed >out/status\nexit 1\n");
  CHECK(cluster.job("out") == 1);
  CHECK(cluster.read("asked").empty());
}

TEST_CASE("the Slurm script takes no override for its folder") {
  const Cluster cluster;
  CHECK(cluster.job("train.steps=1") == 2);
  CHECK_THAT(cluster.read("log"), ContainsSubstring("usage"));
}

}  // namespace
}  // namespace sheaf::test
