#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <set>

#include "backend/registry.hpp"
#include "check/self_test.hpp"
#include "check/suite.hpp"
#include "faulty_backend.hpp"
#include "portable/mx_emulation.hpp"

namespace sheaf::test {
namespace {

using Catch::Matchers::ContainsSubstring;

std::vector<check::Finding> findings_of(Backend& backend) {
  std::vector<check::Finding> findings;
  check::run_suite(backend, *make_backend("portable", device()),
                   [&](const check::Finding& finding) { findings.push_back(finding); });
  return findings;
}

std::unique_ptr<Backend> self_tested(std::unique_ptr<Backend> fast) {
  return check::with_self_test(std::move(fast), make_backend("portable", device()));
}

constexpr AttentionShape attention{DType::bf16, 2, 1, 16, true, 8192, 8192, 32, 32, 8192};
constexpr ExpertsShape experts{DType::bf16, 256, 8, 2048, 512, 8192};

}  // namespace

TEST_CASE("this machine's fast backend passes the check of every operation") {
  std::set<std::string> checked;
  for (const check::Finding& finding : findings_of(*make_backend("auto", device()))) {
    INFO(check::table_row(finding));
    CHECK_FALSE(finding.missed());
    if (finding.verdict && finding.precision == "bf16") checked.insert(finding.operation);
  }
  CHECK(checked == std::set<std::string>{"attention", "delta mixer", "experts", "head", "products"});
}

TEST_CASE("the check blames the operations that are wrong, and goes on after one that throws") {
  FaultyBackend backend(Fault::throws, Fault::inexact);
  int misses = 0;
  for (const check::Finding& finding : findings_of(backend)) {
    const char* expected = finding.operation == "attention" ? "MISS    faulty: no kernel"
                           : finding.operation == "experts" ? "MISS    faulty: d_down is wrong"
                                                            : " ok  ";
    CHECK_THAT(check::table_row(finding), ContainsSubstring(expected));
    misses += finding.missed() ? 1 : 0;
  }
  CHECK(misses == 24);
}

TEST_CASE("a backend that does without a path after its self-test misses the check") {
  struct Lame final : PortableBackend {
    using PortableBackend::PortableBackend;
    Hardware hardware() const override { return {.name = "a GPU without graphs", .failed_self_test = true}; }
  } backend(device());
  const auto stop = [](const check::Finding& finding) {
    throw std::runtime_error(check::table_row(finding));
  };
  CHECK_THROWS_WITH(check::run_suite(backend, backend, stop),
                    ContainsSubstring("MISS    portable: a GPU without graphs"));
}

TEST_CASE("a graph that replays nothing is a miss") {
  struct Idle final : Graph {
    void replay() override {}
  };
  struct Forgetful final : PortableBackend {
    using PortableBackend::PortableBackend;
    bool can_capture() const override { return true; }
    std::unique_ptr<Graph> capture(const std::function<void()>&) override { return std::make_unique<Idle>(); }
  } backend(device());
  struct WritesOne {
    WritesOne(const Device&, float& output, int) : result(output) {}
    void load(int) const {}
    void clear() const { result = 0; }
    void enqueue() const { result = 1; }
    std::vector<check::Tensor> tensors() const { return {{"out", {result}}}; }
    float& result;
  };
  float result = 0;
  CHECK(check::hold<WritesOne>(backend, result, 0, {{"out", {1}}}, 0).fault == "out differs in a graph");
}

TEST_CASE("a path that fails its self-test gives way to the tested one, with the reason") {
  const auto [fault, reason] =
      GENERATE(table<Fault, std::string>({{Fault::inexact, "d_down is wrong"},
                                          {Fault::unrepeatable, "d_down does not repeat"},
                                          {Fault::overwrites, "d_gate_up is wrong when gradients accumulate"},
                                          {Fault::throws, "no kernel"}}));
  const Offer<Experts> offer =
      self_tested(std::make_unique<FaultyBackend>(Fault::none, fault))->experts(experts);
  CHECK(offer.operation->name() == "portable");
  CHECK(offer.reason == "faulty failed its self-test: " + reason);
}

TEST_CASE("a vendor's paths are tried on every operation") {
  const auto plain = make_backend("portable", device());
  FaultyBackend of_attention(Fault::inexact, Fault::none);
  FaultyBackend of_experts(Fault::none, Fault::throws);
  CHECK(check::fault_of_operations(*make_backend("portable", device()), *plain).empty());
  CHECK(check::fault_of_operations(of_attention, *plain) == "d_v is wrong");
  CHECK(check::fault_of_operations(of_experts, *plain) == "no kernel");
}

TEST_CASE("MXFP8 passes its self-test, unless the products read the scales in another layout") {
  struct Library final : PortableBackend {
    mx::Multiplier products = emulate_mx(*this, tile_math(DType::bf16));

    explicit Library(bool misreads) : PortableBackend(test::device()) {
      products.name = "library";
      products.multiply = [=, right = products.multiply](const mx::Gemm& product, void* scratch) {
        const Index half = product.b.size() / mx::block / 2;
        if (misreads) test::device().copy(product.b.scales, product.b.scales + half, half);
        right(product, scratch);
      };
    }

    Offer<Fp8Linear> fp8_linear(const LinearShape& shape) override {
      return mx::make_linear(device(), products, shape);
    }

    Offer<Experts> experts(const ExpertsShape& shape) override {
      return mx::make_experts(device(), products, shape);
    }
  };
  const bool misreads = GENERATE(false, true);
  const auto backend = self_tested(std::make_unique<Library>(misreads));
  ExpertsShape in_fp8 = experts;
  in_fp8.fp8 = true;
  const auto check = [&](const auto& offer) {
    CHECK(offer.operation->name() == (misreads ? "portable (MXFP8, emulated)" : "library"));
    CHECK(offer.reason == (misreads ? "library failed its self-test: out is wrong" : ""));
  };
  check(backend->fp8_linear({2048, 4096, 8192}));
  check(backend->experts(in_fp8));
}

TEST_CASE("a path that passes its self-test is taken, and is tried only once") {
  auto owned = std::make_unique<FaultyBackend>(Fault::inexact, Fault::none);
  const FaultyBackend& fast = *owned;
  const auto backend = self_tested(std::move(owned));
  CHECK(backend->attention(attention).reason == "faulty failed its self-test: d_v is wrong");
  const Offer<Experts> offer = backend->experts(experts);
  CHECK((offer.operation->name() == "faulty" && offer.reason.empty()));

  const int calls = fast.calls;
  CHECK(backend->attention(attention).operation->name() == "portable");
  CHECK(backend->experts(experts).operation->name() == "faulty");
  CHECK(fast.calls == calls);
}

}  // namespace sheaf::test
