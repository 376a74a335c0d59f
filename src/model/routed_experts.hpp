#pragma once

#include "model/block.hpp"
#include "parallel/expert_exchange.hpp"

namespace sheaf {

/// The routed experts of one layer, on this rank or spread over its expert group.
class RoutedExperts {
 public:
  struct Buffers {
    ExpertsArgs args;                        ///< without a dispatch if the experts are spread
    float* d_weights = nullptr;              ///< the routing weights' gradients, by slot of `args.dispatch`
    std::optional<ExpertExchange> exchange;  ///< if the experts are spread
  };

  RoutedExperts(const MoeSpec& spec, const ModelContext& context, const std::string& prefix);

  Buffers lay_out(const Microbatch& mb, Arenas& arenas, const Matrix& x, const Choices& choices) const;

  // `meanwhile` is for spread experts alone, and runs while the rows travel.

  /// Adds to `out`, which `meanwhile` may write first.
  void forward(const Buffers& b, const Matrix& out, const std::function<void()>& meanwhile) const;
  /// Overwrites `dx`, or adds to what `meanwhile` writes there.
  void backward(const Microbatch& mb, const Buffers& b, const Matrix& d_out, const Matrix& dx,
                const std::function<void()>& meanwhile) const;

 private:
  /// One matrix of every expert, with its adapter's factors if it has one.
  struct Weight {
    Parameter& base;
    const Parameter* a = nullptr;
    const Parameter* b = nullptr;

    /// An expert has `parts` matrices of `outputs` × `inputs`. This tensor rank holds the `own` ones.
    Weight(const ModelContext& context, Index experts, const std::string& name, Index parts, Index outputs,
           Index inputs, IndexRange own_outputs, IndexRange own_inputs);

    ExpertAdapter values() const {
      return a != nullptr ? ExpertAdapter{a->value(), b->value()} : ExpertAdapter{};
    }
    ExpertAdapter grads() const { return a != nullptr ? ExpertAdapter{a->grad, b->grad} : ExpertAdapter{}; }
  };

  Experts& choose_operation(const ModelContext& context);
  ExpertBiases biases(float* (Parameter::*field)() const) const;

  const MoeSpec& spec_;
  const Mesh& mesh_;
  std::optional<ExpertCapacity> capacity_;  ///< if the experts are spread
  float adapter_scale_;
  Weight gate_up_;
  Weight down_;
  Experts& experts_;
  IndexRange biased_;  ///< the outputs whose bias this tensor rank adds
  const Parameter* gate_up_bias_ = nullptr;
  const Parameter* down_bias_ = nullptr;
};

}  // namespace sheaf
