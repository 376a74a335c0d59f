#include "kernels/adamw.hpp"

#include "kernels/launch.hpp"

namespace sheaf {
namespace {

/// Values for one thread: one 16-byte access on a GPU, a loop that vectorises on a host.
constexpr int batch = exec_is_host ? 32 : 4;
static_assert(adamw_granule % batch == 0);

template <class T>
struct alignas(4 * sizeof(T)) Batch {
  T at[batch];
};

template <class T>
SHEAF_INLINE Batch<T>& batch_at(T* values, Index item) {
  return reinterpret_cast<Batch<T>*>(values)[item];
}

template <bool Split>
void update(const Device& device, const AdamwSettings& settings, const StepTotals* totals,
            const AdamwGroup& group) {
  const auto keep_mean = static_cast<float>(settings.beta1);
  const auto take_mean = static_cast<float>(1 - settings.beta1);
  const auto keep_variance = static_cast<float>(settings.beta2);
  const auto take_variance = static_cast<float>(1 - settings.beta2);
  const auto eps = static_cast<float>(settings.eps);
  for_each(
      device, "Sheaf::Adamw::update", group.weights.value.cols / batch, KOKKOS_LAMBDA(Index item) {
        if (totals->applied == 0) return;
        const float gradient_scale = totals->gradient_scale;
        const float step_size = totals->step_size * group.rate_scale;
        const float variance_scale = totals->variance_scale;
        const float decay = totals->learning_rate * group.rate_scale * group.weight_decay;
        void* const weights = group.weights.value.data;

        const auto gradient = reinterpret_cast<const Batch<float>*>(group.gradient)[item];
        Batch<float> mean = batch_at(group.mean, item);
        Batch<float> variance = batch_at(group.variance, item);
        Batch<float> master;
        Batch<Bf16> value;
        Batch<std::int16_t> remainder;
        if (Split) {
          value = batch_at(static_cast<Bf16*>(weights), item);
          remainder = batch_at(group.weights.remainder, item);
        } else {
          master = batch_at(static_cast<float*>(weights), item);
        }
        for (int i = 0; i < batch; ++i) {
          const float g = gradient.at[i] * gradient_scale;
          const float w = Split ? join_master(value.at[i], remainder.at[i]) : master.at[i];
          mean.at[i] = keep_mean * mean.at[i] + take_mean * g;
          variance.at[i] = keep_variance * variance.at[i] + take_variance * g * g;
          master.at[i] = w - (decay * w +
                              step_size * mean.at[i] / (Kokkos::sqrt(variance.at[i]) * variance_scale + eps));
          if (Split) split_master(master.at[i], value.at[i], remainder.at[i]);
        }
        batch_at(group.mean, item) = mean;
        batch_at(group.variance, item) = variance;
        if (Split) {
          batch_at(static_cast<Bf16*>(weights), item) = value;
          batch_at(group.weights.remainder, item) = remainder;
        } else {
          batch_at(static_cast<float*>(weights), item) = master;
        }
      });
}

}  // namespace

void prepare_update(const Device& device, const AdamwSettings& settings, const StepScalars* scalars,
                    StepTotals* totals) {
  for_each(
      device, "Sheaf::Adamw::prepare", 1, KOKKOS_LAMBDA(Index) {
        const double norm = Kokkos::sqrt(totals->sums.gradient_squares);
        if (totals->sums.overflow != 0) totals->held = 1;
        const bool applied =
            scalars->rehearsal == 0 && totals->held == 0 && Kokkos::isfinite(norm + totals->sums.loss);
        totals->applied = applied ? 1 : 0;
        if (!applied) return;
        const auto updates = static_cast<double>(++totals->updates);
        totals->gradient_scale =
            static_cast<float>(settings.clip > 0 ? Kokkos::min(1.0, settings.clip / (norm + 1e-6)) : 1.0);
        totals->learning_rate = scalars->learning_rate;
        totals->step_size =
            static_cast<float>(scalars->learning_rate / (1 - Kokkos::pow(settings.beta1, updates)));
        totals->variance_scale =
            static_cast<float>(1 / Kokkos::sqrt(1 - Kokkos::pow(settings.beta2, updates)));
      });
}

void adamw(const Device& device, const AdamwSettings& settings, const StepTotals* totals,
           const AdamwGroup& group) {
  (group.weights.value.type == DType::bf16 ? update<true> : update<false>)(device, settings, totals, group);
}

}  // namespace sheaf
