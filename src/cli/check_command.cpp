#include "backend/registry.hpp"
#include "check/suite.hpp"
#include "cli/command.hpp"
#include "core/error.hpp"

namespace sheaf {
namespace {

void run_check(const Shell& shell, const std::string& backend_name) {
  require_hardware();
  const Device device;
  const std::unique_ptr<Backend> backend = make_backend(backend_name, device);
  const std::unique_ptr<Backend> portable = make_backend("portable", device);
  shell.out(fmt::format("{} on {}, against portable in fp32\n", backend->name(), backend->hardware().name));
  shell.out(check::table_heading());
  int checks = 0;
  int misses = 0;
  check::run_suite(*backend, *portable, [&](const check::Finding& finding) {
    shell.out(check::table_row(finding));
    checks += finding.verdict ? 1 : 0;
    misses += finding.missed() ? 1 : 0;
  });
  if (misses > 0) fail("{} of {} checks of the {} backend missed", misses, checks, backend->name());
  shell.out(fmt::format("\nAll {} checks hold: forward, backward, and bit for bit when repeated{}.", checks,
                        backend->can_capture() ? " or replayed from a graph" : ""));
}

}  // namespace

Command check_command() {
  const auto backend = std::make_shared<std::string>("auto");
  return {"check",
          "Hold every operation of this machine's fast backend against the portable one",
          {"", "--backend cpu"},
          {{"--backend", backend.get(), "The backend to check"}},
          [backend](const Shell& shell) { run_check(shell, *backend); }};
}

}  // namespace sheaf
