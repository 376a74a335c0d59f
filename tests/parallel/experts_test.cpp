// Given routings through the exchange of expert parallelism.

#include "check/experts.hpp"

#include <bit>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <deque>
#include <fstream>

#include "backend/registry.hpp"
#include "core/random.hpp"
#include "kernels/rows.hpp"
#include "parallel/expert_exchange.hpp"
#include "support/paths.hpp"
#include "support/ranks.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

using check::ExpertsResults;
/// By layer: [rows, top_k].
using Routing = std::vector<std::vector<std::int32_t>>;

/// Layers of experts that all have the same weights and rows, and differ in their routing.
class Layers {
 public:
  Layers(World& ranks, const ParallelKeys& keys, const ExpertsShape& shape, Index layers, Index used_rows)
      : mesh_(ranks, device(), keys,
              {.layers = 1,
               .experts = shape.experts,
               .top_k = shape.top_k,
               .widths = {shape.width},
               .work = {1, 1}}),
        backend_(make_backend("auto", device())),
        capacity_(mesh_, shape, true),
        spread_(backend_->experts(capacity_.arrivals).operation),
        whole_(backend_->experts(shape).operation),
        problem_(own_problem(shape, used_rows, ranks.rank())),
        run_(device(), *whole_, problem_),
        table_(rig_.table(problem_.pieces, shape.rows)),
        weights_(rig_.array(problem_.probs)),
        overflow_(rig_.array<Overflow>({{}})) {
    // What travels as it is has no margin.
    for (Matrix* rows : {&run_.args.x, &run_.grads.out})
      *rows = rig_.matrix(shape.type, shape.rows, shape.hidden);
    run_.load(problem_);
    while (std::ssize(chosen_) < layers) chosen_.push_back(rig_.array(problem_.choices));
    Arena saved;
    Arena scratch;
    lay_out({}, saved, scratch);
    saved_ = rig_.poisoned(saved.peak());
    scratch_ = rig_.poisoned(scratch.peak());
  }

  /// Returns the flags of all ranks.
  Overflow forward(const Routing& routing, const ExpertRounds& rounds = {}, bool keeps_results = true) {
    Arena saved(saved_);
    Arena scratch(scratch_);
    lay_out(rounds, saved, scratch);
    device().fill(overflow_, 0, sizeof(Overflow));
    results_.assign(routing.size(), {});
    for (std::size_t layer = 0; layer < routing.size(); ++layer) {
      device().upload<std::int32_t>(chosen_[layer], routing[layer]);
      if (keeps_results) write(run_.args.out, problem_.out);
      exchanges_[layer].permute();
      exchanges_[layer].forward(run_.args.out, {});
      if (keeps_results) results_[layer].out = read(run_.args.out);
    }
    mesh_[Group::expert].all_reduce(overflow_, sizeof(Overflow) / sizeof(double), Element::f64);
    return device().download(overflow_, 1).front();
  }

  std::vector<ExpertsResults> backward() {
    const ExpertsGrads& all = run_.grads;
    const ExpertsGrads grads{all.out, all.x, all.prob, own(all.gate_up), own(all.down)};
    for (std::size_t layer = results_.size(); layer-- > 0;) {
      exchanges_[layer].backward(grads, {});
      results_[layer] = {results_[layer].out, read(grads.x),
                         device().download(grads.prob, std::ssize(problem_.probs)), read(grads.gate_up),
                         read(grads.down)};
    }
    return results_;
  }

  /// After `forward`: runs the backward pass, and holds both to this rank alone with all experts.
  void check_results(const Routing& routing) {
    const std::vector<ExpertsResults> results = backward();
    const double bound = check::experts_bound(problem_.shape.type);
    for (std::size_t layer = 0; layer < routing.size(); ++layer) {
      CAPTURE(layer);
      problem_.choices = routing[layer];
      run_.load(problem_);
      run_.enqueue();
      const ExpertsResults alone = run_.results();
      CHECK(relative_error(results[layer].out, alone.out) < bound);
      CHECK(relative_error(results[layer].x_grad, alone.x_grad) < bound);
      CHECK(relative_error(results[layer].share_grad, alone.share_grad) < bound);
      CHECK(relative_error(results[layer].gate_up_grad, own_sums(alone.gate_up_grad)) < bound);
      CHECK(relative_error(results[layer].down_grad, own_sums(alone.down_grad)) < bound);
    }
  }

 private:
  static check::ExpertsProblem own_problem(const ExpertsShape& shape, Index used_rows, int rank) {
    const std::vector<float> appeal(shape.experts, 1);
    check::ExpertsProblem problem(shape, pieces_of({used_rows}), appeal, 1 + rank);
    const check::ExpertsProblem first(shape, pieces_of({used_rows}), appeal, 1);
    std::tie(problem.gate_up, problem.down) = std::tie(first.gate_up, first.down);
    return problem;
  }

  Matrix own(const Matrix& all) const {
    const IndexRange rows = mesh_.own_range(all.rows, Group::expert);
    return all.row_range(rows.first, rows.count);
  }

  std::vector<float> own_sums(const std::vector<float>& all) const {
    Rig rig;
    float* const sums = rig.array(all);
    const IndexRange own = mesh_.own_range(std::ssize(all), Group::expert);
    mesh_[Group::expert].all_reduce(sums, std::ssize(all), Element::f32);
    return device().download(sums + own.first, own.count);
  }

  /// Twice, as the decoder does: to size the pool, and to use it.
  void lay_out(const ExpertRounds& rounds, Arena& saved, Arena& scratch) {
    SharedSlots pool;
    const auto make_all = [&](Arena& arena) {
      exchanges_.clear();
      for (std::int32_t* const chosen : chosen_) {
        const ExpertsArgs& all = run_.args;
        const ExpertsArgs routed{.x = all.x, .gate_up = own(all.gate_up), .down = own(all.down)};
        const ExpertExchange::Call call{table_, {chosen, weights_}, routed, rounds, overflow_};
        scratch.rewind(0);
        exchanges_.emplace_back(mesh_, capacity_, *spread_, call, arena, scratch, &pool,
                                std::ssize(exchanges_));
      }
    };
    Arena again = saved;
    make_all(saved);
    pool.bind(saved);
    make_all(again);
  }

  Rig rig_;
  Mesh mesh_;
  std::unique_ptr<Backend> backend_;
  ExpertCapacity capacity_;
  std::unique_ptr<Experts> spread_;
  std::unique_ptr<Experts> whole_;
  check::ExpertsProblem problem_;
  check::ExpertsRun run_;
  PieceTable table_;
  float* weights_;
  Overflow* overflow_;
  std::vector<std::int32_t*> chosen_;
  void* saved_ = nullptr;
  void* scratch_ = nullptr;
  std::deque<ExpertExchange> exchanges_;
  std::vector<ExpertsResults> results_;
};

/// In which the first rank gets `loads[layer]` times the mean, to within a choice of each sender.
Routing routing_with(const std::vector<double>& loads, const ExpertsShape& shape, int ranks, int sender) {
  const Index per_rank = shape.experts / ranks;
  Routing routing;
  for (const double load : loads) {
    const Random random = Random(sender).fork(routing.size());
    const auto until = [&](Index row) {
      return static_cast<Index>(load * static_cast<double>(row * shape.top_k) / ranks);
    };
    std::vector<std::int32_t>& choices = routing.emplace_back();
    for (Index row = 0; row < shape.rows; ++row) {
      const Index start = static_cast<Index>(random.bits(row) % 1000);
      for (Index j = 0; j < shape.top_k; ++j) {
        const bool is_first = j < until(row + 1) - until(row);
        choices.push_back(static_cast<std::int32_t>(
            is_first ? (start + j) % per_rank : per_rank + (start + 3 * j) % (shape.experts - per_rank)));
      }
    }
  }
  return routing;
}

constexpr ExpertsShape like_qwen{
    .type = DType::bf16, .experts = 64, .top_k = 8, .hidden = 24, .width = 16, .rows = 1024};

TEST_CASE("dispatch: a rank has room for 1.5 times the mean load, with 2.5 in its worst layer") {
  const Index waves = GENERATE(1, 2);
  const std::unique_ptr<World> ranks = sub_world(8);
  if (!ranks) return;
  Layers layers(*ranks, {.expert = 8, .expert_waves = waves}, like_qwen, 6, like_qwen.rows);
  const auto routing = [&](const std::vector<double>& loads) {
    return routing_with(loads, like_qwen, 8, ranks->rank());
  };
  const Routing busy = routing({2.5, 0.5, 1.5, 1, 1, 2.5});
  CHECK(layers.forward(busy).crowded == 0);
  layers.check_results(busy);

  // Too much for the pool, and for one layer.
  for (const Routing& over : {routing({2.5, 2.5, 2.5, 2.5, 2.5, 2.5}), routing({0, 8, 0})}) {
    const Overflow first = layers.forward(over);
    CHECK(first.lost > 0);
    CHECK(first.unsent == 0);
    const Overflow again = layers.forward(over, {1, 4});
    CHECK(again.lost == 0);
    CHECK(again.crowded > 0);
    layers.check_results(over);
  }
}

TEST_CASE("dispatch: rounds that are not needed change no bit") {
  // With two choices the rows are packed, and with three waves some of them have no row in use.
  const auto [top_k, waves] = GENERATE(table<Index, Index>({{8, 2}, {2, 1}, {2, 3}}));
  const std::unique_ptr<World> ranks = sub_world(4);
  if (!ranks) return;
  ExpertsShape shape = like_qwen;
  std::tie(shape.top_k, shape.rows) = std::pair(top_k, 202);
  Layers layers(*ranks, {.expert = 4, .expert_capacity = 1.25, .expert_waves = waves}, shape, 2, 131);
  const Routing routing = routing_with({1.2, 0.9}, shape, 4, ranks->rank());
  CHECK(layers.forward(routing).crowded == 0);
  const std::vector<ExpertsResults> once = layers.backward();
  CHECK(layers.forward(routing, {4, 4}).crowded == 0);
  for (std::size_t layer = 0; const ExpertsResults& results : layers.backward()) {
    for (const auto part : {&ExpertsResults::out, &ExpertsResults::x_grad, &ExpertsResults::share_grad,
                            &ExpertsResults::gate_up_grad, &ExpertsResults::down_grad})
      CHECK(same_bits(results.*part, once[layer].*part));
    ++layer;
  }

  const Routing to_one = routing_with({4, 4}, shape, 4, ranks->rank());
  CHECK((layers.forward(to_one).unsent > 0) == (top_k == 2));
  CHECK(layers.forward(to_one, {2, 2}).lost == 0);
  layers.check_results(to_one);
}

// See fixtures/make_routing.py.
TEST_CASE("dispatch: Granite's routing on real text overflows in no step of 100") {
  constexpr Index documents = 12;
  constexpr Index depth = 24;
  constexpr ExpertsShape shape{
      .type = DType::bf16, .experts = 32, .top_k = 8, .hidden = 8, .width = 8, .rows = 512};
  const int size = GENERATE(4, 8);
  const std::unique_ptr<World> ranks = sub_world(size);
  if (!ranks) return;
  std::ifstream file(source_dir() / "tests/fixtures/routing/granite.bin", std::ios::binary);
  std::vector<Routing> recorded(documents, Routing(depth));
  for (Routing& document : recorded) {
    for (std::vector<std::int32_t>& layer : document) {
      std::array<std::uint32_t, shape.rows> masks{};
      REQUIRE(file.read(reinterpret_cast<char*>(masks.data()), sizeof masks));
      for (std::uint32_t mask : masks) {
        for (; mask != 0; mask &= mask - 1) layer.push_back(std::countr_zero(mask));
      }
      REQUIRE(std::ssize(layer) == shape.rows * shape.top_k);
    }
  }

  Layers layers(*ranks, {.expert = size}, shape, depth, shape.rows);
  const Random random(ranks->rank());
  Index overflows = 0;
  // In the first steps all ranks have the same document, so that no two even each other out.
  for (Index step = 0; step < 100; ++step)
    overflows += layers.forward(recorded[step < documents ? step : random.bits(step) % documents], {}, false)
                     .crowded != 0;
  CHECK(overflows == 0);
  layers.forward(recorded[ranks->rank()]);
  layers.check_results(recorded[ranks->rank()]);
}

}  // namespace
}  // namespace sheaf::test
