#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <functional>
#include <limits>

#include "delta_reference.hpp"
#include "forms.hpp"

namespace sheaf::test {
namespace {

using Case = check::DeltaProblem;
using Run = RunOn<check::DeltaRun>;

constexpr auto tolerance_of = check::delta_bound;

DeltaShape shape_of(DType type, Index key_heads, Index value_heads, Index size) {
  return {
      .type = type, .key_heads = key_heads, .value_heads = value_heads, .key_size = size, .value_size = size};
}

/// Calls `visit(value, column)` for the entries of a dense matrix in a piece's rows.
template <class Visit>
void for_each_entry(std::vector<float>& values, Index cols, const Piece& piece, Visit visit) {
  for (Index i = piece.first_row * cols; i < (piece.first_row + piece.length) * cols; ++i)
    visit(values[i], i % cols);
}

Case make_case(const DeltaShape& shape, const std::vector<Piece>& pieces, float a_log = -4) {
  return {shape, pieces, a_log};
}

/// Lengths round the convolution's width and the chunk's, an empty slot, and gaps.
std::vector<Piece> odd_pieces() { return pieces_of({1, 2, 0, 3, 63, 64, 65, 200, 4, 128}, 3); }

DeltaResult run(DeltaMixer& mixer, const Case& c) {
  Run once(mixer, c);
  once.enqueue();
  return once.result();
}

/// Every backend's mixer for a shape. Only fp32 and unusual sizes may be declined, and never by `portable`.
void for_each_mixer(const DeltaShape& shape, const std::function<void(Backend&, DeltaMixer&)>& visit) {
  CAPTURE(name_of(shape.type), shape.key_heads, shape.value_heads, shape.key_size, shape.conv_width);
  const auto take = [&](Backend& backend, const Offer<DeltaMixer>& offer) {
    CAPTURE(backend.name(), offer.reason);
    if (!offer.operation) {
      CHECK_FALSE(offer.reason.empty());
      CHECK((backend.name() != "portable" && (shape.type == DType::f32 || shape.key_size % 64 != 0)));
      return;
    }
    CAPTURE(offer.operation->name());
    visit(backend, *offer.operation);
  };
  for (const std::string& name : backend_names()) {
    const auto backend = make_backend(name, device());
    take(*backend, backend->delta_mixer(shape));
#ifdef SHEAF_WITH_CUDA
    if (name != "cuda") continue;
    // Blackwell's kernels, and so few blocks that each takes several documents and chunks.
    for (const auto& [capability, multiprocessors] : {std::pair{103, 1}, {90, 1}, {90, 6}, {90, 10}}) {
      cuda::Context context = posing_as(capability);
      context.multiprocessors = multiprocessors;
      const auto other = cuda::make_backend(device(), context);
      take(*other, other->delta_mixer(shape));
    }
#endif
  }
}

void check_close(const DeltaShape& shape, const DeltaResult& actual, const DeltaResult& expected,
                 double tolerance) {
  const auto wanted = tensors_of(shape, expected);
  auto next = wanted.begin();
  for (const check::Tensor& tensor : tensors_of(shape, actual)) {
    INFO(tensor.name);
    CHECK(relative_error(tensor.values, next++->values, 1e-6) < tolerance);
  }
}

void check_same_bits(const DeltaShape& shape, const DeltaResult& actual, const DeltaResult& expected) {
  const auto wanted = tensors_of(shape, expected);
  auto next = wanted.begin();
  for (const check::Tensor& tensor : tensors_of(shape, actual)) {
    INFO(tensor.name);
    CHECK(same_bits(tensor.values, next++->values));
  }
}

void check_against_reference(const Case& c, double tolerance) {
  const DeltaResult expected = reference_delta(c.shape, c.pieces, c.inputs, c.d_out);
  for_each_mixer(c.shape, [&](Backend&, DeltaMixer& mixer) {
    check_close(c.shape, run(mixer, c), expected, tolerance);
  });
}

TEST_CASE("The delta reference's gradients are its finite differences") {
  const Case c = make_case(shape_of(DType::f32, 1, 2, 3), pieces_of({7, 2}, 1), -1);
  const DeltaValues grads = reference_delta(c.shape, c.pieces, c.inputs, c.d_out).grads;
  for (const auto member : {&DeltaValues::projected, &DeltaValues::conv, &DeltaValues::a_log,
                            &DeltaValues::dt_bias, &DeltaValues::norm}) {
    constexpr float step = 1.0F / 1024;
    std::vector<float> slopes((grads.*member).size());
    for (std::size_t i = 0; i < slopes.size(); ++i) {
      double difference = 0;
      for (const float sign : {1.0F, -1.0F}) {
        DeltaValues moved = c.inputs;
        (moved.*member)[i] += sign * step;
        const std::vector<float> out = reference_delta(c.shape, c.pieces, moved, c.d_out).out;
        for (std::size_t j = 0; j < out.size(); ++j) difference += double{sign} * out[j] * c.d_out[j];
      }
      slopes[i] = static_cast<float>(difference / (2 * step));
    }
    CHECK(relative_error(grads.*member, slopes) < 5e-3);
  }
}

TEST_CASE("The delta mixer follows the token-by-token rule at any decay") {
  const DType type = GENERATE(DType::f32, DType::bf16);
  const float a_log = GENERATE(-12.0F, -3.0F, 2.0F);
  CAPTURE(a_log);
  check_against_reference(make_case(shape_of(type, 1, 2, 128), odd_pieces(), a_log), tolerance_of(type));
}

TEST_CASE("The delta mixer gates its output by the sigmoid if the shape says so") {
  DeltaShape shape = shape_of(GENERATE(DType::f32, DType::bf16), 1, 2, GENERATE(64, 128));
  shape.sigmoid_gate = true;
  check_against_reference(make_case(shape, odd_pieces()), tolerance_of(shape.type));
}

TEST_CASE("The delta mixer takes other head counts, sizes and convolutions") {
  const DType type = GENERATE(DType::f32, DType::bf16);
  DeltaShape shape =
      GENERATE_COPY(shape_of(type, 3, 3, 128), shape_of(type, 1, 5, 64), shape_of(type, 2, 4, 20));
  if (shape.key_size == 20) shape.value_size = 12;
  if (shape.key_size == 64) shape.conv_width = 3;
  check_against_reference(make_case(shape, pieces_of({0, 131, 17, 0})), tolerance_of(type));
}

TEST_CASE("The delta mixer keeps its precision through a long document that forgets little") {
  const DeltaShape shape = shape_of(DType::bf16, GENERATE(4, 2), 4, 64);
  check_against_reference(make_case(shape, pieces_of({1250, 70}), -7), tolerance_of(DType::bf16));
}

TEST_CASE("The delta mixer takes one long document among many short ones") {
  std::vector<Index> lengths(46, 3);
  lengths[20] = 1990;
  check_against_reference(make_case(shape_of(DType::bf16, 1, 2, 64), pieces_of(lengths)),
                          tolerance_of(DType::bf16));
}

TEST_CASE(
    "The delta mixer keeps its precision where all gates are nearly shut and the norm's weights small") {
  Case c = make_case(shape_of(DType::bf16, 2, 4, 64), pieces_of({200}));
  for (float& weight : c.inputs.norm) weight /= 16;
  for_each_entry(c.inputs.projected, c.shape.projected_width(), c.pieces[0], [&](float& value, Index col) {
    if (col >= c.shape.z_column() && col < c.shape.b_column())
      value = static_cast<float>(Bf16(value / 2 - 9));
  });
  check_against_reference(c, tolerance_of(DType::bf16));
}

TEST_CASE("The delta mixer has gradients where its gate or its norm's weight is zero") {
  Case c = make_case(shape_of(DType::bf16, 1, 2, 64), pieces_of({90}));
  for (std::size_t i = 0; i < c.inputs.norm.size(); i += 3) c.inputs.norm[i] = 0;
  for_each_entry(c.inputs.projected, c.shape.projected_width(), c.pieces[0], [&](float& value, Index col) {
    if (col >= c.shape.z_column() && col < c.shape.b_column() && value < 0.5F) value = value < -1 ? -100 : 0;
  });
  check_against_reference(c, tolerance_of(DType::bf16));
}

TEST_CASE("The delta mixer is stable when rows that forget everything mix with rows that forget nothing") {
  const DType type = GENERATE(DType::f32, DType::bf16);
  Case c = make_case(shape_of(type, 1, 4, 64), pieces_of({150}), -2);
  for_each_entry(c.inputs.projected, c.shape.projected_width(), c.pieces[0], [&](float& value, Index col) {
    if (col >= c.shape.b_column() && std::abs(value) > 1.5F) value = std::copysign(32768.0F, value);
  });
  check_against_reference(c, tolerance_of(type));
}

TEST_CASE("The delta mixer is stable with nearly equal keys, full updates and no decay") {
  const DType type = GENERATE(DType::f32, DType::bf16);
  Case c = make_case(shape_of(type, 1, 2, 128), pieces_of({300}), -12);
  const std::vector<float> common = normal_values(c.shape.projected_width(), 7);
  for_each_entry(c.inputs.projected, c.shape.projected_width(), c.pieces[0], [&](float& value, Index col) {
    if (col >= c.shape.key_width() && col < 2 * c.shape.key_width()) value = common[col] + value / 16;
    if (col >= c.shape.b_column() && col < c.shape.a_column()) value += 4;
    value = static_cast<float>(Bf16(value));
  });
  // The rule acts on the keys' small differences, which magnifies their rounding.
  check_against_reference(c, 3 * tolerance_of(type));
}

TEST_CASE("Every delta mixer matches the portable one on many documents") {
  std::vector<Index> lengths = {700};
  for (Index i = 0; i < 140; ++i) lengths.push_back(i % 20 == 0 ? 70 + i : i % 4);
  const Case c = make_case(shape_of(DType::bf16, 2, 4, 64), pieces_of(lengths));
  const auto portable = make_backend("portable", device());
  const DeltaResult expected = run(*portable->delta_mixer(c.shape).operation, c);
  for_each_mixer(c.shape, [&](Backend&, DeltaMixer& mixer) {
    check_close(c.shape, run(mixer, c), expected, tolerance_of(DType::bf16));
  });
}

TEST_CASE("A delta mixer takes a smaller table than it was made for") {
  const Case c = make_case(shape_of(DType::bf16, 1, 2, 64), pieces_of({70, 9}));
  std::vector<DeltaResult> tight;
  for_each_mixer(c.shape, [&](Backend&, DeltaMixer& mixer) { tight.push_back(run(mixer, c)); });
  DeltaShape roomy = c.shape;
  roomy.rows = 500;
  roomy.slots = 7;
  auto expected = tight.begin();
  for_each_mixer(roomy, [&](Backend&, DeltaMixer& mixer) {
    check_close(c.shape, run(mixer, c), *expected++,
                1e-5);  // only the order of the parameters' sums may differ
  });
}

TEST_CASE("Nothing crosses a document's edge in the delta mixer") {
  const Case c = make_case(shape_of(DType::bf16, 1, 2, 128), pieces_of({3, 2, 64, 70, 1, 66}), -8);
  const Index width = c.shape.projected_width();
  const Index out_width = c.shape.value_width();
  const std::size_t parity = GENERATE(0U, 1U);
  const auto fill_others = [&](std::vector<float>& values, Index cols, float filler) {
    for (std::size_t i = parity; i < c.pieces.size(); i += 2) {
      for_each_entry(values, cols, c.pieces[i], [&](float& value, Index) { value = filler; });
    }
  };
  for_each_mixer(c.shape, [&](Backend&, DeltaMixer& mixer) {
    const auto without_others = [&](const Case& changed) {
      DeltaResult result = run(mixer, changed);
      fill_others(result.out, out_width, 0);
      fill_others(result.grads.projected, width, 0);
      return result;
    };
    const DeltaResult expected = without_others(c);

    Case poisoned = c;
    fill_others(poisoned.inputs.projected, width, std::numeric_limits<float>::quiet_NaN());
    fill_others(poisoned.d_out, out_width, std::numeric_limits<float>::quiet_NaN());
    const DeltaResult beside_nan = without_others(poisoned);
    CHECK(same_bits(beside_nan.out, expected.out));
    CHECK(same_bits(beside_nan.grads.projected, expected.grads.projected));

    // A document without a loss gets exactly no gradient from its neighbours'.
    Case silent = c;
    fill_others(silent.d_out, out_width, 0);
    CHECK(relative_error(run(mixer, silent).grads.projected, expected.grads.projected) == 0);
  });
}

TEST_CASE("The delta mixer writes zeros to unused rows, even if all are") {
  const Case c =
      make_case(shape_of(DType::bf16, 1, 2, 128), GENERATE(pieces_of({0, 0}), pieces_of({5, 0, 64}, 70)));
  for_each_mixer(c.shape, [&](Backend&, DeltaMixer& mixer) {
    DeltaResult result = run(mixer, c);
    for (const Piece& piece : c.pieces) {
      for_each_entry(result.out, c.shape.value_width(), piece, [](float& value, Index) { value = 0; });
      for_each_entry(result.grads.projected, c.shape.projected_width(), piece,
                     [](float& value, Index) { value = 0; });
    }
    for (const auto& [name, values, accumulates] : tensors_of(c.shape, result)) {
      const bool by_row = std::ssize(values) % c.shape.rows == 0;
      if (!by_row && c.pieces[0].length > 0) continue;
      INFO(name);
      CHECK(std::ranges::count(values, 0.0F) == std::ssize(values));
    }
  });
}

TEST_CASE("The delta mixer repeats bit for bit, whatever its memory held, and accumulates") {
  const Case c = make_case(shape_of(DType::bf16, 1, 2, 128), odd_pieces());
  for_each_mixer(c.shape, [&](Backend&, DeltaMixer& mixer) {
    DeltaResult expected = run(mixer, c);
    Run again(mixer, c);
    again.clear();
    for (int repeat = 0; repeat < 2; ++repeat) {
      again.enqueue();
      check_same_bits(c.shape, again.result(), expected);
      again.load(c);
    }
    again.grads.accumulate = true;
    again.enqueue();
    for (auto* values :
         {&expected.grads.conv, &expected.grads.a_log, &expected.grads.dt_bias, &expected.grads.norm}) {
      for (float& value : *values) value *= 2;
    }
    check_close(c.shape, again.result(), expected, 1e-5);
  });
}

TEST_CASE("The delta mixer's frozen parameters get no gradient, and change no other result") {
  const Case c = make_case(shape_of(DType::bf16, 1, 2, 64), pieces_of({70, 9}));
  const unsigned frozen = GENERATE(1U, 2U, 4U, 8U, 9U, 15U);  // a bit for each parameter
  CAPTURE(frozen);
  for_each_mixer(c.shape, [&](Backend&, DeltaMixer& mixer) {
    DeltaResult expected = run(mixer, c);
    Run some(mixer, c);
    const DeltaValues before = some.result().grads;
    const DeltaParameters all = some.grads.parameters;
    for (unsigned bit = 1;
         const auto& [grad, values] : {std::pair{&DeltaParameters::conv, &DeltaValues::conv},
                                       {&DeltaParameters::a_log, &DeltaValues::a_log},
                                       {&DeltaParameters::dt_bias, &DeltaValues::dt_bias},
                                       {&DeltaParameters::norm, &DeltaValues::norm}}) {
      if ((frozen & bit) != 0) {
        some.grads.parameters.*grad = nullptr;
        expected.grads.*values = before.*values;
      }
      bit *= 2;
    }
    some.enqueue();
    some.grads.parameters = all;
    check_same_bits(c.shape, some.result(), expected);
  });
}

TEST_CASE("One captured delta mixer replays for other tables") {
  if (!make_backend("auto", device())->can_capture()) SKIP("no backend of this build captures graphs");
  DeltaShape shape = shape_of(DType::bf16, 2, 4, 128);
  shape.rows = 400;
  const Case first = make_case(shape, pieces_of({64, 64, 64, 64}));
  for_each_mixer(first.shape, [&](Backend& backend, DeltaMixer& mixer) {
    if (!backend.can_capture()) return;
    Run replayed(mixer, first);
    replayed.enqueue();
    const auto graph = backend.capture([&] { replayed.enqueue(); });
    for (const auto& pieces :
         {pieces_of({390, 0, 0, 0}), pieces_of({0, 2, 129, 65}, 9), pieces_of({0, 0, 0, 0})}) {
      const Case other = make_case(shape, pieces);
      replayed.load(other);
      graph->replay();
      check_same_bits(other.shape, replayed.result(), run(mixer, other));
    }
  });
}

}  // namespace
}  // namespace sheaf::test
