#include "kernels/adamw.hpp"

#include "kernels/launch.hpp"

namespace sheaf {
namespace {

template <class T, class Moment>
void update(T, Moment, const Device& device, const AdamwSettings& settings,
            UnmanagedView<const StepTotals> totals, const AdamwGroup& group) {
  constexpr bool rounds = dtype_of<Moment> == DType::bf16;
  // Values for one thread: one 16-byte access on a GPU, a loop that vectorises on a host. A batch must not
  // span two rows of a stretch, which are multiples of 8.
  constexpr int batch = !exec_is_host ? 4 : rounds ? 8 : 32;
  static_assert(shard_granule % batch == 0);
  constexpr bool split = dtype_of<T> == DType::bf16;
  const auto keep_mean = static_cast<float>(settings.beta1);
  const auto take_mean = static_cast<float>(1 - settings.beta1);
  const auto keep_variance = static_cast<float>(settings.beta2);
  const auto take_variance = static_cast<float>(1 - settings.beta2);
  const auto eps = static_cast<float>(settings.eps);
  const float rate_scale = group.rate_scale;
  const float weight_decay = group.weight_decay;
  const Index count = group.weights.value.cols;
  const auto weights = view_of<T>(group.weights.value);
  const auto remainders = view_of(group.weights.remainder, count);
  const auto gradients = view_of(group.gradient, count);
  const auto means = view_of<Moment>(group.mean);
  const auto variances = view_of<Moment>(group.variance);
  const ShardStretch stretch = group.stretch;
  const Index start = stretch.range.first / batch * batch;
  for_each(
      device, "Sheaf::Adamw::update", ceil_div(stretch.range.end() - start, batch),
      KOKKOS_LAMBDA(Index item) {
        if (totals().applied == 0) return;
        const float gradient_scale = totals().gradient_scale;
        const float step_size = totals().step_size * rate_scale;
        const float variance_scale = totals().variance_scale;
        const float decay = totals().learning_rate * rate_scale * weight_decay;

        const Index first = start + item * batch;
        const auto gradient = elements<batch>(gradients, first);
        auto mean = elements<batch>(means, 0, first);
        auto variance = elements<batch>(variances, 0, first);
        auto value = elements<batch>(weights, 0, first);
        Elements<batch, std::int16_t> remainder{};
        if (split) remainder = elements<batch>(remainders, first);
        const Random random = stretch.tensor.fork(totals().updates);
        const Index element = stretch.element(first);
        for (int i = 0; i < batch; ++i) {
          if (rounds && !stretch.range.contains(first + i)) continue;
          const float g = gradient.at[i] * gradient_scale;
          const float w = join_master(value.at[i], remainder.at[i]);
          const float m = keep_mean * static_cast<float>(mean.at[i]) + take_mean * g;
          const float v = keep_variance * static_cast<float>(variance.at[i]) + take_variance * g * g;
          const float master = w - (decay * w + step_size * m / (Kokkos::sqrt(v) * variance_scale + eps));
          split_master(master, value.at[i], remainder.at[i]);
          const std::uint64_t noise = random.bits(element + i);
          store_moment(mean.at[i], m, noise);
          store_moment(variance.at[i], v, noise >> 16);
        }
        elements<batch>(means, 0, first) = mean;
        elements<batch>(variances, 0, first) = variance;
        elements<batch>(weights, 0, first) = value;
        if (split) elements<batch>(remainders, first) = remainder;
      });
}

}  // namespace

void prepare_adamw(const Device& device, const AdamwSettings& settings, StepTotals* totals) {
  const auto state = view_of(totals);
  for_each(
      device, "Sheaf::Adamw::prepare", 1, KOKKOS_LAMBDA(Index) {
        StepTotals& step = state();
        if (step.applied == 0) return;
        const auto updates = static_cast<double>(step.updates);
        step.step_size = static_cast<float>(step.learning_rate / (1 - Kokkos::pow(settings.beta1, updates)));
        step.variance_scale = static_cast<float>(1 / Kokkos::sqrt(1 - Kokkos::pow(settings.beta2, updates)));
      });
}

void adamw(const Device& device, const AdamwSettings& settings, const StepTotals* totals,
           const AdamwGroup& group) {
  with_scalar(group.weights.value.type, [&](auto t) {
    with_scalar(group.mean.type,
                [&](auto moment) { update(t, moment, device, settings, view_of(totals), group); });
  });
}

}  // namespace sheaf
