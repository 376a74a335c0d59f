#include "checkpoint/hf/expert_order.hpp"

#include <algorithm>

#include "checkpoint/stored_type.hpp"
#include "model/tuning.hpp"

namespace sheaf {

ExpertOrder::ExpertOrder(const TensorNames& names, const std::string& name, const std::vector<Index>& shape)
    : shape_(shape),
      interleaves_(names.interleaves_experts && name.find(".experts.gate_up_proj") != std::string::npos &&
                   !name.ends_with(lora_a_suffix)),
      transposes_(names.interleaves_experts && shape.size() == 3 && !is_adapter(name)) {}

std::vector<Index> ExpertOrder::stored_shape() const {
  return transposes_ ? std::vector{shape_[0], shape_[2], shape_[1]} : shape_;
}

void ExpertOrder::move(const float* from, float* to, bool to_own) const {
  constexpr Index strip = 16;  // of inputs, so that both sides move whole cache lines
  const Index outputs = shape_[1];
  const Index inputs = shape_.size() == 3 ? shape_[2] : 1;
  for (Index first = 0; first < inputs; first += strip) {
    for (Index output = 0; output < outputs; ++output) {
      const Index place = interleaves_ ? output % (outputs / 2) * 2 + output / (outputs / 2) : output;
      for (Index input = first; input < std::min(first + strip, inputs); ++input) {
        const Index own = output * inputs + input;
        const Index stored = transposes_ ? input * outputs + place : place * inputs + input;
        to[to_own ? own : stored] = from[to_own ? stored : own];
      }
    }
  }
}

TensorReader ExpertOrder::reordered(TensorReader source, bool to_own) const {
  if (!interleaves_ && !transposes_) return source;
  const auto shared = std::make_shared<const TensorReader>(std::move(source));
  const Index size = elements_of(shape_) / shape_[0];
  return [order = *this, shared, size, to_own](Index first, std::span<float> values) {
    const auto read_expert = [&](Index expert, float* to) {
      std::vector<float> from(size);
      (*shared)(expert* size, from);
      order.move(from.data(), to, to_own);
    };
    // An expert is read in several calls. A source that reorders too is asked for whole ones, and leaves this
    // alone.
    thread_local std::weak_ptr<const TensorReader> kept_source;
    thread_local Index kept_expert = 0;
    thread_local std::vector<float> kept;
    for (Index done = 0, count = 0; done < std::ssize(values); done += count) {
      const Index expert = (first + done) / size;
      const Index offset = (first + done) % size;
      count = std::min(size - offset, std::ssize(values) - done);
      if (count == size) {
        read_expert(expert, &values[done]);
        continue;
      }
      if (kept_source.lock() != shared || kept_expert != expert) {
        kept_source.reset();
        kept.resize(size);
        read_expert(expert, kept.data());
        kept_source = shared;
        kept_expert = expert;
      }
      std::copy_n(&kept[offset], count, &values[done]);
    }
  };
}

}  // namespace sheaf
