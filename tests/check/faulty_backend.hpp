#pragma once

#include <cstdint>

#include "portable/backend.hpp"
#include "support/rig.hpp"

namespace sheaf::test {

enum class Fault : std::uint8_t { none, inexact, unrepeatable, overwrites, throws };

/// `portable`, with a fault in the backward pass of attention or of the experts.
class FaultyBackend final : public PortableBackend {
 public:
  FaultyBackend(Fault of_attention, Fault of_experts)
      : PortableBackend(test::device()), of_attention_(of_attention), of_experts_(of_experts) {}

  Offer<Attention> attention(const AttentionShape& shape) override {
    return {std::make_unique<Faulty<Attention, AttentionArgs, AttentionGrads>>(
        PortableBackend::attention(shape).operation, of_attention_, calls)};
  }

  Offer<Experts> experts(const ExpertsShape& shape) override {
    return {std::make_unique<FaultyExperts>(PortableBackend::experts(shape).operation, of_experts_, calls)};
  }

  int calls = 0;  ///< of both backward passes

 private:
  template <class Op, class Args, class Grads>
  struct Faulty : Op {
    std::unique_ptr<Op> right;
    Fault fault;
    int& calls;

    Faulty(std::unique_ptr<Op> operation, Fault kind, int& counter)
        : right(std::move(operation)), fault(kind), calls(counter) {}

    std::string name() const override { return "faulty"; }
    Index saved_bytes() const override { return right->saved_bytes(); }
    Index scratch_bytes() const override { return right->scratch_bytes(); }
    void forward(const Args& args) override { right->forward(args); }

    void backward(const Args& args, const Grads& given) override {
      ++calls;
      if (fault == Fault::throws) throw std::runtime_error("no kernel");
      Grads grads = given;
      Matrix last;
      if constexpr (std::is_same_v<Op, Experts>) {
        grads.accumulate = given.accumulate && fault != Fault::overwrites;
        last = grads.down;
      } else {
        last = grads.v;
      }
      right->backward(args, grads);
      std::vector<float> values = read(last);
      if (fault == Fault::unrepeatable) values.back() = static_cast<float>(calls) * 1e-20F;
      for (float& value : values) value *= fault == Fault::inexact ? 1.02F : 1;
      write(last, values);
    }
  };

  struct FaultyExperts final : Faulty<Experts, ExpertsArgs, ExpertsGrads> {
    using Faulty::Faulty;
    Index slot_alignment() const override { return right->slot_alignment(); }
  };

  Fault of_attention_;
  Fault of_experts_;
};

}  // namespace sheaf::test
