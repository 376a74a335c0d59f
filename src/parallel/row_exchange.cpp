#include "parallel/row_exchange.hpp"

#include "backend/profiling.hpp"
#include "kernels/rows.hpp"

namespace sheaf {
namespace {

/// `pack` and `unpack` count as exchange too, and `meanwhile` as what it is.
template <class Pack, class Calls, class Unpack>
void run_beside(const Mesh& mesh, const std::function<void()>& meanwhile, std::initializer_list<Matrix> moved,
                const Pack& pack, const Calls& calls, const Unpack& unpack) {
  Event arrival;
  {
    const PartScope part(Part::exchange, moved);
    pack();
    if (meanwhile) {
      arrival = mesh.start(calls);
    } else {
      calls();
    }
  }
  if (meanwhile) meanwhile();
  const PartScope part(Part::exchange);
  mesh.wait(arrival);
  unpack();
}

}  // namespace

Matrix own_rows(const Communicator& ranks, const Matrix& all) {
  const Index rows = all.rows / ranks.size();
  return all.row_range(ranks.rank() * rows, rows);
}

void all_gather_rows(Communicator& ranks, const Matrix& all) {
  if (ranks.size() == 1) return;
  const PartScope part(Part::exchange, {all});
  const Matrix own = own_rows(ranks, all);
  ranks.all_gather(own.data, all.data, bytes_of(own));
}

void reduce_scatter_rows(Communicator& ranks, const Matrix& all) {
  if (ranks.size() == 1) return;
  const PartScope part(Part::exchange, {all});
  const Matrix own = own_rows(ranks, all);
  ranks.reduce_scatter(all.data, own.data, own.rows * own.stride, element_of(all.type));
}

KvAllGather::KvAllGather(const Mesh& mesh, const Zigzag& rows, DType type, Index width, Arena& scratch)
    : mesh_(mesh), rows_(rows), all_(scratch.matrix(type, rows.ranks * rows.own.rows, 2 * width)) {}

void KvAllGather::gather(const Matrix& k, const Matrix& v, const Matrix& whole,
                         const std::function<void()>& meanwhile) const {
  const Matrix own = own_rows(mesh_[Group::context], all_);
  const auto pack = [&] {
    copy_rows(mesh_.device(), k, own.col_range(0, k.cols));
    copy_rows(mesh_.device(), v, own.col_range(k.cols, v.cols));
  };
  run_beside(
      mesh_, meanwhile, {whole}, pack, [this] { all_gather_rows(mesh_[Group::context], all_); },
      [&] { gather_rows(mesh_.device(), {all_, rows_.home}, whole); });
}

void KvAllGather::scatter(const Matrix& d_whole, const Matrix& d_k, const Matrix& d_v,
                          const std::function<void()>& meanwhile) const {
  const Matrix own = own_rows(mesh_[Group::context], all_);
  const auto unpack = [&] {
    copy_rows(mesh_.device(), own.col_range(0, d_k.cols), d_k);
    copy_rows(mesh_.device(), own.col_range(d_k.cols, d_v.cols), d_v);
  };
  run_beside(
      mesh_, meanwhile, {d_whole}, [&] { gather_rows(mesh_.device(), {d_whole, rows_.origin}, all_); },
      [this] { reduce_scatter_rows(mesh_[Group::context], all_); }, unpack);
}

UlyssesAllToAll::UlyssesAllToAll(const Mesh& mesh, const Zigzag& rows, DType type,
                                 const std::vector<Index>& widths, Arena& scratch)
    : mesh_(mesh), rows_(rows), all_(scratch.matrix(type, rows.ranks * rows.own.rows, widths.at(rows.rank))) {
  for (const Index width : widths) parts_.push_back(scratch.matrix(type, rows.own.rows, width));
}

void UlyssesAllToAll::exchange(bool to_heads) const {
  std::vector<Transfer> by_rows;
  std::vector<Transfer> by_heads;
  for (int peer = 0; peer < rows_.ranks; ++peer) {
    const Matrix& part = parts_.at(peer);
    const Matrix rows = all_.row_range(peer * part.rows, part.rows);
    if (part.cols > 0) by_rows.push_back({peer, part.data, bytes_of(part)});
    if (rows.cols > 0) by_heads.push_back({peer, rows.data, bytes_of(rows)});
  }
  mesh_[Group::context].exchange(to_heads ? by_rows : by_heads, to_heads ? by_heads : by_rows);
}

void UlyssesAllToAll::to_heads(const Matrix& local, const Matrix& whole) const {
  const PartScope scope(Part::exchange, {local, whole});
  for (Index col = 0; const Matrix& part : parts_) {
    copy_rows(mesh_.device(), local.col_range(col, part.cols), part);
    col += part.cols;
  }
  exchange(true);
  gather_rows(mesh_.device(), {all_, rows_.home}, whole);
}

void UlyssesAllToAll::to_rows(const Matrix& whole, const Matrix& local,
                              const std::function<void()>& meanwhile) const {
  const auto unpack = [&] {
    for (Index col = 0; const Matrix& part : parts_) {
      copy_rows(mesh_.device(), part, local.col_range(col, part.cols));
      col += part.cols;
    }
  };
  run_beside(
      mesh_, meanwhile, {whole, local}, [&] { gather_rows(mesh_.device(), {whole, rows_.origin}, all_); },
      [this] { exchange(false); }, unpack);
}

}  // namespace sheaf
