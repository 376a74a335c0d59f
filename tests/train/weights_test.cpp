#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sheaf/error.hpp>

#include "session.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::MessageMatches;

TEST_CASE("a tensor that does not match config.json is an error that names it") {
  const auto [model, patch, message] = GENERATE(table<std::string, std::string, std::string>({
      {"llama", R"({"num_hidden_layers": 9})", ".input_layernorm.weight is missing"},
      {"llama", R"({"num_hidden_layers": 1})", "tensor model.layers.1.input_layernorm.weight (and"},
      {"llama", R"({"intermediate_size": 999})", "tensor model.layers.0.mlp.gate_proj.weight has shape"},
      {"llama", R"({"tie_word_embeddings": true})", "tensor lm_head.weight differs from the embedding"},
      {"qwen3_5", R"({"tie_word_embeddings": false, "text_config": {"tie_word_embeddings": false}})",
       "tensor lm_head.weight is missing"},
      {"qwen3_5", R"({"text_config": {"linear_conv_kernel_dim": 3}})",
       "tensor model.language_model.layers.0.linear_attn.conv1d.weight has shape"},
      {"qwen3_moe", R"({"moe_intermediate_size": 8})", ".mlp.experts."},
      {"qwen3_5_moe", R"({"moe_intermediate_size": 8})", ".mlp.experts."},
  }));
  CAPTURE(model, patch);
  device();
  const TempDir folder;
  std::filesystem::copy(fixture(model), folder / "model");
  nlohmann::json config = nlohmann::json::parse(std::ifstream(fixture(model) / "config.json"));
  config.merge_patch(nlohmann::json::parse(patch));
  folder.write("model/config.json", config.dump());
  CHECK_THROWS_MATCHES(Session(fixture_deck(model), {"model.from=" + (folder / "model").string()}),
                       InputError, MessageMatches(ContainsSubstring(message)));
}

TEST_CASE("fresh weights depend on the seed, and not on the precision") {
  const auto weights = [](const std::string& precision, const std::string& seed) {
    return Session(hybrid_deck(), {"precision=" + precision, "train.seed=" + seed}, {{1, 2}}).weights();
  };
  const Tensors first = weights("fp32", "0");
  check_same_bits(weights("bf16", "0"), first);
  const std::vector<float>& head = first.at("lm_head.weight");
  // Two independent draws differ by √2 times their size.
  CHECK(relative_error(weights("fp32", "1").at("lm_head.weight"), head) > 1.3);
  CHECK(relative_error(first.at("model.embed_tokens.weight"), head) > 1.3);
  const double deviation = relative_error(head, std::vector<float>(head.size()), std::sqrt(head.size()));
  CHECK(std::abs(deviation - 0.02) < 5e-4);
}

}  // namespace
}  // namespace sheaf::test
