#include "families/common_keys.hpp"

namespace sheaf {
namespace {

SigmoidRouting read_routing(ConfigReader& config, const MoeSpec& moe) {
  const auto count = integer(1, SigmoidRouting::max_groups);
  const SigmoidRouting routing{config.get("n_group", count, "Groups of consecutive experts."),
                               config.get("topk_group", count, "Groups among which a token chooses."),
                               static_cast<float>(config.get("routed_scaling_factor", number(Bound::open, 0),
                                                             "Multiplies the routed experts' weights."))};
  const Index size = moe.experts / routing.groups;
  if (size < 2 || moe.experts % routing.groups != 0) {
    config.reject("n_group", "n_routed_experts, {}, is not n_group, {}, equal groups of two or more",
                  moe.experts, routing.groups);
  }
  if (routing.kept_groups > routing.groups)
    config.reject("topk_group", "topk_group, {}, is above n_group, {}", routing.kept_groups, routing.groups);
  if (moe.top_k > routing.kept_groups * size) {
    config.reject("topk_group", "num_experts_per_tok, {}, is above the {} experts in topk_group groups",
                  moe.top_k, routing.kept_groups * size);
  }
  return routing;
}

}  // namespace

void read_sigmoid_experts(ConfigReader& config, ModelSpec& model) {
  MoeSpec moe{.experts = config.get("n_routed_experts", integer(1, max_experts), "Experts in a layer."),
              .width = config.get("moe_intermediate_size", integer(1, max_width), "An expert's width."),
              .shared_gate = false};
  moe.shared_width = moe.width * config.get("n_shared_experts", integer(1, 64),
                                            "The shared expert is as wide as so many routed ones.", "1");
  moe.renormalize =
      config.get("norm_topk_prob", boolean(), "Scale the chosen experts' weights to sum to 1.", "true") &&
      !(config.is_file() && config.is_null("norm_topk_prob"));
  moe = read_router(config, moe);
  if (moe.z_coefficient != 0) config.reject("router_z_loss_coef", "a sigmoid router has no z-loss");
  moe.sigmoid = read_routing(config, moe);
  moe.bias_rate = static_cast<float>(
      config
          .find("router_bias_rate", number(Bound::closed, 0),
                "How far a step moves a router's [balancing bias](training.md#routing-by-sigmoids).",
                "`0.001`, or `0` with `model.from`")
          .value_or(0.001));
  // A folder's biases move only on the deck's word: an export carries the rate of the run that made it.
  if (config.is_file() && !config.map.nearest("router_bias_rate").key.starts_with("model."))
    moe.bias_rate = 0;

  // transformers has one value for each of these, whatever the config says.
  config.keys.add_fixed("scoring_func", plain_text(), "sigmoid");
  config.keys.add_fixed("topk_method", plain_text(), "noaux_tc");
  config.keys.add_fixed("moe_layer_freq", integer(0), "1");

  const Index dense =
      config.get("first_k_dense_replace", integer(0), "The first layers, which have no experts.");
  for (Index layer = dense; layer < std::ssize(model.layers); ++layer) model.layers[layer][1] = moe;
  model.unused_layers = config.get("num_nextn_predict_layers", integer(0, max_count), "", "1");
}

TensorNames sigmoid_experts_names() {
  return {.renames = {{".shared_expert.", ".shared_experts."}},
          .expert_matrices = {"gate_proj.weight", "up_proj.weight", "down_proj.weight"},
          .exports_parts = true};
}

}  // namespace sheaf
