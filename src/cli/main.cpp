#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "backend/registry.hpp"
#include "cli/command.hpp"
#include "core/error.hpp"
#include "report/text.hpp"

namespace sheaf {
namespace {

constexpr int failure_status = 1;
constexpr int bad_input_status = 2;

/// Only rank 0 prints. It flushes each line, so that a batch job's log is current.
Log lines_to(std::FILE* stream, const World& world) {
  if (world.rank() != 0) return [](std::string_view) {};
  return [stream](std::string_view line) {
    fmt::print(stream, "{}\n", line);
    if (std::fflush(stream) != 0) fail("cannot write the output: {}", std::generic_category().message(errno));
  };
}

/// Any line may quote a record or a file's name, which must not act as a terminal's commands.
Log escaping(const Log& log) {
  return [log](std::string_view text) { log(printable_lines(text)); };
}

/// Unlike `fmt::print`, it does not throw if nobody reads any more.
void print_error(std::string_view message) {
  const std::string line = fmt::format("sheaf: error: {}\n", printable_lines(message));
  std::fwrite(line.data(), 1, line.size(), stderr);
}

/// Prints an error once, however many ranks meet it, and ends all ranks. Returns the status if there is one
/// rank.
int end_with_error(Job* job, std::string_view message, int status) {
  if (job == nullptr || job->size() == 1) {
    print_error(message);
    return status;
  }
  job->claim_failure();
  print_error(fmt::format("rank {}: {}", job->rank(), message));
  job->abort(status);
  return status;
}

void run(const Shell& shell, int argc, char** argv) {
  const std::vector<Command> commands{train_command(), eval_command(),  generate_command(), plan_command(),
                                      bench_command(), check_command(), export_command()};
  const Command* command = parse_arguments(commands, argc, argv, shell.out);
  if (command == nullptr) return;
  if (const std::string warning = shell.job.warning(); !warning.empty()) shell.err("warning: " + warning);
  command->run(shell);
}

}  // namespace
}  // namespace sheaf

int main(int argc, char** argv) {
  using namespace sheaf;
  const auto started = std::chrono::steady_clock::now();
  std::unique_ptr<Job> job;
  // The watchdog runs from inside make_world until inside the job's destructor.
  static std::atomic<Job*> to_end = nullptr;
  try {
    job = make_world(ParallelKeys().timeout, [](const std::string& message) {
      std::_Exit(end_with_error(to_end, message, failure_status));
    });
    to_end = job.get();
    const Log out = lines_to(stdout, *job);
    const Log text = ::isatty(STDOUT_FILENO) != 0 ? escaping(out) : out;
    run({*job, escaping(out), escaping(lines_to(stderr, *job)), text, started}, argc, argv);
    return 0;
  } catch (const InputError& error) {
    return end_with_error(job.get(), error.what(), bad_input_status);
  } catch (const std::exception& error) {
    return end_with_error(job.get(), error.what(), failure_status);
  }
}
