#pragma once

#include <cstdint>

#include "core/clamped_swiglu.hpp"
#include "core/dispatch.hpp"
#include "cuda/gemm/tile_sizes.hpp"
#include "cuda/quant/codes.hpp"

// The kernels of the experts. Matrices of slots are written for whole panels, with zeros for the padding.

namespace sheaf::cuda::experts {

/// Consecutive slots of one expert, padding included.
struct alignas(16) SlotRange {
  std::int32_t expert;
  std::int32_t first;
  std::int32_t slots;
};

/// The work of the GEMMs, made on the device from a `Dispatch`.
struct Schedule {
  static constexpr int gemms = 4;
  static constexpr int clusters = 2;  ///< there are bands for clusters of 1 block and of 2

  struct Totals {
    std::int32_t bands[clusters];
    std::int32_t busy_experts;
    std::int32_t counters[gemms];  ///< zeros, one for each launch
  };

  static constexpr Index most_bands(Index slots, Index experts) { return slots / gemm::tile_rows + experts; }

  Index experts = 0;
  Totals* totals = nullptr;
  SlotRange* bands[clusters] = {};  ///< the experts' slots, cut into a tile's rows for each block
  SlotRange* by_load = nullptr;     ///< [experts], the busiest first
};

/// gate · x and up · x of each slot, in the order of the registers that write and read them.
struct Projections {
  static constexpr int block_cols = gemm::panel;

  void* data = nullptr;
  int cols = 0;                         ///< the width, in whole blocks
  const std::int32_t* first = nullptr;  ///< optional; see `SlotPool`

  static Index bytes(Index slots, Index width) { return slots * round_up(width, block_cols) * 2 * 2; }
};

void build_schedule(const Context& context, const Dispatch& dispatch, const Schedule& schedule);

/// An adapter's share of a GEMM's result: thin · factorᵀ, with each slot's expert's factor.
struct LowRank {
  Matrix thin;    ///< [slots, rank]
  Matrix factor;  ///< [experts × outputs, rank]; absent without an adapter
};

/// An input or an output's gradient of one of the experts' matrices.
struct Wide {
  enum class Kind : std::uint8_t { rows, slots, halves /* the slots of the gate, then those of up */ };

  Matrix values;
  Kind kind;
};

/// thin = scale × wide · factor.
void reduce(const Context& context, const Schedule& schedule, const Dispatch& dispatch, const Wide& wide,
            const Matrix& factor, float scale, const Matrix& thin);
/// grad = wideᵀ · thin, over each expert's slots.
void factor_grad(const Context& context, const Schedule& schedule, const Dispatch& dispatch, const Wide& wide,
                 const Matrix& thin, const Matrix& grad, bool accumulate);

/// The biases of one of the experts' matrices, or their gradient.
struct Bias {
  Matrix values;                ///< fp32, a row for each expert; absent without any
  Index first = 0;              ///< the output that its first column belongs to
  const float* prob = nullptr;  ///< optional: a factor for each slot
};

/// grad = Σ prob × wide, over each expert's slots.
void bias_grad(const Context& context, const Schedule& schedule, const Dispatch& dispatch, const Wide& wide,
               const Bias& grad, bool accumulate);
/// The fp32 `dots` [1, slots] = ⟨wide, the slot's expert's bias⟩.
void bias_dots(const Context& context, const Schedule& schedule, const Dispatch& dispatch, const Wide& wide,
               const Bias& bias, const Matrix& dots);

struct SlotInputs {
  Matrix input;  ///< rows to gather, or slots
  Matrix weights;
  /// If present, the GEMM runs on these copies. In the backward pass that of the weights is transposed.
  fp8::Codes input_codes;
  fp8::Codes weight_codes;
  LowRank adapter;
  Bias bias;
};

/// SwiGLU (Shazeer, arXiv:2002.05202) times the routing weight: prob · SiLU(gate · x) ⊙ up · x
struct Activate {
  SlotInputs inputs;  ///< x and gate_up
  Projections projections;
  Matrix activations;  ///< [slots, width]
  ClampedSwiglu clamped;
};
void activate(const gemm::Launch& launch, const Schedule& schedule, const Dispatch& dispatch,
              const Activate& args);

/// Takes the output's gradient back through `down` and SwiGLU, and computes the activations again.
struct ActivateBackward {
  SlotInputs inputs;  ///< the output's gradient and down
  Projections projections;
  Matrix activations;
  Matrix projection_grads;  ///< [2 × slots, width]: all of the gate's, then all of up's
  Matrix prob_parts;        ///< fp32 [tiles across the width, slots]; they sum to the prob's gradient
  ClampedSwiglu clamped;
};
void activate_backward(const gemm::Launch& launch, const Schedule& schedule, const Dispatch& dispatch,
                       const ActivateBackward& args);

// out [slots, hidden] = down · activations, and gate_upᵀ · projection_grads.
void project_down(const gemm::Launch& launch, const Schedule& schedule, const SlotInputs& inputs,
                  const Matrix& out);
void gate_up_dgrad(const gemm::Launch& launch, const Schedule& schedule, const SlotInputs& inputs,
                   const Matrix& out);

struct WeightGrad {
  Matrix of_rows;   ///< [rows, hidden]: the output's gradient, or x
  Matrix of_slots;  ///< the activations, or the projections' gradients
  Matrix grad;
  bool accumulate = false;
  /// If present, the GEMM runs on these copies. That of the slots is transposed, and finite for a panel more.
  fp8::Codes row_codes;
  fp8::Codes slot_codes;
};
void down_wgrad(const gemm::Launch& launch, const Schedule& schedule, const Dispatch& dispatch,
                const WeightGrad& args);
void gate_up_wgrad(const gemm::Launch& launch, const Schedule& schedule, const Dispatch& dispatch,
                   const WeightGrad& args);

/// Sums each row's slots, in the order of its choices.
struct Combine {
  Matrix of_slots;
  Matrix out;
  bool add = false;
  Matrix prob_parts;  ///< optional; summed into `prob_grad`
  float* prob_grad = nullptr;
};
void combine(const Context& context, const Dispatch& dispatch, const Combine& args);

}  // namespace sheaf::cuda::experts
