#pragma once

#include "backend/backend.hpp"
#include "kernels/tiled.hpp"

namespace sheaf {

/// Kokkos and Kokkos Kernels alone: any device, any shape, and in fp32 the reference for all others.
/// A GPU's vendor may derive from it, to add its BLAS and graphs.
class PortableBackend : public Backend {
 public:
  using Backend::Backend;

  std::string name() const override { return "portable"; }
  Hardware hardware() const override;

  void multiply(const Gemm& product) override;

  Offer<Attention> attention(const AttentionShape& shape) override;
  Offer<DeltaMixer> delta_mixer(const DeltaShape& shape) override;
  Offer<Experts> experts(const ExpertsShape& shape) override;
  Offer<Head> head(const HeadShape& shape) override;
  /// This and the experts emulate Blackwell's MXFP8, which `hardware` does not count as fp8.
  Offer<Fp8Linear> fp8_linear(const LinearShape& shape) override;

  /// Kokkos has no events, so on a GPU `wait` waits for the whole queue.
  std::unique_ptr<Marker> marker() override;

 protected:
  /// The arithmetic of the tiled operations on data of this type.
  virtual TileMath tile_math(DType type) const { return {.rounds = type == DType::bf16}; }
};

std::unique_ptr<Backend> make_portable_backend(const Device& device);

}  // namespace sheaf
