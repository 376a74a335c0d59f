// Packs documents, and runs attention on this program's own views, for each of two context ranks in turn.
//
// The keys are zero, so a token's output must be the mean of the values up to it in its document.
#include <cmath>
#include <cstdio>
#include <sheaf/attention.hpp>

namespace {

using Exec = Kokkos::DefaultExecutionSpace;
using Heads = Kokkos::View<float***, Kokkos::LayoutRight>;  // [rows, heads, head_size]

constexpr int rows = 256;
constexpr int ranks = 2;
constexpr int head_size = 32;

/// Row r of the values holds r.
void number_rows(const Exec& exec, const Heads& v) {
  Kokkos::parallel_for(
      "number rows", Kokkos::RangePolicy<Exec>(exec, 0, rows), KOKKOS_LAMBDA(int row) {
        for (int i = 0; i < head_size; ++i) v(row, 0, i) = static_cast<float>(row);
      });
}

double largest_error(const sheaf::PackLayout& pack, const Heads& out) {
  const auto on_host = Kokkos::create_mirror_view_and_copy(Kokkos::HostSpace(), out);
  double error = 0;
  for (const sheaf::PackedDocument& document : pack.documents) {
    for (auto row = document.first_row; row < document.first_row + document.length; ++row) {
      const double mean = static_cast<double>(document.first_row + row) / 2;
      const double gap = std::abs(on_host(row, 0, 0) - mean);
      if (gap > error || std::isnan(gap)) error = gap;
    }
  }
  return error;
}

bool run() {
  const Exec exec;
  const auto packs = sheaf::pack_documents({100, 21, 200, 57, 130}, {.token_budget = rows, .alignment = 4});

  // Under MPI, each process would make only its own shard.
  sheaf::ContextShard shards[ranks] = {{exec, {.max_rows = rows, .rank = 0, .ranks = ranks}},
                                       {exec, {.max_rows = rows, .rank = 1, .ranks = ranks}}};
  sheaf::PackedAttention attention(shards[0], {.query_heads = 4, .kv_heads = 1, .head_size = head_size});
  sheaf::PackedAttention::Saved saved(attention);

  const Heads q("q", rows, 4, head_size);
  const Heads k("k", rows, 1, head_size);
  const Heads v("v", rows, 1, head_size);
  const Heads out("out", rows, 4, head_size);
  const Heads own_q("own q", rows / ranks, 4, head_size);
  const Heads own_out("own out", rows / ranks, 4, head_size);

  bool is_right = true;
  for (const sheaf::PackLayout& pack : packs) {
    number_rows(exec, v);  // for each pack, since attention sets the padding of its inputs to zero
    for (sheaf::ContextShard& shard : shards) {
      shard.assign(pack);
      shard.gather(q, own_q);
      attention.forward(shard, {own_q, k, v, own_out}, saved);
      shard.scatter(own_out, out);
    }
    const double error = largest_error(pack, out);
    std::printf("%zu documents on %s: largest error %.1e\n", pack.documents.size(), attention.name().c_str(),
                error);
    is_right = is_right && error < 1e-3;
  }
  return is_right;
}

}  // namespace

int main(int argc, char** argv) try {
  const Kokkos::ScopeGuard kokkos(argc, argv);
  return run() ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
