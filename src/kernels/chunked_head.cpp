#include "kernels/chunked_head.hpp"

#include <algorithm>

#include "core/index_range.hpp"
#include "kernels/cross_entropy.hpp"

namespace sheaf {
namespace {

constexpr Index tile_rows = 128;  // of a GEMM

/// Every chunk reads the whole weight and adds to its whole gradient, which takes many rows to repay.
/// Beyond that, a host gains from logits that stay in its cache.
Index rows_at_a_time(const Device& device, const HeadShape& shape) {
  constexpr Index most = 4096;
  constexpr Index fewest = 512;
  constexpr Index cache_bytes = Index{8} << 20;
  const Index in_cache = cache_bytes / (shape.vocabulary * size_of(shape.type));
  const Index limit = is_gpu(device) ? most : std::clamp(in_cache, fewest, most);
  return std::min(even_chunk_rows(shape.rows, limit, tile_rows), std::max<Index>(shape.rows, 1));
}

class ChunkedHead final : public Head {
 public:
  ChunkedHead(Backend& backend, const HeadShape& shape, Communicator* ranks)
      : backend_(backend),
        shape_(shape),
        ranks_(ranks),
        tokens_(ranks ? split_evenly(shape.vocabulary, ranks->size(), ranks->rank())
                      : IndexRange{0, shape.vocabulary}),
        chunk_(rows_at_a_time(backend.device(), shape)) {}

  std::string name() const override { return backend_.name(); }
  Index saved_bytes() const override { return 0; }

  Index scratch_bytes() const override {
    Arena scratch;
    lay_out(scratch, chunk_);
    return scratch.used();
  }

  void forward(const HeadArgs& args) override {
    for (Index first = 0; first < args.x.rows; first += chunk_rows(args)) score(args, first, nullptr);
  }

  void forward_backward(const HeadArgs& args, const HeadGrads& grads) override {
    // Once even without rows, to overwrite the weight's gradient.
    for (Index first = 0; first == 0 || first < args.x.rows; first += chunk_rows(args)) {
      const Matrix d_logits = score(args, first, grads.scale);
      backend_.multiply(linear_dgrad(d_logits, args.weight, grads.x.row_range(first, d_logits.rows)));
      if (!grads.weight) continue;
      backend_.multiply(linear_wgrad(d_logits, args.x.row_range(first, d_logits.rows), grads.weight,
                                     grads.accumulate || first > 0));
    }
  }

 private:
  Index chunk_rows(const HeadArgs& args) const { return even_chunk_rows(args.x.rows, chunk_, tile_rows); }

  std::pair<Matrix, SoftmaxPart*> lay_out(Arena& scratch, Index rows) const {
    return {scratch.matrix(shape_.type, rows, tokens_.count),
            scratch.take<SoftmaxPart>(ranks_ ? ranks_->size() * rows : 0)};
  }

  /// Writes the losses of the chunk that starts at row `first`. With a scale, returns its logits' gradient.
  Matrix score(const HeadArgs& args, Index first, const float* scale) const {
    const Index rows = std::min(chunk_rows(args), args.x.rows - first);
    Arena scratch(args.workspace.scratch);
    const auto [logits, parts] = lay_out(scratch, rows);
    backend_.multiply(linear(args.x.row_range(first, rows), args.weight, logits));
    const CrossEntropy loss{logits, args.targets + first, args.losses + first, scale};
    if (ranks_) {
      SoftmaxPart* const own = parts + ranks_->rank() * rows;
      measure_softmax(backend_.device(), loss, tokens_.first, own);
      ranks_->all_gather(own, parts, rows * Index{sizeof(SoftmaxPart)});
      cross_entropy(backend_.device(), loss, tokens_.first, parts, ranks_->size());
    } else {
      cross_entropy(backend_.device(), loss);
    }
    return logits;
  }

  Backend& backend_;
  HeadShape shape_;
  Communicator* ranks_;
  IndexRange tokens_;
  Index chunk_;
};

}  // namespace

std::unique_ptr<Head> make_chunked_head(Backend& backend, const HeadShape& shape, Communicator* ranks) {
  return std::make_unique<ChunkedHead>(backend, shape, ranks);
}

}  // namespace sheaf
