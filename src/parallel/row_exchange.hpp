#pragma once

#include <vector>

#include "kernels/zigzag.hpp"
#include "parallel/mesh.hpp"

// How rows move between the ranks that share a pack. Message sizes never depend on the pack's content.
// An optional `meanwhile` enqueues compute that runs while they travel.

namespace sheaf {

/// This rank's rows of a matrix that has those of all `ranks`, one rank after the other.
Matrix own_rows(const Communicator& ranks, const Matrix& all);
/// Both in place on `own_rows`, for a matrix from an `Arena`.
void all_gather_rows(Communicator& ranks, const Matrix& all);
void reduce_scatter_rows(Communicator& ranks, const Matrix& all);

/// Gives every context rank the keys and values of whole documents, as Llama 3's context parallelism does
/// (arXiv:2407.21783, section 3.3.2).
class KvAllGather {
 public:
  /// `width` is that of the keys, and of the values.
  KvAllGather(const Mesh& mesh, const Zigzag& rows, DType type, Index width, Arena& scratch);

  /// `whole` is [whole rows, 2 × width]: the keys, then the values.
  void gather(const Matrix& k, const Matrix& v, const Matrix& whole,
              const std::function<void()>& meanwhile) const;
  /// Sums the ranks' gradients of `whole` into those of each rank's own rows.
  void scatter(const Matrix& d_whole, const Matrix& d_k, const Matrix& d_v,
               const std::function<void()>& meanwhile) const;

 private:
  const Mesh& mesh_;
  Zigzag rows_;
  Matrix all_;
};

/// Exchanges a context rank's rows of all heads for all rows of its own heads, and back (Jacobs et al.,
/// arXiv:2309.14509).
class UlyssesAllToAll {
 public:
  /// `widths` has each rank's number of columns, which may be 0. A local matrix holds them in that order.
  UlyssesAllToAll(const Mesh& mesh, const Zigzag& rows, DType type, const std::vector<Index>& widths,
                  Arena& scratch);

  void to_heads(const Matrix& local, const Matrix& whole) const;
  void to_rows(const Matrix& whole, const Matrix& local, const std::function<void()>& meanwhile = {}) const;

 private:
  void exchange(bool to_heads) const;

  const Mesh& mesh_;
  Zigzag rows_;
  std::vector<Matrix> parts_;  ///< own rows, with each rank's columns
  Matrix all_;                 ///< all ranks' rows, with own columns
};

}  // namespace sheaf
