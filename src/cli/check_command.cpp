#include <fmt/ranges.h>

#include "backend/registry.hpp"
#include "check/collectives.hpp"
#include "cli/command.hpp"
#include "core/error.hpp"
#include "io/host_name.hpp"

namespace sheaf {
namespace {

void run_check(const Shell& shell, const std::string& backend_name) {
  require_hardware();
  Job& job = shell.job;
  const Device device;
  const std::unique_ptr<Backend> backend = make_backend(backend_name, device);
  const std::unique_ptr<Backend> portable = make_backend("portable", device);
  shell.out(fmt::format("{} on {}, against portable in fp32\n", backend->name(), backend->hardware().name));
  shell.out(check::table_heading());
  int checks = 0;
  std::vector<std::string> misses;
  const auto report = [&](const check::Finding& finding) {
    shell.out(check::table_row(finding));
    checks += finding.verdict ? 1 : 0;
    if (finding.missed()) misses.push_back(check::table_row(finding));
  };
  if (job.size() > 1) {
    job.trace_transports();
    check::run_collectives(job, *backend, host_name(), report);
    shell.out(fmt::format("transport: {}", fmt::join(job.transports(), ", ")));
  }
  check::run_suite(*backend, *portable, report);
  // Every rank has checked its own device, and only rank 0 has printed.
  const std::string own =
      misses.empty() ? ""
                     : fmt::format("{} of {} checks of the {} backend missed on {}, first: {}", misses.size(),
                                   checks, backend->name(), host_name(), misses.front());
  job.gather_text({});
  if (!own.empty()) fail("{}", own);
  job.gather_text({});
  shell.out(fmt::format("\nAll {} checks hold{}: forward, backward, and bit for bit when repeated{}.", checks,
                        job.size() > 1 ? fmt::format(" on all {} ranks", job.size()) : "",
                        backend->can_capture() ? " or replayed from a graph" : ""));
}

}  // namespace

Command check_command() {
  const auto backend = std::make_shared<std::string>("auto");
  return {"check",
          "Hold the fast backend against the portable one; under a launcher, test and time the links too",
          {"", "--backend cpu"},
          {{"--backend", backend.get(), "The backend to check"}},
          [backend](const Shell& shell) { run_check(shell, *backend); }};
}

}  // namespace sheaf
