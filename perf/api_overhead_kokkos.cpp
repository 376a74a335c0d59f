// Times attention through the public API, and the backend's operation by itself, on the same buffers.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <numeric>
#include <sheaf/attention.hpp>

#include "api/shard_tables.hpp"
#include "backend/registry.hpp"
#include "core/borrowed_queue.hpp"

namespace sheaf {
namespace {

using Rows = Kokkos::View<bfloat16**, Kokkos::LayoutRight>;

struct Size {
  std::vector<Index> lengths;
  Index rows;
  Index heads;
  Index head_size;
  int calls;  ///< in a batch
};

Rows varied_rows(Index rows, Index cols) {
  const Rows view("Overhead::rows", rows, cols);
  Kokkos::parallel_for(
      "Overhead::fill", rows * cols,
      KOKKOS_LAMBDA(Index i) { view.data()[i] = bfloat16(Kokkos::sin(static_cast<float>(i % 9973))); });
  return view;
}

Matrix matrix_of(const Rows& view) {
  return {view.data(), DType::bf16, view.extent_int(0), view.extent_int(1), view.extent_int(1)};
}

/// For one call, over a batch that ends with a fence.
double microseconds(int calls, const std::function<void()>& call) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < calls; ++i) call();
  Kokkos::fence();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / calls;
}

void time_size(const Size& size) {
  const PackLayout pack = pack_documents(size.lengths, {size.rows}).at(0);
  const Index slots = std::ssize(pack.documents);
  const Index kv_heads = std::max<Index>(1, size.heads / 4);
  const auto queries = [&] { return varied_rows(size.rows, size.heads * size.head_size); };
  const auto keys = [&] { return varied_rows(size.rows, kv_heads * size.head_size); };
  const Rows x[] = {queries(), keys(), keys(), queries()};
  const Rows d[] = {queries(), keys(), keys(), queries()};

  ContextShard shard(Exec(), {size.rows, slots});
  shard.assign(pack);
  PackedAttention attention(shard, {size.heads, kv_heads, size.head_size, ElementType::bf16});
  PackedAttention::Saved saved(attention);

  ShardTables tables(device_on(Exec()), {size.rows, slots, 1}, 0);
  tables.assign(pack);
  const Device& device = *tables.device();
  const std::unique_ptr<Backend> backend = make_backend("auto", device);
  const Offer<Attention> inner = backend->attention({DType::bf16, size.heads, kv_heads, size.head_size, true,
                                                     size.rows, size.rows, slots, slots, size.rows});
  const Device::Block kept = device.allocate("Overhead::saved", inner.operation->saved_bytes());
  const Device::Block scratch = device.allocate("Overhead::scratch", inner.operation->scratch_bytes());
  const AttentionArgs args{
      tables.own().table, tables.whole().table,       matrix_of(x[0]), matrix_of(x[1]), matrix_of(x[2]),
      matrix_of(x[3]),    {kept.get(), scratch.get()}};

  const std::function<void()> calls[] = {
      [&] {
        inner.operation->forward(args);
        inner.operation->backward(args, {matrix_of(d[3]), matrix_of(d[0]), matrix_of(d[1]), matrix_of(d[2])});
      },
      [&] {
        attention.forward(shard, {x[0], x[1], x[2], x[3]}, saved);
        attention.backward(shard, {x[0], x[1], x[2], x[3]}, saved, {d[0], d[1], d[2], d[3]});
      },
      [&] { shard.assign(pack); }};
  std::array least{1e30, 1e30, 1e30};
  for (int batch = 0; batch < 30; ++batch) {
    for (int i = 0; i < 3; ++i) least[i] = std::min(least[i], microseconds(size.calls, calls[i]));
  }
  fmt::print("{:>6} {:>8} {:>6} {:>10} {:>10.1f} {:>10.1f} {:>8.1f}  {}\n", size.rows,
             size.rows - std::reduce(size.lengths.begin(), size.lengths.end()), size.heads, size.head_size,
             least[0], least[1], least[2], attention.name());
}

}  // namespace
}  // namespace sheaf

int main(int argc, char** argv) try {
  using namespace sheaf;
  require_hardware();
  const Kokkos::ScopeGuard kokkos(argc, argv);
  fmt::print("forward and backward in bf16; microseconds, the least of 30 batches taken in turn\n");
  fmt::print("  rows  padding  heads  head size     inside        API   assign\n");
  time_size({{40, 13}, 64, 1, 64, 20});
  time_size(exec_is_host ? Size{{1000, 600, 437}, 2048, 4, 64, 1}
                         : Size{{4096, 3000, 4096, 2000, 3181}, 16384, 16, 128, 3});
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
