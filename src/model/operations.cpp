#include "model/operations.hpp"

#include "backend/registry.hpp"
#include "core/error.hpp"
#include "kernels/chunked_head.hpp"

namespace sheaf {

template <class Op, class Shape, class Make>
Op* Operations::cached(const Shape& shape, const Make& make) {
  auto& cache = std::get<Cache<Op, Shape>>(caches_);
  for (const auto& [known, operation] : cache) {
    if (known == shape) return operation.get();
  }
  return cache.emplace_back(shape, make()).second.get();
}

template <class Op, class Shape>
Op& Operations::choose(const char* name, Offer<Op> (Backend::*offer)(const Shape&), const Shape& shape) {
  return *cached<Op>(shape, [&] {
    Offer<Op> answer = (backend_.*offer)(shape);
    const std::string declined = answer.reason;
    if (!answer.operation) {
      if (!portable_) portable_ = make_backend("portable", backend_.device());
      answer = (*portable_.*offer)(shape);
    }
    if (!answer.operation) fail("no backend has {} for this model: {}", name, answer.reason);
    choices_.push_back({name, describe(*answer.operation), declined});
    return std::move(answer.operation);
  });
}

std::string Operations::describe(const Operation& operation) const {
  return operation.name() + (fp8_ && !operation.runs_in_fp8() ? " in bf16" : "");
}

void Operations::weigh(Part part, Index weights, const Operation* operation) {
  const auto index = static_cast<std::size_t>(part);
  weights_.at(index) += static_cast<double>(weights);
  if (operation != nullptr && operation->runs_in_fp8())
    fp8_weights_.at(index) += static_cast<double>(weights);
}

double Operations::fp8_share(Part part) const {
  const auto index = static_cast<std::size_t>(part);
  return fp8_weights_.at(index) > 0 ? fp8_weights_.at(index) / weights_.at(index) : 0;
}

Attention& Operations::attention(const char* name, const AttentionShape& shape) {
  return choose(name, &Backend::attention, shape);
}

DeltaMixer& Operations::delta_mixer(const DeltaShape& shape) {
  return choose("delta mixer", &Backend::delta_mixer, shape);
}

Experts& Operations::experts(ExpertsShape shape) {
  shape.fp8 = fp8_;
  Experts& experts = choose("experts", &Backend::experts, shape);
  weigh(Part::experts, shape.top_k * shape.hidden * shape.width, &experts);
  return experts;
}

Head& Operations::head(HeadShape shape, Communicator& tensor_ranks) {
  shape.fp8 = fp8_;
  const auto make_split = [&] {
    std::unique_ptr<Head> split = make_chunked_head(backend_, shape, &tensor_ranks);
    choices_.push_back({"head", describe(*split) + ", over a part of the vocabulary"});
    return split;
  };
  Head& head =
      tensor_ranks.size() == 1 ? choose("head", &Backend::head, shape) : *cached<Head>(shape, make_split);
  weigh(Part::head, shape.vocabulary * shape.hidden, &head);
  return head;
}

Fp8Linear* Operations::fp8_linear(const LinearShape& shape, bool may_round) {
  const auto make = [&] {
    Offer<Fp8Linear> offer = backend_.fp8_linear(shape);
    choices_.push_back({fmt::format("linear {} → {}", shape.inputs, shape.outputs),
                        offer.operation ? offer.operation->name()
                                        : fmt::format("{} in bf16, since {}", backend_.name(), offer.reason),
                        offer.operation ? offer.reason : ""});
    return std::move(offer.operation);
  };
  Fp8Linear* const linear = fp8_ && may_round ? cached<Fp8Linear>(shape, make) : nullptr;
  weigh(Part::products, shape.inputs * shape.outputs, linear);
  return linear;
}

void run(Attention& attention, const AttentionArgs& args) {
  const PartScope part(Part::attention, {args.q, args.k, args.v, args.out});
  attention.forward(args);
}

void run(Attention& attention, const AttentionArgs& args, const AttentionGrads& grads) {
  const PartScope part(Part::attention,
                       {args.q, args.k, args.v, args.out, grads.out, grads.q, grads.k, grads.v});
  attention.backward(args, grads);
}

void run(DeltaMixer& mixer, const DeltaArgs& args) {
  const PartScope part(Part::delta, {args.projected, args.out});
  mixer.forward(args);
}

void run(DeltaMixer& mixer, const DeltaArgs& args, const DeltaGrads& grads) {
  const PartScope part(Part::delta, {args.projected, grads.out, grads.projected});
  mixer.backward(args, grads);
}

}  // namespace sheaf
