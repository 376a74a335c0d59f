// Qwen4, dense and with experts: Qwen3.5 with several residual streams and sparse attention. The one with
// experts also has n-gram tables.

#include <limits>

#include "core/random.hpp"
#include "families/common_keys.hpp"

namespace sheaf {
namespace {

constexpr const char* shared_defaults =
    "vocab_size: 248320, hidden_size: 2048, num_hidden_layers: 40, num_attention_heads: 16, "
    "num_key_value_heads: 2, head_dim: 256, partial_rotary_factor: 1, max_position_embeddings: 32768, ";

KeyIndex read_index(ConfigReader& config) {
  const auto count = integer(1, max_count);
  KeyIndex index{config.get("indexer_n_heads", count,
                            "Heads of the [index](training.md#qwen4) that picks a query's keys."),
                 config.get("indexer_head_dim", count, "An index head's size.", "256"),
                 config.get("indexer_compress_ratio", count, "Keys in a block.", "4")};
  const Index budget = config.get("indexer_budget", integer(1, max_width),
                                  "Keys that a query picks, in whole blocks.", "2048");
  if (budget % index.block != 0)
    config.reject("indexer_budget", "indexer_compress_ratio, {}, does not divide indexer_budget, {}",
                  index.block, budget);
  index.picks = budget / index.block;
  config.keys.add_fixed("indexer_kv_heads", count, "1");
  return index;
}

ModelSpec describe(ConfigReader& config, const BlockSpec& feed_forward) {
  const KeyIndex index = read_index(config);
  const std::string gate =
      config.get("output_gate_type", one_of({"silu", "sigmoid"}), "The gate on DeltaNet's output.", "silu");
  ModelSpec model = read_hybrid(config, {.output_gate = true, .qk_norm = true, .index = index}, feed_forward,
                                gate == "sigmoid");
  if (2 * std::ssize(model.inverse_frequencies) > index.head_size)
    config.reject("indexer_head_dim", "RoPE rotates {} values, and an index head has {}",
                  2 * model.inverse_frequencies.size(), index.head_size);
  model.streams = config.get("hc_count", integer(2, 64), "Residual streams.", "4");
  model.stream_rank =
      config.get("hc_lowrank", integer(1, max_width), "The bottleneck of the gates that read them.", "320");
  // Of the multi-token layer, which no run has, and of transformers' cache.
  for (const char* name : {"mtp", "number_of_conv_states"}) config.keys.add_ignored(name);
  model.mtp_layer.reset();
  return model;
}

Index prime_after(Index number) {
  for (Index next = std::max<Index>(number + 1, 2);; ++next) {
    Index divisor = 2;
    while (divisor * divisor <= next && next % divisor != 0) ++divisor;
    if (divisor * divisor > next) return next;
  }
}

/// Odd numbers whose products with a token fit 63 bits.
std::vector<Index> draw_multipliers(std::uint64_t state, Index count, Index vocabulary) {
  const Index bound = std::numeric_limits<Index>::max() / vocabulary / 2;
  std::vector<Index> multipliers(count);
  for (Index i = 0; i < count; ++i)
    multipliers[i] = 2 * static_cast<Index>(split_mix(state, i + 2) % bound) + 1;
  return multipliers;
}

void read_ngrams(ConfigReader& config, ModelSpec& model) {
  constexpr Index most_rows = std::numeric_limits<std::int32_t>::max();
  const auto listed =
      config.get("ple_layer_ids", list_of(integer(1, max_count)),
                 "The layers with an [n-gram table](training.md#qwen4), counted from 1.", "[]");
  const Index longest = config.get("ngram_size", integer(2, 8), "Tokens in the longest n-gram.", "3");
  const Index each = config.get("heads_per_ngram", integer(1, 64), "Hashes for each length from 2 on.", "8");
  const Index width = config
                          .find("ple_embed_dim", integer(1, max_width),
                                "Values that a token takes from a table; derived, it is the width.")
                          .value_or(model.hidden);
  const Index conv_width =
      config.get("ple_conv_kernel_size", integer(1, 64), "The width of the convolution after a table.", "4");
  Index prime = config.get("ngram_vocab_size_base", integer(1, most_rows),
                           "Each hash has a prime number of rows, from this on.", "20000000") -
                1;
  const Index multiple = config.get("make_ngram_vocab_size_divisible_by", integer(1, max_width),
                                    "A table's rows are padded to a multiple of this.", "128");
  const Index seed = config.get("seed", integer(0), "Of the hashes, and of nothing else.", "1234");
  config.keys.add_ignored("split_ngram_parts");

  for (Index number = 0; const Index id : std::set(listed.begin(), listed.end())) {
    const auto* mixer =
        id <= std::ssize(model.layers) ? std::get_if<DeltaSpec>(&model.layers[id - 1].front()) : nullptr;
    if (mixer == nullptr)
      config.reject("ple_layer_ids", "layer {}, counted from 1, is not a linear_attention layer", id);
    if (!model.end_token)
      config.reject("ple_layer_ids", "an n-gram table needs an eos_token_id within the vocabulary");
    const Index heads = (longest - 1) * each;
    if (width % heads != 0)
      config.reject("ple_embed_dim", "the {} hashes do not divide ple_embed_dim, {}", heads, width);
    NgramSpec table{.mixer = *mixer,
                    .streams = model.streams,
                    .multipliers = draw_multipliers(static_cast<std::uint64_t>(seed) + 10007 * number,
                                                    longest, model.vocabulary),
                    .end_token = *model.end_token,
                    .head_size = width / heads,
                    .conv_width = conv_width,
                    .first_head = number++ * heads};
    const std::string prefix = fmt::format("model.layers.{}.ple.ple_embedding.", id - 1);
    model.constants[prefix + "layer_multipliers"] = table.multipliers;
    for (Index head = 0; head < heads; ++head) {
      prime = prime_after(prime);
      table.heads.push_back({2 + head / each, table.table_rows, prime});
      model.constants[prefix + "ngram_heads_offsets"].push_back(table.table_rows);
      model.constants[prefix + "ngram_heads_vocab_sizes"].push_back(prime);
      table.table_rows += prime;
    }
    table.table_rows = round_up(table.table_rows, multiple);
    if (table.table_rows > most_rows)
      config.reject("ngram_vocab_size_base", "a table would have {} rows, and the limit is {}",
                    table.table_rows, most_rows);
    model.layers[id - 1].front() = table;
  }
}

ModelSpec describe_with_experts(ConfigReader& config) {
  MoeSpec moe = read_hybrid_experts(config);
  moe.renormalize =
      config.get("norm_topk_prob", boolean(), "Scale the chosen experts' weights to sum to 1.", "true");
  ModelSpec model = describe(config, moe);
  read_ngrams(config, model);
  return model;
}

/// The mixers of the streams stand where other models have their norms.
TensorNames names(std::vector<std::string> expert_matrices = {}) {
  return {.renames = {{".input_layernorm.", ".attn_hyper_connection."},
                      {".post_attention_layernorm.", ".mlp_hyper_connection."},
                      {"model.norm.", "model.hyper_connection_mixer."}},
          .expert_matrices = std::move(expert_matrices),
          .nested_root = "model.language_model."};
}

}  // namespace

Family qwen4_family() {
  return {.model_type = "qwen4",
          .text_type = "qwen4_text",
          .architecture = "Qwen4",
          .defaults = std::string(shared_defaults) + "intermediate_size: 12288, indexer_n_heads: 16",
          .describe = [](ConfigReader& config) { return describe(config, read_mlp(config)); },
          .names = names()};
}

Family qwen4_moe_family() {
  return {
      .model_type = "qwen4_moe",
      .text_type = "qwen4_moe_text",
      .architecture = "Qwen4Moe",
      .defaults = std::string(shared_defaults) +
                  "num_experts: 512, num_experts_per_tok: 10, moe_intermediate_size: 512, indexer_n_heads: 4",
      .key_aliases = {{"num_experts", "num_local_experts"}},
      .describe = describe_with_experts,
      .names = names({"gate_proj.weight", "up_proj.weight", "down_proj.weight"})};
}

}  // namespace sheaf
