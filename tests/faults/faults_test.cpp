#include <fcntl.h>
#include <fmt/core.h>
#include <sys/wait.h>
#include <unistd.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstdlib>
#include <fstream>
#include <iterator>

#include "backend/registry.hpp"
#include "support/paths.hpp"

namespace sheaf::test {
namespace {

using Catch::Matchers::ContainsSubstring;

constexpr int hung = 124;  // as `timeout` exits

struct Ending {
  int status = 0;
  std::string output;

  int count(std::string_view text) const {
    int found = 0;
    for (auto at = output.find(text); at != std::string::npos; at = output.find(text, at + 1)) ++found;
    return found;
  }
};

/// Runs a shell command in `folder`, with the build's programs on the path.
Ending run(const std::string& command, const TempDir& folder = {}) {
  const int status =
      std::system(fmt::format("cd '{}' && PATH='{}':$PATH timeout 40 {} >output 2>&1 </dev/null",
                              folder.path().string(), program().parent_path().string(), command)
                      .c_str());
  std::ifstream output(folder / "output");
  Ending ending{WEXITSTATUS(status), {std::istreambuf_iterator<char>(output), {}}};
  UNSCOPED_INFO(ending.output);
  REQUIRE(ending.status != hung);
  return ending;
}

constexpr const char* deck = R"(
model: {model_type: llama, vocab_size: 64, hidden_size: 32, intermediate_size: 32, num_hidden_layers: 1,
        num_attention_heads: 1}
data: {synthetic: {mean: 8}}
packing: {token_budget: 32}
train: {steps: 1}
)";

void need_hardware() {
  if (const std::string missing = missing_hardware(); !missing.empty()) SKIP(missing);
}

Ending launch(const std::string& command, const TempDir& folder = {}) {
#ifndef SHEAF_WITH_MPI
  SKIP("this build has no MPI");
#endif
  need_hardware();
  return run("launch 3 " + command, folder);
}

/// One of tests/comm/fault_cases.cpp, which must end the job with one report.
void check_report(const std::string& fault, const Catch::Matchers::MatcherBase<std::string>& expected) {
  const Ending ending = launch(fmt::format("test_comm '{}'", fault));
  INFO(ending.output);
  CHECK(ending.status == 1);
  CHECK(ending.count("FAILED on rank") == 1);
  CHECK_THAT(ending.output, expected);
}

}  // namespace

TEST_CASE("an error on every rank is printed once") {
  for (const char* command : {"sheaf train absent.yaml", "sheaf train"}) {
    const Ending ending = launch(command);
    INFO(ending.output);
    CHECK(ending.status == 2);
    CHECK(ending.count("sheaf: error") == 1);
  }
}

TEST_CASE("an error on one rank ends all with its message") {
  const TempDir folder;
  folder.write("0.yaml", deck);
  folder.write("1.yaml", deck);
  folder.write("2.yaml", std::string(deck) + "misspelt: 1\n");
  const Ending ending = launch("sh -c 'exec sheaf train ${OMPI_COMM_WORLD_RANK:-$PMI_RANK}.yaml'", folder);
  INFO(ending.output);
  CHECK(ending.status == 2);
  CHECK(ending.count("sheaf: error") == 1);
  CHECK_THAT(ending.output, ContainsSubstring("rank 2: ") && ContainsSubstring("misspelt"));
}

TEST_CASE("parallel.timeout ends a run whose peer is blocked") {
  const TempDir folder;
  folder.write("0.yaml", deck);
  folder.write("2.yaml", deck);
  REQUIRE(run("mkfifo 1.yaml", folder).status == 0);
  const Ending ending =
      launch("sh -c 'exec sheaf train ${OMPI_COMM_WORLD_RANK:-$PMI_RANK}.yaml parallel.timeout=1'", folder);
  INFO(ending.output);
  CHECK(ending.status == 1);
  CHECK(ending.count("sheaf: error") == 1);
  CHECK_THAT(ending.output,
             ContainsSubstring("timed out after 1 s") && ContainsSubstring("rank 1 did not arrive"));
}

TEST_CASE("only rank 0 prints") {
  const Ending ending = launch("sheaf --help");
  CHECK(ending.status == 0);
  CHECK(ending.count("Examples:") == 1);
}

TEST_CASE("ranks that cannot reach each other refuse to run as duplicates") {
  const Ending ending =
      run("env SLURM_STEP_NUM_TASKS=4 OMPI_MCA_ess_singleton_isolated=1 OMPI_MCA_pml=ob1 "
          "OMPI_MCA_btl=self sheaf train deck.yaml");
  CHECK(ending.status == 2);
  CHECK_THAT(ending.output, ContainsSubstring("the launcher started 4 ranks"));
}

TEST_CASE("a command that is typed in the shell of srun --pty is one rank") {
  const int terminal = ::posix_openpt(O_RDWR | O_NOCTTY);
  if (terminal < 0 || ::grantpt(terminal) != 0 || ::unlockpt(terminal) != 0) SKIP("there is no terminal");
  const auto status_with = [&](const std::string& input) {
    return run(fmt::format("env SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=1 OMPI_MCA_ess_singleton_isolated=1 "
                           "OMPI_MCA_pml=ob1 OMPI_MCA_btl=self sh -c 'sheaf --version <{}'",
                           input))
        .status;
  };
  CHECK(status_with(::ptsname(terminal)) == 0);
  CHECK(status_with("/dev/null") == 2);  // a task of a step that was started there
  ::close(terminal);
}

TEST_CASE("a fault that the network reports ends the job long before the time-out") {
  check_report("network fault", ContainsSubstring("on rank 1") && ContainsSubstring("the link is down"));
}

TEST_CASE("check under a launcher tests and times the collectives") {
  const Ending ending = launch("sheaf check");
  INFO(ending.output);
  CHECK(ending.status == 0);
  CHECK(ending.count("GB/s") == 4);
  CHECK_THAT(ending.output, ContainsSubstring(Device::is_host() ? "transport: " : "transport: NET/Socket") &&
                                ContainsSubstring("hold on all 3 ranks"));
}

TEST_CASE("one rank never starts MPI") {
  need_hardware();
  const TempDir folder;
  folder.write("deck.yaml", deck);
  // Open MPI cannot start with this setting, and a batch script has Slurm's variable without a launcher.
  const Ending ending = run("env OMPI_MCA_pml=absent SLURM_NTASKS=4 sheaf train deck.yaml", folder);
  INFO(ending.output);
  CHECK(ending.status == 0);
}

TEST_CASE("ranks share the cores unless the user sets their threads") {
  if (!Device::is_host()) SKIP("the kernels run on a GPU");
  for (const char* setting : {"-u OMP_NUM_THREADS", "OMP_NUM_THREADS=5"}) {
    const Ending ending = launch(fmt::format("env {} test_comm threads", setting));
    INFO(ending.output);
    CHECK(ending.status == 0);
  }
}

TEST_CASE("a failed assertion on one rank fails a test program") {
  check_report("assertion", ContainsSubstring("on rank 1") && ContainsSubstring("1 == 41"));
}

TEST_CASE("a killed rank ends the job") {
  const Ending ending = launch("test_comm killed");
  CHECK(ending.status != 0);
}

TEST_CASE("a time-out names the stopped rank") {
  check_report("stopped", ContainsSubstring("in all_reduce; no answer from rank 1 "));
}

TEST_CASE("a time-out names the rank that never arrives") {
  check_report("endless loop", ContainsSubstring("in all_reduce; rank 1 did not arrive"));
  check_report("blocked start",
               ContainsSubstring("in the start of the run or of a step; rank 1 did not arrive"));
}

TEST_CASE("a time-out ends a deadlock") {
  check_report("deadlock", ContainsSubstring("in exchange; all ranks wait there"));
}

TEST_CASE("work at the start may outlast the time-out") {
  const Ending ending = launch("test_comm 'long start'");
  INFO(ending.output);
  CHECK(ending.status == 0);
}

}  // namespace sheaf::test
