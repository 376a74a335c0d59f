#include <algorithm>
#include <cmath>
#include <numbers>

#include "families/common_keys.hpp"

namespace sheaf {
namespace {

using enum Bound;

enum class RopeType : std::uint8_t { plain, linear, llama3, yarn };

struct YarnParameters {
  std::optional<double> attention_factor;
  std::optional<double> beta_fast;
  std::optional<double> beta_slow;
  std::optional<double> mscale;
  std::optional<double> mscale_all_dim;
  std::optional<bool> truncate;

  bool operator==(const YarnParameters&) const = default;
};

/// The content of `rope_parameters`, or of `rope_scaling`, its older name.
struct RopeParameters {
  std::optional<RopeType> type;
  std::optional<RopeType> old_type;  ///< spelt `type`
  std::optional<double> theta;
  std::optional<double> partial_factor;
  std::optional<double> factor;
  std::optional<double> low_frequency_factor;
  std::optional<double> high_frequency_factor;
  std::optional<Index> original_positions;
  YarnParameters yarn;

  bool operator==(const RopeParameters&) const = default;
};

RopeParameters read_map(ConfigReader& config, const std::string& map, bool documented) {
  const auto find = [&](const char* name, const auto& type, const char* otherwise, const char* help) {
    return config.find(dotted_key(map, name), type, documented ? help : "", otherwise);
  };
  // These matter only with images, and are read with the encoder's keys.
  for (const char* name : {"mrope_section", "mrope_interleaved"})
    config.keys.add_ignored(dotted_key(map, name));
  const auto type = enumeration<RopeType>({"default", "linear", "llama3", "yarn"});
  return {find("rope_type", type, "`default`", "How the frequencies are scaled."),
          find("type", type, "", ""),
          find("rope_theta", number(open, 0), "`model.rope_theta`", "The same key in its newer place."),
          find("partial_rotary_factor", number(open, 0, 1, closed), "`model.partial_rotary_factor`",
               "The same key in its newer place."),
          find("factor", number(open, 0), "required for linear, llama3, yarn", "Divides the frequencies."),
          find("low_freq_factor", number(open, 0), "required for llama3",
               "Pairs with fewer turns in the original context are scaled in full."),
          find("high_freq_factor", number(open, 0), "required for llama3",
               "Pairs with more turns in the original context are not scaled."),
          find("original_max_position_embeddings", integer(1), "`model.max_position_embeddings`",
               "The original context of llama3 and yarn."),
          {find("attention_factor", number(open, 0), "1 + 0.1 ln `factor`",
                "YaRN's factor on the cosines and sines."),
           find("beta_fast", number(open, 0), "`32`",
                "YaRN does not scale pairs with more turns in the original context."),
           find("beta_slow", number(open, 0), "`1`", "YaRN scales pairs with fewer turns in full."),
           find("mscale", number(closed, 0), "none",
                "With `mscale_all_dim`, DeepSeek's way to give `attention_factor`."),
           find("mscale_all_dim", number(closed, 0), "none",
                "See `mscale`. It also scales latent attention's scores."),
           find("truncate", boolean(), "`true`", "YaRN's blend starts and ends at whole pairs.")}};
}

/// In config.json the newer place wins, as in transformers. In a deck the loser would be a lost override.
double newer_of(const ConfigReader& config, const char* name, double outer, std::optional<double> inner) {
  if (!config.is_file() && config.map.find(name) != nullptr && inner.value_or(outer) != outer)
    config.reject(name, "this disagrees with the {} inside the RoPE map; keep one of them", name);
  return inner.value_or(outer);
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

/// YaRN (Peng et al., arXiv:2309.00071). `powers` are the plain frequencies' reciprocals.
std::vector<float> yarn_frequencies(const std::vector<float>& powers, const YarnParameters& yarn,
                                    double factor, double theta, Index rotated, double context) {
  const auto pair_with = [&](double turns) {
    return static_cast<double>(rotated) * std::log(context / (turns * 2 * std::numbers::pi)) /
           (2 * std::log(theta));
  };
  double low = pair_with(yarn.beta_fast.value_or(32));
  double high = pair_with(yarn.beta_slow.value_or(1));
  const bool truncates = yarn.truncate.value_or(true);
  low = std::max(truncates ? std::floor(low) : low, 0.0);
  high = std::min(truncates ? std::ceil(high) : high, static_cast<double>(rotated - 1));
  if (low == high) high += 0.001;
  std::vector<float> frequencies;
  for (const float power : powers) {
    const float ramp =
        (static_cast<float>(frequencies.size()) - static_cast<float>(low)) / static_cast<float>(high - low);
    const float kept = 1 - std::clamp(ramp, 0.0F, 1.0F);
    frequencies.push_back(1 / (static_cast<float>(factor) * power) * (1 - kept) + 1 / power * kept);
  }
  return frequencies;
}

double magnitude(double factor, double weight) {
  return factor > 1 ? 0.1 * weight * std::log(factor) + 1 : 1;
}

double yarn_scale(const YarnParameters& yarn, double factor) {
  const auto scale = [&](double weight) { return magnitude(factor, weight); };
  const bool has_ratio = yarn.mscale.value_or(0) != 0 && yarn.mscale_all_dim.value_or(0) != 0;
  return yarn.attention_factor.value_or(has_ratio ? scale(*yarn.mscale) / scale(*yarn.mscale_all_dim)
                                                  : scale(1));
}

}  // namespace

float read_rope(ConfigReader& config, Index head_size, ModelSpec& model) {
  const double outer_theta = config.get("rope_theta", number(open, 0), "RoPE's base.", "10000");
  const double outer_share =
      config.get("partial_rotary_factor", number(open, 0, 1, closed),
                 "The share of a head that rotates; below 1 only in Qwen3.5, Qwen4 and GLM.", "1");
  const Index positions = config.get("max_position_embeddings", integer(1),
                                     "Used by RoPE's scaling alone. It limits no document.");
  const RopeParameters parameters = read_map(config, "rope_parameters", true);
  const RopeParameters scaling = read_map(config, "rope_scaling", false);
  const bool is_old = scaling != RopeParameters{};
  const bool has_map =
      config.map.find("rope_parameters") != nullptr || config.map.find("rope_scaling") != nullptr;
  ConfigReader defaults{config.family, config.outer, config.defaults};
  const RopeParameters given = is_old    ? scaling
                               : has_map ? parameters
                                         : read_map(defaults, "rope_parameters", false);
  const Value& map = config.map.nearest(is_old ? "rope_scaling" : "rope_parameters");
  if (given != parameters && parameters != RopeParameters{}) {
    reject_value(map, "this differs from rope_parameters, its newer name; keep one of them");
  }

  const double share = newer_of(config, "partial_rotary_factor", outer_share, given.partial_factor);
  const Value& share_value = (given.partial_factor ? map : config.map).nearest("partial_rotary_factor");
  if (share != 1 && config.defaults.find("partial_rotary_factor") == nullptr)
    reject_value(share_value, "this model type rotates whole heads");
  const auto rotated = static_cast<Index>(static_cast<double>(head_size) * share);
  if (rotated == 0)
    reject_value(share_value, "a share of {} rotates none of a head's {} values", share, head_size);
  if (round_up(rotated, 2) > head_size) {
    config.reject("head_dim", "RoPE needs an even head size, not {}", head_size);
  }

  const double theta = static_cast<float>(newer_of(config, "rope_theta", outer_theta, given.theta));
  std::vector<float> powers;
  std::vector<float>& frequencies = model.inverse_frequencies;
  for (Index i = 0; i < rotated; i += 2) {
    const double exponent = static_cast<float>(i) / static_cast<float>(rotated);
    powers.push_back(static_cast<float>(std::pow(theta, exponent)));
    frequencies.push_back(1 / powers.back());
  }

  const RopeType type = given.type.value_or(given.old_type.value_or(RopeType::plain));
  const auto context = static_cast<double>(given.original_positions.value_or(positions));
  if (type != RopeType::yarn && given.yarn != YarnParameters{})
    reject_value(map, "YaRN's keys have no effect without a rope_type of yarn");
  if (type == RopeType::linear) {
    for (float& frequency : frequencies)
      frequency /= static_cast<float>(required(given.factor, map, "factor"));
  } else if (type == RopeType::llama3) {
    scale_for_llama3(frequencies, given, map, context);
  } else if (type == RopeType::yarn) {
    const double factor = required(given.factor, map, "factor");
    if (theta <= 1) reject_value(map, "YaRN needs a rope_theta above 1");
    frequencies = yarn_frequencies(powers, given.yarn, factor, theta, rotated, context);
    model.rope_scale = static_cast<float>(yarn_scale(given.yarn, factor));
  } else if (given.factor.value_or(1) != 1) {
    reject_value(map.nearest("factor"), "this has no effect without a rope_type of linear, llama3 or yarn");
  }
  return static_cast<float>(
      std::pow(magnitude(given.factor.value_or(1), given.yarn.mscale_all_dim.value_or(0)), 2));
}

}  // namespace sheaf
