// Holds every backend to what transformers computes for the fixtures.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "backend/registry.hpp"
#include "checkpoint/weight_folder.hpp"
#include "families/family.hpp"
#include "session.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

const std::vector<std::vector<Index>> one_pack{{0, 1, 2, 3, 4}};

class Expected {
 public:
  /// `folder` has the expected values, if the model's has not.
  Expected(const std::string& model, const std::string& precision, const std::filesystem::path& folder = {})
      : folder_(folder.empty() ? fixture(model) : folder),
        tensors_(open_safetensors(folder_ / "expected.safetensors")),
        names_(
            family_of(nlohmann::json::parse(std::ifstream(fixture(model) / "config.json")).at("model_type"))
                .names),
        is_bf16_(precision == "bf16") {
    if (is_bf16_)
      bf16_errors_ = nlohmann::json::parse(std::ifstream(folder_ / "expected.json")).at("bf16_error");
  }

  /// fp32 within 1e-4; bf16 within twice the error of transformers in bf16.
  void check(const std::string& name, std::vector<float> values) const {
    const StoredTensor& stored = tensors_.at(name);
    std::vector<float> expected(
        std::accumulate(stored.shape.begin(), stored.shape.end(), Index{1}, std::multiplies<>()));
    stored.read(0, expected);
    if (name == "token_losses") values.resize(expected.size());
    const double floor = expected.size() < 8 ? 0x1p-9 : 0;  // one rounding, where too few values average it
    INFO(name);
    CHECK(relative_error(values, expected) <= (is_bf16_ ? 2 * std::max(bf16_error(name), floor) : 1e-4));
  }

  /// Every stored entry whose name starts with `prefix`. Returns their number.
  Index check_all(const std::string& prefix, const Tensors& values) const {
    Index count = 0;
    for (const auto& [name, stored] : tensors_) {
      if (!name.starts_with(prefix)) continue;
      check(name, values.at(names_.own(name.substr(prefix.size()))));
      ++count;
    }
    return count;
  }

 private:
  /// The error of a mean or a norm can be near zero by luck, so that of the values behind it is its floor.
  double bf16_error(const std::string& name) const {
    const auto error = [&](const std::string& entry) { return bf16_errors_.at(entry).get<double>(); };
    if (name.starts_with("loss") || name.ends_with("/value"))
      return std::max(error(name), error("token_losses"));
    if (name != "grad_norms") return error(name);
    double least = INFINITY;
    for (const auto& [entry, stored] : tensors_)
      least = entry.starts_with("grad/") ? std::min(least, error(entry)) : least;
    return std::max(error(name), least);
  }

  std::filesystem::path folder_;
  std::map<std::string, StoredTensor> tensors_;
  const TensorNames& names_;
  nlohmann::json bf16_errors_;
  bool is_bf16_;
};

std::vector<float> column(const std::vector<StepMetrics>& steps, double StepMetrics::* field) {
  std::vector<float> values;
  values.reserve(steps.size());
  for (const StepMetrics& step : steps) values.push_back(static_cast<float>(step.*field));
  return values;
}

void check_three_steps(const std::string& model, const std::string& backend, const std::string& precision,
                       const std::filesystem::path& adapter = {}) {
  CAPTURE(model, backend, precision);
  const Expected expected(model, precision, adapter);
  Overrides overrides{"backend=" + backend, "precision=" + precision};
  if (!adapter.empty())
    overrides = overrides + Overrides{"lora.from=" + adapter.string(), "optimizer.eps=1e-2"};

  Session first(fixture_deck(model), overrides);
  first.poison();
  const StepResult result = first.step(one_pack);
  expected.check("loss", {static_cast<float>(result.loss_sum / static_cast<double>(result.targets))});
  expected.check("token_losses", first.engine().token_losses());
  const auto parameters =
      std::ranges::count_if(first.engine().rank().model.parameters.all(), &Parameter::trainable);
  CHECK(expected.check_all("grad/", first.gradients()) >= parameters);

  Session trained(fixture_deck(model), overrides);
  const std::vector<StepMetrics> steps = trained.run();
  expected.check("losses", column(steps, &StepMetrics::loss));
  expected.check("grad_norms", column(steps, &StepMetrics::grad_norm));
  CHECK(expected.check_all("weight/", trained.weights()) >= parameters);
}

TEST_CASE("loss, gradients and three AdamW steps match transformers") {
  const std::string model =
      GENERATE("qwen3_5_moe", "qwen3_5", "qwen3", "qwen3_moe", "llama", "qwen2", "granitemoe", "mixtral",
               "glm4_moe", "deepseek_v3", "moonlight", "sliding", "mistral", "gpt_oss", "qwen4", "qwen4_moe");
  const std::string backend = GENERATE(from_range(backend_names()));
  check_three_steps(model, backend, GENERATE("fp32", "bf16"));
}

TEST_CASE("with images, loss, gradients and three AdamW steps match transformers") {
  const std::string model = GENERATE("qwen3_5_vl", "qwen4_vl");
  const std::string backend = GENERATE(from_range(backend_names()));
  check_three_steps(model, backend, GENERATE("fp32", "bf16"));
}

TEST_CASE("an adapter's loss, gradients and three AdamW steps match peft") {
  const std::string model = GENERATE("qwen2", "llama", "qwen3_5_moe", "qwen3_5_vl", "qwen3_moe", "granitemoe",
                                     "mixtral", "deepseek_v3", "gpt_oss", "qwen4_moe");
  const std::string backend = GENERATE(from_range(backend_names()));
  check_three_steps(model, backend, GENERATE("fp32", "bf16"),
                    source_dir() / "tests/fixtures/adapters" / model);
}

TEST_CASE("three Muon steps match torch's") {
  const std::string model = GENERATE("llama", "qwen3_5_vl");
  const std::string backend = GENERATE(from_range(backend_names()));
  const std::string precision = GENERATE("fp32", "bf16");
  CAPTURE(model, backend, precision);
  const Expected expected(model, precision, source_dir() / "tests/fixtures/muon" / model);
  Session session(fixture_deck(model),
                  {"backend=" + backend, "precision=" + precision, "optimizer.name=muon"});
  session.poison();
  expected.check("losses", column(session.run(), &StepMetrics::loss));
  CHECK(expected.check_all("weight/", session.weights()) > 20);
}

TEST_CASE("multi-token prediction matches transformers' layer under autograd") {
  const std::string model = GENERATE("mtp_moe", "mtp_tied");
  const std::string backend = GENERATE(from_range(backend_names()));
  const auto packs = GENERATE(one_pack, std::vector<std::vector<Index>>{{0, 1}, {2}, {3, 4}});
  const std::string precision = GENERATE("fp32", "bf16");
  CAPTURE(model, backend, packs, precision);
  const Expected expected(model, precision);
  Session session(fixture_deck(model),
                  {"backend=" + backend, "precision=" + precision, "train.mtp_weight=0.3",
                   "train.packs_per_step=3", "train.packs_per_pass=1"});
  session.poison();
  const StepResult result = session.step(packs);
  expected.check("loss", {static_cast<float>(result.loss_sum / static_cast<double>(result.targets))});
  expected.check("mtp_loss",
                 {static_cast<float>(result.mtp_loss_sum / static_cast<double>(result.mtp_targets))});
  const auto parameters = std::ssize(session.engine().rank().model.parameters.all());
  CHECK(expected.check_all("grad/", session.gradients()) >= parameters);
}

TEST_CASE("two-ahead targets stay inside their padded documents, and their loss is reported apart") {
  const std::vector<Document> documents{{11, 12, 13}, {21, 22, 23, 24, 25}};
  const Overrides packing{"packing.token_budget=12", "packing.alignment=4"};
  Session session(hybrid_deck(), packing + Overrides{"train.mtp_weight=0.1"}, documents);
  Batch batch = session.batch({{0, 1}});
  const auto targets = batch.microbatches.at(0).array(
      HostMicrobatch::first_shifted(session.engine().rank().shape.microbatch) + HostMicrobatch::targets);
  CHECK(Document(targets.begin(), targets.end()) == Document{13, -1, -1, -1, 23, 24, 25, -1, -1, -1, -1, -1});
  CHECK((batch.own_mtp_targets == 4 && batch.own_targets == 6));

  const std::vector<StepMetrics> steps = session.run();
  const StepMetrics plain = Session(hybrid_deck(), packing, documents).run().front();
  CHECK(steps.front().loss == plain.loss);
  CHECK(steps.back().mtp_loss.value() < steps.front().mtp_loss.value());
  CHECK(nlohmann::json::parse(to_json(steps.front())).at("mtp_loss") == steps.front().mtp_loss.value());
  CHECK(!plain.mtp_loss);
}

TEST_CASE("the router losses match their formulas under autograd") {
  const std::string model = GENERATE("qwen3_5_moe", "qwen3_moe", "granitemoe", "glm4_moe");
  const std::string backend = GENERATE(from_range(backend_names()));
  const std::string precision = GENERATE("fp32", "bf16");
  const std::string loss = GENERATE("aux_loss", "seq_aux_loss", "z_loss");
  CAPTURE(model, backend, precision, loss);
  if (model == "glm4_moe" && loss == "z_loss") return;  // a sigmoid router has none
  const Overrides keys = loss == "z_loss"
                             ? Overrides{"model.router_z_loss_coef=1"}
                             : Overrides{"model.router_aux_loss_coef=1", "model.router_balance_loss=" + loss};
  Session session(fixture_deck(model), keys + Overrides{"backend=" + backend, "precision=" + precision});
  const Expected expected(model, precision);
  expected.check(loss + "/value", {static_cast<float>(session.step(one_pack).router_loss)});
  CHECK(expected.check_all(loss + "/grad/", session.gradients()) > 3);
}

}  // namespace
}  // namespace sheaf::test
