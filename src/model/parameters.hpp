#pragma once

#include <deque>
#include <string>
#include <vector>

#include "kernels/weights.hpp"
#include "model/tuning.hpp"
#include "parallel/layout.hpp"

namespace sheaf {

/// A Hugging Face tensor, and the parts of it that a parameter holds on this rank.
struct NamedTensor {
  /// A rectangle of the parameter, whose element (row, col) is the tensor's `first + row × stride + col`.
  struct Part {
    IndexRange rows;
    IndexRange cols;
    Index first = 0;
    Index stride = 0;
  };

  std::string name;
  std::vector<Index> shape;
  std::vector<Part> parts;
  std::vector<Index> stack;  ///< the rows of the matrices that it stacks, repeated to its end; empty for one
  bool stays_in_source = false;  ///< it is frozen as `model.from` has it, so checkpoints leave it out

  Index elements() const;
};

enum class ParameterKind : std::uint8_t {
  matrix,  ///< in the run's precision
  filter,  ///< a convolution's taps, in fp32
  vector,  ///< a norm's factors, a bias or the like, in fp32
};

/// The optimizer's groups, each with a learning rate of its own.
enum class ParameterGroup : std::uint8_t { decoder, encoder };

/// Parameters fuse several tensors, so that one GEMM serves them all.
struct Parameter {
  ParameterKind kind = ParameterKind::matrix;
  ParameterGroup group = ParameterGroup::decoder;
  bool is_frozen = false;  ///< no step changes it
  bool is_state = false;   ///< the loss gives it no gradient; its block may change it, alike on every holder
  bool trainable = true;   ///< it has a gradient
  bool stays_in_files = false;      ///< it is frozen, and takes no memory
  bool is_linear = false;           ///< it is the weight of a `Linear`
  bool is_router = false;           ///< with the shared expert's gate
  Group holders = Group::replicas;  ///< the ranks that hold the same values, and add up their gradients
  Init init;
  Index rows = 0;  ///< those that no tensor fills stay zero
  Index cols = 0;
  Index layer = 0;  ///< its gradient is complete once the backward pass has left this layer
  std::deque<NamedTensor> tensors;
  Index fp8_bytes = 0;  ///< not zero if it is frozen, and held in fp8 alone

  // Set by `Sharding`.
  MasterWeights weights;
  Matrix grad;  ///< absent unless it trains
  /// If it is held in fp8. Its `weights` are then scratch memory while it is loaded, and absent afterwards.
  void* codes = nullptr;
  /// Then, on the host, this rank's share of the values before the cast, if checkpoints need them.
  Device::Block original;

  /// Appends rows of a matrix, with all its columns or those in `stored_cols`.
  Parameter& add_rows(const std::string& name, const std::vector<Index>& shape, IndexRange stored_rows);
  Parameter& add_rows(const std::string& name, const std::vector<Index>& shape, IndexRange stored_rows,
                      IndexRange stored_cols);
  /// Appends to a vector's one row.
  Parameter& add_values(const std::string& name, const std::vector<Index>& shape, IndexRange values);

  /// Whether it is a matrix of the routed experts, or of their adapters.
  bool is_routed() const {
    return kind == ParameterKind::matrix &&
           (holders == Group::expert_replicas || holders == Group::expert_stage);
  }
  const Matrix& value() const { return weights.value; }
  float* floats() const { return static_cast<float*>(weights.value.data); }
  float* grad_floats() const { return static_cast<float*>(grad.data); }
};

/// Consecutive outputs of a fused linear layer, and the rows of a matrix that belong to them.
struct OutputRun {
  IndexRange outputs;
  const Parameter* weight = nullptr;
  Index first_row = 0;
  const Parameter* bias = nullptr;  ///< optional; it has a value for each row

  Matrix of(const Matrix& y) const { return y.col_range(outputs.first, outputs.count); }
  Matrix value() const { return weight->value().row_range(first_row, outputs.count); }
  Matrix grad() const { return weight->grad.row_range(first_row, outputs.count); }
};

/// Where `tensor` lies in its fused weight. `own` has a row for each of its outputs, in the same order.
std::vector<OutputRun> runs_of(const NamedTensor& tensor, const Parameter& own);

/// Whether it is a matrix that only one of the first `layers` reads.
inline bool is_in_layers(const Parameter& parameter, Index layers) {
  return IndexRange{0, layers}.contains(parameter.layer) && parameter.holders != Group::embedding;
}

/// The parameters that this rank's layers declare. References to them stay valid.
class Parameters {
 public:
  /// For `Parameter::layer`: before the first layer, so complete only at the end of the backward pass.
  static constexpr Index no_layer = -1;

  explicit Parameters(float init_deviation) : deviation_(init_deviation) {}

  /// Matrices declared from now on belong to this layer.
  void begin_layer(Index layer) { layer_ = layer; }
  /// All parameters from now on are the vision encoder's, which every rank holds.
  void begin_encoder(float init_deviation);
  Parameter& matrix(Group holders = Group::replicas);
  Parameter& vector(Group holders, Init init, ParameterKind kind = ParameterKind::vector);
  /// Tensors whose names start so are another pipeline stage's.
  void leave_to_others(std::string prefix) { elsewhere_.push_back(std::move(prefix)); }
  /// Makes a parameter of each tensor of `fused`, in their order. The first is `fused` itself.
  std::vector<Parameter*> unfuse(Parameter& fused);
  /// After all are declared. A parameter's tensors train together, or it must have been unfused.
  void freeze(const Tuning& tuning);

  std::deque<Parameter>& all() { return all_; }
  const std::deque<Parameter>& all() const { return all_; }
  bool is_elsewhere(const std::string& name) const;
  /// The elements of this stage's tensors, whichever ranks hold them.
  Index count(bool only_trainable = false) const;

 private:
  Parameter& add(Parameter parameter);

  float deviation_;
  ParameterGroup group_ = ParameterGroup::decoder;
  Index layer_ = no_layer;
  std::deque<Parameter> all_;
  std::vector<std::string> elsewhere_;
};

}  // namespace sheaf
