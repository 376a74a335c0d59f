#include "kernels/rows.hpp"

#include "kernels/launch.hpp"

namespace sheaf {
namespace {

template <class T, class V>
void run(T, V, const Device& device, const RowGather& gather, const Matrix& result) {
  const auto from = gather.from.as<const T>();
  const auto addend = gather.addend.as<const T>();
  const auto to = result.as<T>();
  const std::int32_t* const map = gather.map;
  const Index per_row = gather.per_row;
  for_values<V>(
      device, "Sheaf::Rows::gather", to.rows, to.cols, KOKKOS_LAMBDA(Index row, Index col) {
        V sum = addend.data != nullptr ? load<V>(&addend(row, col)) : V{};
        for (Index j = 0; j < per_row; ++j) {
          const Index source = map != nullptr ? map[row * per_row + j] : row;
          if (source >= 0) sum += load<V>(&from(source, col));
        }
        store(&to(row, col), sum);
      });
}

/// On a host `memcpy` is fast at any width, also one that is not whole packets.
void move_on_host(const Device& device, const RowGather& gather, const Matrix& to) {
  const Index size = size_of(to.type);
  for_each(
      device, "Sheaf::Rows::move", to.cols > 0 ? to.rows : 0, KOKKOS_LAMBDA(Index row) {
        const Index source = gather.map != nullptr ? gather.map[row] : row;
        char* const target = static_cast<char*>(to.data) + row * to.stride * size;
        if (source < 0) {
          memset(target, 0, to.cols * size);
        } else {
          memcpy(target, static_cast<const char*>(gather.from.data) + source * gather.from.stride * size,
                 to.cols * size);
        }
      });
}

}  // namespace

void gather_rows(const Device& device, const RowGather& gather, const Matrix& to) {
  if (exec_is_host && gather.per_row == 1 && !gather.addend) {
    move_on_host(device, gather, to);
    return;
  }
  with_values(to.type, holds_packets({gather.from, gather.addend, to}),
              [&](auto t, auto v) { run(t, v, device, gather, to); });
}

}  // namespace sheaf
