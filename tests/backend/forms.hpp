#pragma once

#include <catch2/catch_test_macros.hpp>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/registry.hpp"
#include "support/rig.hpp"

#ifdef SHEAF_WITH_CUDA
#include "cuda/backend.hpp"
#endif

namespace sheaf::test {

/// One way to run an operation: a backend's own choice, or one of the other forms that it has.
template <class Op, class Shape>
struct FormOf {
  std::string label;
  std::shared_ptr<Backend> backend;
  std::function<Offer<Op>(const Shape&)> make;
};

/// Each backend's own choice, so `portable` comes last.
template <class Op, class Shape>
std::vector<FormOf<Op, Shape>> backend_forms(Offer<Op> (Backend::*make)(const Shape&)) {
  std::vector<FormOf<Op, Shape>> forms;
  for (const std::string& name : backend_names()) {
    const std::shared_ptr backend = make_backend(name, device());
    forms.push_back({name, backend, [backend, make](const Shape& shape) { return (*backend.*make)(shape); }});
  }
  return forms;
}

#ifdef SHEAF_WITH_CUDA
/// This GPU, with the paths of one that has `compute_capability`. At 120, our kernels run with `mma.sync`.
inline cuda::Context posing_as(int compute_capability) {
  cuda::Context context = cuda::context_of(device());
  context.compute_capability = compute_capability;
  return context;
}

/// The cuda backend in `context`. Its operations must have `path` in their names.
template <class Op, class Shape>
FormOf<Op, Shape> cuda_form(const std::string& label, Offer<Op> (Backend::*make)(const Shape&),
                            const cuda::Context& context, const std::string& path = "") {
  const std::shared_ptr backend = cuda::make_backend(device(), context);
  return {label, backend, [=](Shape shape) {
            if constexpr (requires { shape.fp8; }) shape.fp8 = context.tuning.always_fp8;
            Offer<Op> offer = (*backend.*make)(shape);
            if (offer.operation && shape.type == DType::bf16) {
              CAPTURE(label, offer.operation->name(), path);
              CHECK(offer.operation->name().find(path) != std::string::npos);
              CHECK(offer.operation->runs_in_fp8() == context.tuning.always_fp8);
            }
            return offer;
          }};
}
#endif

/// Calls `visit(form, operation)` for every form that takes the shape. Only fp32 may be declined.
template <class Op, class Shape, class Visit>
void for_each_offer(const std::vector<FormOf<Op, Shape>>& forms, const Shape& shape, Visit visit) {
  for (const auto& form : forms) {
    const Offer<Op> offer = form.make(shape);
    CAPTURE(form.label, offer.reason, name_of(shape.type));
    if (offer.operation) {
      visit(form, *offer.operation);
    } else {
      CHECK((shape.type == DType::f32 && !offer.reason.empty()));
    }
  }
}

/// Rows so far apart that the last starts beyond 2^31 values. The memory between them is never touched, so a
/// host does not commit it. `windows` matrices of up to `cols` columns lie side by side.
class FarRows {
 public:
  FarRows(Index rows, Index cols, Index windows)
      : cols_(round_up(cols, 8)),
        all_{nullptr, DType::bf16, rows, cols_ * windows, round_up((Index{1} << 31) / (rows - 1) + 1, 8)},
        block_(device().allocate("Test::far_rows", ((rows - 1) * all_.stride + all_.cols) * 2)) {
    all_.data = block_.get();
  }

  /// A copy of `near` in the next window.
  Matrix spread(const Matrix& near) {
    const Matrix far = all_.col_range(cols_ * used_++, near.cols);
    copy(far, near);
    return far;
  }

  static void copy(const Matrix& to, const Matrix& from) {
    for (Index row = 0; row < to.rows; ++row) {
      device().copy(to.row_range(row, 1).data, from.row_range(row, 1).data, to.cols * size_of(to.type));
    }
  }

 private:
  Index cols_;
  Index used_ = 0;
  Matrix all_;
  Device::Block block_;
};

/// One of the runs in src/check, on the tests' device.
template <class Run>
struct RunOn : Run {
  template <class Op, class Problem>
  RunOn(Op& operation, const Problem& problem) : Run(device(), operation, problem) {}

  auto operator()() const {
    this->enqueue();
    return this->results();
  }
};

/// Returns the codes, and leaves `weight` without its data.
inline void* hold_in_fp8(Backend& backend, Rig& rig, Matrix& weight) {
  void* const codes = rig.poisoned(backend.fp8_bytes(weight.rows, weight.cols));
  backend.hold_in_fp8(weight, codes);
  weight.data = nullptr;
  return codes;
}

inline std::vector<float> sum_of(std::vector<float> a, const std::vector<float>& b) {
  for (std::size_t i = 0; i < a.size(); ++i) a[i] += b[i];
  return a;
}

inline bool all_zero(const Matrix& matrix) {
  return read(matrix) == std::vector<float>(matrix.rows * matrix.cols);
}

}  // namespace sheaf::test
