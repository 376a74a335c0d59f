#pragma once

#include "backend/operation.hpp"
#include "core/clamped_swiglu.hpp"
#include "core/dispatch.hpp"

namespace sheaf {

struct ExpertsShape {
  DType type = DType::f32;
  Index experts = 0;
  Index top_k = 0;
  Index hidden = 0;
  Index width = 0;   ///< of one expert
  Index rows = 0;    ///< upper bound for a call
  bool fp8 = false;  ///< the GEMMs may round their bf16 operands to fp8
  /// If not 0, the rows have arrived from other ranks: at most so many of their choices have a slot.
  Index choices = 0;
  Index even_choices = 0;        ///< and so many if the ranks' loads are even
  bool beside_messages = false;  ///< the GEMMs leave `message_multiprocessors` free
  Index rank = 0;                ///< of the adapters; 0 without any
  bool frozen = false;  ///< neither weight trains. If the operation then runs in fp8, it takes them as codes
  bool biases = false;
  ClampedSwiglu clamped;

  Index most_choices() const { return choices > 0 ? choices : rows * top_k; }
  Index usual_choices() const { return choices > 0 ? even_choices : rows * top_k; }
  Index slots(Index alignment) const { return Dispatch::capacity(most_choices(), 1, experts, alignment); }
  bool operator==(const ExpertsShape&) const = default;
};

/// Memory for saved activations that many calls share out on the device.
struct SlotPool {
  void* data = nullptr;
  Index slots = 0;
  const std::int32_t* first =
      nullptr;  ///< on the device: the place of this call's slot 0, aligned as slots are
};

/// LoRA on one matrix of every expert, whose outputs gain scale × x · a · bᵀ. Both are absent without it.
struct ExpertAdapter {
  Matrix a;  ///< [experts × inputs, rank]
  Matrix b;  ///< [experts × outputs, rank]
};

struct ExpertAdapters {
  ExpertAdapter gate_up;
  ExpertAdapter down;
};

/// In fp32, with a row for each expert.
struct ExpertBiases {
  Matrix gate_up;
  Matrix down;  ///< it may cover only some outputs, so that tensor ranks add each value once
};

struct ExpertsArgs {
  Dispatch dispatch;
  Matrix x;        ///< [rows, hidden]
  Matrix gate_up;  ///< [experts × 2 × width, hidden]: per expert, its gate rows and then its up rows
  Matrix down;     ///< [experts × hidden, width]
  Matrix out;      ///< [rows, hidden]; `forward` adds to it, and `backward` does not read it
  Workspace workspace;
  SlotPool pool;    ///< if the operation has `pooled_bytes`
  bool add = true;  ///< if not, `forward` overwrites `out`
  ExpertAdapters adapters;
  float adapter_scale = 0;
  // From `Backend::hold_in_fp8`, in place of the weights' data.
  void* gate_up_codes = nullptr;
  void* down_codes = nullptr;
  ExpertBiases biases;
  Index first_biased = 0;  ///< the output that the first column of `biases.down` belongs to
};

struct ExpertsGrads {
  /// A backward call may come in two parts, so that the rows' gradients can leave early. `rows` writes `x`
  /// and `prob`. `weights` does what is left, with the same arguments and the workspace as `rows` left it.
  enum class Parts : std::uint8_t { both, rows, weights };

  Matrix out;               ///< the input of `backward`, which leaves it as it is
  Matrix x;                 ///< overwritten
  float* prob = nullptr;    ///< [slots]; overwritten for the slots that hold a row
  Matrix gate_up;           ///< fp32, or absent; an idle expert's gradient is zero
  Matrix down;              ///< fp32, or absent
  bool accumulate = false;  ///< add to the weights' gradients instead of overwriting them
  ExpertAdapters adapters;  ///< fp32; present where the arguments' are
  Parts parts = Parts::both;
  ExpertBiases biases;  ///< each may be absent
};

/// out += Σ prob · down · (SiLU(gate · x) ⊙ up · x), over each row's experts.
class Experts : public Operation {
 public:
  /// What the dispatch must pad each expert's slots to.
  virtual Index slot_alignment() const = 0;
  /// What it saves for each slot in a `SlotPool`, besides `saved_bytes`. 0 unless the shape has `choices`.
  virtual Index pooled_bytes() const { return 0; }
  /// Without `args.out`, it only saves what `backward` needs.
  virtual void forward(const ExpertsArgs& args) = 0;
  virtual void backward(const ExpertsArgs& args, const ExpertsGrads& grads) = 0;
};

}  // namespace sheaf
