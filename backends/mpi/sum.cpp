#include "mpi/sum.hpp"

#include <algorithm>

namespace sheaf::mpi {
namespace {

template <class Stored, class Total = Stored>
void add_as(std::span<const void* const> terms, void* sum, Index count) {
  constexpr Index block = 512;
  Total totals[block];
  for (Index first = 0; first < count; first += block) {
    const Index length = std::min(block, count - first);
    const Stored* term = static_cast<const Stored*>(terms.front()) + first;
    for (Index i = 0; i < length; ++i) totals[i] = static_cast<Total>(term[i]);
    for (const void* next : terms.subspan(1)) {
      term = static_cast<const Stored*>(next) + first;
      for (Index i = 0; i < length; ++i) totals[i] += static_cast<Total>(term[i]);
    }
    Stored* const out = static_cast<Stored*>(sum) + first;
    for (Index i = 0; i < length; ++i) out[i] = static_cast<Stored>(totals[i]);
  }
}

}  // namespace

void add_terms(std::span<const void* const> terms, void* sum, Index count, Element element) {
  switch (element) {
    case Element::f32:
      return add_as<float>(terms, sum, count);
    case Element::bf16:
      return add_as<Bf16, float>(terms, sum, count);
    case Element::f64:
      return add_as<double>(terms, sum, count);
    case Element::i32:
      return add_as<std::uint32_t>(terms, sum, count);  // unsigned, so that overflow is defined
  }
}

}  // namespace sheaf::mpi
