#include "kernels/target_rows.hpp"

#include "kernels/launch.hpp"

namespace sheaf {

void pick_targets(const Device& device, const std::int32_t* targets, Index rows, const PickedRows& picked) {
  const auto all = view_of(targets, rows);
  const auto row_of = view_of(picked.rows, picked.count);
  const auto kept = view_of(picked.targets, picked.count);
  const auto places = view_of(picked.places, rows);
  device.fill(picked.places, 0xff, rows * Index{sizeof(std::int32_t)});
  for_each(
      device, "Sheaf::Head::pick_targets", picked.count, KOKKOS_LAMBDA(Index place) {
        const Index row = row_of(place);
        kept(place) = row < 0 ? -1 : all(row);
        if (row >= 0) places(row) = static_cast<std::int32_t>(place);
      });
}

}  // namespace sheaf
