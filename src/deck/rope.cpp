#include "deck/rope.hpp"

#include <cmath>
#include <numbers>

namespace sheaf {
namespace {

using enum Bound;

void declare_map(KeyTable& keys, const std::string& map, RopeParameters& rope, bool documented) {
  const auto add = [&](const char* name, auto& target, const auto& type, const char* otherwise,
                       const char* help) {
    keys.add_optional(dotted_key(map, name), target, type, otherwise, documented ? help : "");
  };
  const auto type = enumeration<RopeType>({"default", "linear", "llama3"});
  add("rope_type", rope.type, type, "`default`", "How the frequencies are scaled.");
  add("type", rope.old_type, type, "", "");
  add("rope_theta", rope.theta, number(open, 0), "`model.rope_theta`", "The same key in its newer place.");
  add("partial_rotary_factor", rope.partial_factor, number(open, 0, 1, closed),
      "`model.partial_rotary_factor`", "The same key in its newer place.");
  add("factor", rope.factor, number(open, 0), "required for linear, llama3", "Divides the frequencies.");
  add("low_freq_factor", rope.low_frequency_factor, number(open, 0), "required for llama3",
      "Pairs with fewer turns in the original context are scaled in full.");
  add("high_freq_factor", rope.high_frequency_factor, number(open, 0), "required for llama3",
      "Pairs with more turns in the original context are not scaled.");
  add("original_max_position_embeddings", rope.original_positions, integer(1),
      "`model.max_position_embeddings`", "The original context of llama3.");
  // These matter only with images, and are read with the encoder's keys.
  keys.add_ignored(dotted_key(map, "mrope_section"));
  keys.add_ignored(dotted_key(map, "mrope_interleaved"));
}

double required(const std::optional<double>& value, const Value& map, const char* name) {
  if (!value) reject_value(map, "this RoPE type needs '{}'", name);
  return *value;
}

void scale_for_llama3(std::vector<float>& frequencies, const RopeParameters& rope, const Value& map,
                      double context) {
  const auto factor = static_cast<float>(required(rope.factor, map, "factor"));
  const double low = required(rope.low_frequency_factor, map, "low_freq_factor");
  const double high = required(rope.high_frequency_factor, map, "high_freq_factor");
  if (high <= low)
    reject_value(map.nearest("high_freq_factor"), "{} is not above low_freq_factor, {}", high, low);
  for (float& frequency : frequencies) {
    // PyTorch divides a number by a tensor through the reciprocal.
    const float wavelength = 1 / frequency * (2 * std::numbers::pi_v<float>);
    if (wavelength > static_cast<float>(context / low)) {
      frequency /= factor;
    } else if (wavelength >= static_cast<float>(context / high)) {
      const float turns = 1 / wavelength * static_cast<float>(context);
      const float blend = (turns - static_cast<float>(low)) / static_cast<float>(high - low);
      frequency = (1 - blend) * frequency / factor + blend * frequency;
    }
  }
}

}  // namespace

void declare_rope_maps(KeyTable& keys, RopeKeys& rope) {
  declare_map(keys, "rope_parameters", rope.parameters, true);
  declare_map(keys, "rope_scaling", rope.scaling, false);
}

std::vector<float> inverse_frequencies(const RopeKeys& rope, const Value& config, Index head_size,
                                       bool may_be_partial) {
  const bool is_old = rope.scaling != RopeParameters{};
  const RopeParameters& given = is_old ? rope.scaling : rope.parameters;
  const Value& map = config.nearest(is_old ? "rope_scaling" : "rope_parameters");
  if (given != rope.parameters && rope.parameters != RopeParameters{}) {
    reject_value(map, "this differs from rope_parameters, its newer name; keep one of them");
  }

  const double share = given.partial_factor.value_or(rope.partial_factor);
  const Value& share_value = (given.partial_factor ? map : config).nearest("partial_rotary_factor");
  if (share != 1 && !may_be_partial) reject_value(share_value, "this model type rotates whole heads");
  const auto rotated = static_cast<Index>(static_cast<double>(head_size) * share);
  if (rotated == 0)
    reject_value(share_value, "a share of {} rotates none of a head's {} values", share, head_size);
  if (round_up(rotated, 2) > head_size) {
    reject_value(config.nearest("head_dim"), "RoPE needs an even head size, not {}", head_size);
  }

  const double theta = static_cast<float>(given.theta.value_or(rope.theta));
  std::vector<float> frequencies;
  for (Index i = 0; i < rotated; i += 2) {
    const double exponent = static_cast<float>(i) / static_cast<float>(rotated);
    frequencies.push_back(1 / static_cast<float>(std::pow(theta, exponent)));
  }

  const RopeType type = given.type.value_or(given.old_type.value_or(RopeType::plain));
  if (type == RopeType::linear) {
    for (float& frequency : frequencies)
      frequency /= static_cast<float>(required(given.factor, map, "factor"));
  } else if (type == RopeType::llama3) {
    scale_for_llama3(frequencies, given, map,
                     static_cast<double>(given.original_positions.value_or(rope.positions)));
  } else if (given.factor.value_or(1) != 1) {
    reject_value(map.nearest("factor"), "this has no effect without a rope_type of linear or llama3");
  }
  return frequencies;
}

}  // namespace sheaf
