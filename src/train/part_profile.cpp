#include "train/part_profile.hpp"

#include "kernels/weights.hpp"

namespace sheaf {
namespace {

/// Seconds for one call, once the clocks have settled under load.
double sustained_seconds(Backend& backend, const std::function<void()>& work) {
  const auto start = backend.marker();
  const auto end = backend.marker();
  work();
  for (int calls = 1;; calls *= 2) {
    start->record();
    start->wait();
    for (int i = 0; i < calls; ++i) work();
    end->record();
    end->wait();
    const double seconds = end->seconds_since(*start);
    if (seconds > 0.15) return seconds / calls;
  }
}

double fp8_seconds(Backend& backend, const Product& product) {
  const auto layer = backend.fp8_linear({product.inner(), product.out.cols, product.out.rows}).operation;
  const Device::Block saved = backend.device().allocate("Bench::fp8_saved", layer->saved_bytes());
  const Device::Block scratch = backend.device().allocate("Bench::fp8_scratch", layer->scratch_bytes());
  const LinearArgs args{{product.a}, product.b, {saved.get(), scratch.get()}};
  layer->forward(args, product.out, {});
  return sustained_seconds(backend, [&] { layer->repeat_product(args, product.out); });
}

}  // namespace

PeakRates measure_peak_rates(Backend& backend, DType type, bool fp8) {
  const Device& device = backend.device();
  const Index size = Device::is_host() ? 1024 : 8192;
  const Index copied = Index{Device::is_host() ? 128 : 512} << 20;
  const Device::Block block = device.allocate("Bench::peak", 2 * copied);
  device.fill(block.get(), 0, 2 * copied);

  Arena arena(block.get());
  const Matrix factors = arena.matrix(type, 2 * size, size);
  initialize_weights(device, {factors}, {Init::Kind::normal, 0, 1}, Random(0), 0,
                     size);  // zeros would run faster
  const Product product =
      linear(factors.row_range(0, size), factors.row_range(size, size), arena.matrix(type, size, size));
  const auto flops = static_cast<double>(2 * size * size * size);
  const double product_seconds = sustained_seconds(backend, [&] { backend.multiply(product); });
  const double fp8_flops = fp8 ? flops / fp8_seconds(backend, product) : 0;
  const double copy_seconds = sustained_seconds(
      backend, [&] { device.copy(static_cast<std::byte*>(block.get()) + copied, block.get(), copied); });
  return {flops / product_seconds, static_cast<double>(2 * copied) / copy_seconds, fp8_flops};
}

void PartProfile::enqueued(Part part, Index bytes) {
  Marker& end = *entries_.emplace_back(part, bytes, backend_.marker()).end;
  end.record();
  if (!end.is_timed_by_device()) end.wait();
}

std::array<PartProfile::Cost, part_count> PartProfile::costs(Index skipped) const {
  std::array<Cost, part_count> costs{};
  Index step = 0;
  const Marker* previous = nullptr;
  for (const Entry& entry : entries_) {
    if (step >= skipped && previous != nullptr) {
      Cost& cost = costs.at(static_cast<std::size_t>(entry.part));
      cost.seconds += entry.end->seconds_since(*previous);
      cost.bytes += static_cast<double>(entry.bytes);
    }
    step += entry.part == Part::optimizer ? 1 : 0;
    previous = entry.end.get();
  }
  return costs;
}

}  // namespace sheaf
