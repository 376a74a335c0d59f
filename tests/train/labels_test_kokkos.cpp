#include <Kokkos_Core.hpp>
#include <catch2/catch_test_macros.hpp>
#include <set>

#include "session.hpp"

namespace sheaf::test {
namespace {

namespace tools = Kokkos::Tools::Experimental;

/// Each kernel of a step, after the regions around it, as in "Step::train > Pass0::forward > ...".
std::set<std::string> kernel_paths(Session& session, const Batch& batch) {
  static std::vector<std::string> open;
  static std::set<std::string> paths;
  paths.clear();
  tools::set_push_region_callback([](const char* label) { open.emplace_back(label); });
  tools::set_pop_region_callback([] { open.pop_back(); });
  tools::set_begin_parallel_for_callback([](const char* label, std::uint32_t, std::uint64_t*) {
    std::string path;
    for (const std::string& region : open) path += region + " > ";
    paths.insert(path + label);
  });
  session.engine().submit(batch, 1e-3);
  tools::set_callbacks({});
  session.engine().collect();
  CHECK(open.empty());
  return paths;
}

TEST_CASE("Kokkos Tools see each kernel within its step, pass, layer and part") {
  Session session(hybrid_deck(),
                  {"backend=portable", "graphs=none", "train.packs_per_step=2", "train.packs_per_pass=1"},
                  learnable_documents(2, 60, 4));
  const std::set<std::string> paths = kernel_paths(session, session.batch({{0}, {1}}));
  CAPTURE(paths);
  const auto has = [&](const std::string& start) {
    return std::ranges::any_of(paths, [&](const std::string& path) { return path.starts_with(start); });
  };
  const auto& layers = session.engine().deck().model.layers;
  for (const std::string pass : {"Pass0", "Pass1"}) {
    for (const std::string way : {"::forward > Sheaf::", "::backward > Sheaf::"}) {
      const std::string in_pass = "Sheaf::Step::train > Sheaf::" + (pass + way);
      CHECK(has(in_pass + "Part::embedding > "));
      for (std::size_t layer = 0; layer < layers.size(); ++layer) {
        const std::string part = in_pass + "Layer" + std::to_string(layer).append(way) + "Part::";
        CAPTURE(part);
        CHECK(has(part + "attention > ") == std::holds_alternative<AttentionSpec>(layers[layer][0]));
        CHECK(has(part + "delta > ") == std::holds_alternative<DeltaSpec>(layers[layer][0]));
        for (const char* name : {"norms > ", "routing > ", "experts > "}) CHECK(has(part + name));
        if (Device::is_host()) CHECK(has(part + "products > "));  // a GPU's are its vendor's BLAS
      }
    }
  }
  CHECK(has("Sheaf::Step::train > Sheaf::Pass0::backward > Sheaf::Part::head > "));
  CHECK(has("Sheaf::Step::train > Sheaf::Step::update > Sheaf::Part::optimizer > Sheaf::Adamw::update"));
  for (const std::string& path : paths) CHECK(path.starts_with("Sheaf::Step::train > "));
}

}  // namespace
}  // namespace sheaf::test
