#pragma once

#include "cuda/head/head.hpp"

namespace sheaf::cuda::head {

/// The walk over a call's rows that the heads in bf16 and in fp8 share. A head sees each chunk as a call of
/// its own, on the same scratch memory.
class ByChunks : public Head {
 public:
  /// `products` must outlive it.
  ByChunks(const Context& context, Products& products, const HeadShape& shape, const HeadOptions& options);

  Index saved_bytes() const final { return 0; }
  void forward(const HeadArgs& args) final;
  void forward_backward(const HeadArgs& args, const HeadGrads& grads) final;

 protected:
  // What the first chunk makes of the weight alone may serve the later ones.
  virtual void forward_chunk(const HeadArgs& args, bool is_first) const = 0;
  virtual void forward_backward_chunk(const HeadArgs& args, const HeadGrads& grads, bool is_first) const = 0;

  const Context context_;
  Products& products_;
  const HeadShape shape_;
  const Instruction instruction_;
  const Index chunk_rows_;

 private:
  HeadArgs chunk_of(HeadArgs args, Index first) const;
};

}  // namespace sheaf::cuda::head
