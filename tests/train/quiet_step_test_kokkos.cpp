#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "backend/registry.hpp"
#include "session.hpp"
#include "support/listener.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

bool heard(const char* kind) {
  return std::ranges::any_of(Listener::waits,
                             [&](const std::string& wait) { return wait.starts_with(kind); });
}

TEST_CASE("the listener hears an allocation, a fence and a read") {
  const Device& shared = device();
  const Listener listener;
  const Device::Block block = shared.allocate("Test::block", 4);
  shared.download(static_cast<const float*>(block.get()), 1);
  CHECK(heard("allocation"));
  CHECK(heard("fence"));
  CHECK(heard("copy"));
}

TEST_CASE("a warmed-up step allocates, fences and reads back nothing") {
  const std::string backend = GENERATE(from_range(backend_names()));
  const std::string precision = GENERATE("fp32", "bf16");
  const bool routed = GENERATE(true, false);
  const bool images = GENERATE(false, true);
  CAPTURE(backend, precision, routed, images);
  Session session(hybrid_deck(routed),
                  Overrides{"backend=" + backend, "precision=" + precision, "graphs=none",
                            "train.packs_per_step=2", "train.packs_per_pass=1"} +
                      (images ? encoder_keys() + synthetic_images(120) : Overrides{}),
                  images ? std::vector<Document>{} : learnable_documents(8, 120, 4));
  session.step({{0}, {1}}, 1e-3);
  if (images) session.step({{4, 5}, {2, 3}}, 1e-3);  // the encoder's products have the step's sizes
  const Batch other = session.batch({{2, 3}, {4, 5}});
  {
    const Listener listener;
    session.engine().submit(other, 1e-3);
  }
  CHECK(session.engine().collect().applied);
  CAPTURE(Listener::waits);
  CHECK(Listener::waits.empty());
  CHECK(Listener::kernels.contains("Sheaf::Adamw::update"));
  for (const std::string& label : Listener::kernels) {
    INFO(label);
    CHECK((label.starts_with("Sheaf::") || label.starts_with("KokkosBlas::")));
  }
}

}  // namespace
}  // namespace sheaf::test
