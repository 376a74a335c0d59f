#pragma once

#include <array>
#include <vector>

#include "backend/backend.hpp"
#include "model/pass.hpp"

namespace sheaf {

/// What the hardware does on one large product and one large copy.
struct PeakRates {
  double flops = 0;
  double bytes = 0;      ///< read plus written
  double fp8_flops = 0;  ///< without the casts; 0 unless asked for
};

PeakRates measure_peak_rates(Backend& backend, DType type, bool fp8);

/// Times the parts of eager steps with markers in the device's queue.
class PartProfile final : public PartListener {
 public:
  struct Cost {
    double seconds = 0;
    double bytes = 0;
  };

  explicit PartProfile(Backend& backend) : backend_(backend) {}

  void enqueued(Part part, Index bytes) override;

  /// Sums over all steps, which have been collected, but the first `skipped`, of which there is at least one.
  std::array<Cost, part_count> costs(Index skipped) const;

 private:
  struct Entry {
    Part part;
    Index bytes;
    std::unique_ptr<Marker> end;
  };

  Backend& backend_;
  std::vector<Entry> entries_;
};

}  // namespace sheaf
