#pragma once

#include <Kokkos_Core.hpp>
#include <cstdint>
#include <sheaf/detail/view_info.hpp>
#include <type_traits>

namespace sheaf {
inline namespace api {

/// Two bytes on every platform. Kokkos's `bhalf_t` serves as well on a GPU, but is a float in host builds.
struct bfloat16 {
  std::uint16_t bits;

  bfloat16() = default;

  /// To the nearest, ties to even.
  KOKKOS_FUNCTION explicit bfloat16(float value) {
    const auto word = Kokkos::bit_cast<std::uint32_t>(value);
    const bool is_nan = (word << 1) > 0xff000000U;
    bits =
        static_cast<std::uint16_t>((is_nan ? word | 0x400000U : word + 0x7fffU + ((word >> 16) & 1U)) >> 16);
  }

  KOKKOS_FUNCTION explicit operator float() const {
    return Kokkos::bit_cast<float>(std::uint32_t{bits} << 16);
  }
};

/// Stands for a `Kokkos::View` in a call, and owns nothing. The first index is the row. Each row is
/// contiguous, as with `Kokkos::LayoutRight`, but the view may be some columns of a wider one.
class ConstAnyView {
 public:
  template <class Data, class... Properties>
  ConstAnyView(const Kokkos::View<Data, Properties...>& view) {
    using View = Kokkos::View<Data, Properties...>;
    using Element = typename View::non_const_value_type;
    using Memory = typename View::memory_space;
    static_assert(View::rank() >= 1 && View::rank() <= 3, "Sheaf takes views with one to three indices");
    static_assert(std::is_trivially_copyable_v<Element>, "Sheaf moves a view's elements as bytes");

    info_.data = const_cast<Element*>(view.data());
    info_.element_bytes = sizeof(Element);
    if constexpr (std::is_same_v<Element, float>) {
      info_.type = ElementType::fp32;
    } else if constexpr (std::is_same_v<Element, bfloat16> ||
                         std::is_same_v<Element, Kokkos::Experimental::bhalf_t>) {
      info_.type = ElementType::bf16;
    }
    info_.rank = static_cast<int>(View::rank());
    for (int index = 0; index < info_.rank; ++index) {
      info_.extents[index] = static_cast<std::int64_t>(view.extent(index));
      info_.strides[index] = static_cast<std::int64_t>(view.stride(index));
    }
    info_.memory_space = Memory::name();
    info_.is_reachable = Kokkos::SpaceAccessibility<Kokkos::DefaultExecutionSpace, Memory>::accessible;
  }

  const views::Info& info() const { return info_; }

 private:
  views::Info info_;
};

/// One that the call may write to.
class AnyView : public ConstAnyView {
 public:
  template <class Data, class... Properties>
  AnyView(const Kokkos::View<Data, Properties...>& view) : ConstAnyView(view) {
    static_assert(!std::is_const_v<typename Kokkos::View<Data, Properties...>::value_type>,
                  "Sheaf writes to this view, so its elements cannot be const");
  }
};

}  // namespace api
}  // namespace sheaf
