#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <numeric>
#include <tuple>

#include "attention_reference.hpp"
#include "core/random.hpp"
#include "forms.hpp"

namespace sheaf::test {
namespace {

using Problem = AttentionProblem;
using Results = AttentionResults;
using Run = RunOn<check::AttentionRun>;
using Form = FormOf<Attention, AttentionShape>;
using check::used_rows_of;
using check::whole_documents;
using check::with_tables;

constexpr auto tolerance = check::attention_bound;

/// `portable` comes last.
std::vector<Form> forms([[maybe_unused]] const AttentionShape& shape) {
  std::vector<Form> all = backend_forms(&Backend::attention);
#ifdef SHEAF_WITH_CUDA
  const auto add = [&](const char* label, const cuda::Context& context, const char* path = "") {
    all.insert(all.begin() + 1, cuda_form(label, &Backend::attention, context, path));
  };
  cuda::Context context = posing_as(120);
  add("cuda with cuDNN's forward pass", context);
  context.cudnn_version = 0;
  add("cuda with mma.sync", context, "(mma.sync)");
  context.compute_capability = cuda::context_of(device()).compute_capability;
  context.tuning.score_bytes = 300'000;
  add("cuda in many rounds", context);
  context = posing_as(103);
  context.cudnn_version = 92500;  // on Hopper, earlier ones take heads of 256 too
  const Index longest = round_up(shape.longest, 128);
  context.tuning.cudnn_spare_bytes += shape.query_slots * shape.query_heads * longest * longest * 2;
  add("cuda with cuDNN's backward pass", context);
#endif
  return all;
}

/// Calls `visit(form, operation)` for every form that takes the shape. All take these tests' shapes in bf16.
template <class Visit>
void for_each_form(const AttentionShape& shape, Visit visit) {
  CAPTURE(shape.head_size, shape.query_heads, shape.kv_heads, shape.causal);
  for_each_offer(forms(shape), shape, visit);
}

void check_close(const Results& got, const Results& expected, double limit) {
  CHECK(relative_error(got.out, expected.out) < limit);
  CHECK(relative_error(got.q_grad, expected.q_grad) < limit);
  CHECK(relative_error(got.k_grad, expected.k_grad) < limit);
  CHECK(relative_error(got.v_grad, expected.v_grad) < limit);
  CHECK(relative_error(got.sink_grads, expected.sink_grads) < limit);
}

void check_same_bits(const Results& got, const Results& expected) {
  CHECK(same_bits(got.out, expected.out));
  CHECK(same_bits(got.q_grad, expected.q_grad));
  CHECK(same_bits(got.k_grad, expected.k_grad));
  CHECK(same_bits(got.v_grad, expected.v_grad));
  CHECK(same_bits(got.sink_grads, expected.sink_grads));
}

void check_unused_rows(const Results& got, const Problem& p) {
  const Index query_cols = p.shape.query_heads * p.shape.head_size;
  const Index key_cols = p.shape.kv_heads * p.shape.head_size;
  check_same_bits(
      got, {used_rows_of(got.out, p.queries, query_cols), used_rows_of(got.q_grad, p.queries, query_cols),
            used_rows_of(got.k_grad, p.keys, key_cols), used_rows_of(got.v_grad, p.keys, key_cols),
            used_rows_of(got.sink_grads, p.queries, std::ssize(p.sinks))});
}

/// Holds `portable` to the definition, and every other form to `portable`.
void check_forms(const Problem& problem) {
  const Results portable =
      Run(*backend_forms(&Backend::attention).back().make(problem.shape).operation, problem)();
  const Results exact = attention_in_double(problem);
  for_each_form(problem.shape, [&](const Form& form, Attention& attention) {
    const bool is_portable = form.label == "portable";
    const Results got = is_portable ? portable : Run(attention, problem)();
    check_close(got, is_portable ? exact : portable, tolerance(problem.shape.type));
    check_unused_rows(got, problem);
  });
}

/// Lengths around the kernels' tiles, with empty slots at both ends and between.
std::vector<Index> odd_lengths() { return {0, 1, 63, 0, 0, 300, 64, 129, 2, 0}; }
constexpr Index odd_rows = 601;

TEST_CASE("attention matches its definition on whole documents", "[attention]") {
  const auto [type, query_heads, kv_heads, head_size] = GENERATE(table<DType, Index, Index, Index>({
      {DType::f32, 4, 2, 20},
      {DType::f32, 1, 1, 72},
      {DType::bf16, 6, 2, 64},
      {DType::bf16, 2, 2, 72},
      {DType::bf16, 2, 1, 128},
      {DType::bf16, 2, 2, 184},
      {DType::bf16, 2, 1, 256},
      {DType::bf16, 3, 1, 16},
  }));
  const bool causal = GENERATE(true, false);
  check_forms(whole_documents({type, query_heads, kv_heads, head_size, causal}, odd_lengths(), causal ? 3 : 0,
                              odd_rows));
}

TEST_CASE("sparse attention sees the blocks that a stable sort picks", "[attention]") {
  AttentionShape shape{GENERATE(DType::f32, DType::bf16), 2, 1};
  std::tie(shape.head_size, shape.index) = GENERATE(table<Index, KeyIndex>({{16, {2, 5, 3, 40}},
                                                                            {16, {3, 8, 4, 1}},
                                                                            {16, {1, 4, 1, 300}},
                                                                            {128, {1, 2, 4, 70}},
                                                                            {256, {4, 202, 4, 30}}}));
  const KeyIndex index = shape.index;
  const bool is_whole = GENERATE(true, false);
  CAPTURE(index.block, index.picks, is_whole);
  constexpr Index rows = 1300;
  const Problem problem =
      is_whole ? whole_documents(shape, {0, 5, 122, 901, 0, 123, 126}, 1, rows)
               : with_tables(shape, {{0, 1, 797, 0, 140}, {0, 0, 5, 141, 130}, {0, 1, 61, 280, 331}}, rows,
                             pieces_of({169, 1000}, 2), rows);
  const std::vector<float>& queries = problem.index_queries;
  const std::vector<float>& keys = problem.index_keys;

  std::vector<std::vector<bool>> hidden(rows, std::vector<bool>(rows));
  for (const Piece& piece : problem.queries) {
    const Index first_block = problem.keys[piece.document].first_row / index.block;
    for (Index row = piece.first_row; row < piece.first_row + piece.length; ++row) {
      std::vector<std::pair<float, Index>> ranked((piece.offset + row - piece.first_row + 1) / index.block);
      for (Index block = 0; auto& [score, number] : ranked) {
        const float* const key = &keys[(first_block + block) * index.head_size];
        for (Index head = row * index.heads; head < (row + 1) * index.heads; ++head)
          score -= std::max(
              0.0F, std::inner_product(key, key + index.head_size, &queries[head * index.head_size], 0.0F));
        number = block++;
      }
      std::ranges::sort(ranked);
      for (Index place = index.picks; place < std::ssize(ranked); ++place)
        hidden[row][ranked[place].second] = true;
    }
  }
  const Results exact =
      attention_in_double(problem, [&](Index row, Index place) { return !hidden[row][place / index.block]; });

  std::vector<Form> all = forms(problem.shape);
  std::erase_if(all, [&](const Form& form) { return form.label.starts_with("cuda") && index.block != 4; });
  for_each_offer(all, problem.shape, [&](const Form&, Attention& attention) {
    const Run run(attention, problem);
    const Results first = run();
    check_close(first, exact, tolerance(shape.type));
    run.clear();
    check_same_bits(run(), first);
  });
}

TEST_CASE("attention scales its scores as the shape says", "[attention]") {
  AttentionShape shape{GENERATE(DType::f32, DType::bf16), 4, 2, 64, GENERATE(true, false)};
  shape.scale = GENERATE(1.0F / 64, 0.15F);
  check_forms(whole_documents(shape, odd_lengths(), 3, odd_rows));
}

TEST_CASE("attention takes query pieces that are parts of their documents", "[attention]") {
  const auto [type, head_size] =
      GENERATE(table<DType, Index>({{DType::f32, 24}, {DType::bf16, 64}, {DType::bf16, 256}}));
  const bool causal = GENERATE(true, false);
  // A document's pieces stand apart and out of order. No query reads document 2, and document 1 has no keys.
  const std::vector<Piece> queries{{0, 3, 397, 0, 140},  {0, 0, 5, 141, 30}, {0, 0, 0, 171, 0},
                                   {0, 3, 61, 180, 131}, {0, 1, 0, 311, 4},  {0, 0, 69, 315, 1}};
  check_forms(
      with_tables({type, 2, 1, head_size, causal}, queries, 320, pieces_of({70, 0, 130, 700}, 2), 910));
}

TEST_CASE("attention takes a context rank's two pieces of each document", "[attention]") {
  const AttentionShape shape{DType::bf16, 4, GENERATE(1, 4), GENERATE(64, 256), GENERATE(true, false)};
  check_forms(check::shard_of(shape, {0, 1, 3, 63, 0, 500, 2, 4, 130, 0}, 710));
}

TEST_CASE("attention keeps to its window, with and without sinks", "[attention]") {
  const auto [type, head_size] =
      GENERATE(table<DType, Index>({{DType::f32, 64}, {DType::bf16, 64}, {DType::bf16, 256}}));
  AttentionShape shape{type, 4, 2, head_size, true};
  // Around a chunk of queries, a block of keys and a document.
  std::tie(shape.window, shape.sinks) = GENERATE(table<Index, bool>({{2, false},
                                                                     {17, false},
                                                                     {64, false},
                                                                     {129, false},
                                                                     {257, false},
                                                                     {299, false},
                                                                     {17, true},
                                                                     {128, true},
                                                                     {0, true}}));
  const std::vector<Piece> parts{{0, 1, 397, 0, 140}, {0, 0, 5, 141, 30}, {0, 1, 61, 180, 131}};
  for (const Problem& problem : {whole_documents(shape, odd_lengths(), 3, odd_rows),
                                 with_tables(shape, parts, 320, pieces_of({70, 700}, 2), 780)}) {
    const Results exact = attention_in_double(problem);
    CAPTURE(shape.window, shape.sinks);
    for_each_form(problem.shape, [&](const Form&, Attention& attention) {
      const Results got = Run(attention, problem)();
      check_close(got, exact, tolerance(shape.type));
      check_unused_rows(got, problem);
    });
  }
}

TEST_CASE("attention handles hundreds of slots that are mostly empty", "[attention]") {
  const Random random(GENERATE(1, 2));
  std::vector<Index> lengths(300);
  Index rows = 0;
  for (std::size_t slot = 0; slot < lengths.size(); ++slot) {
    if (random.fork(0).uniform(slot) < 0.2F) lengths[slot] = 1 + static_cast<Index>(random.bits(slot) % 40);
    rows += lengths[slot];
  }
  check_forms(whole_documents({DType::bf16, 4, 2, 64, true}, lengths, 0, rows));
}

TEST_CASE("attention matches portable on a pack that fills a GPU", "[attention]") {
  if (Device::is_host()) SKIP("this size needs a GPU");
  const AttentionShape shape{DType::bf16, 16, 2, GENERATE(128, 256), true};
  const Problem problem = whole_documents(shape, {1500, 0, 333, 700}, 1, 2560);
  const Results portable =
      Run(*backend_forms(&Backend::attention).back().make(problem.shape).operation, problem)();
  for_each_form(problem.shape, [&](const Form& form, Attention& attention) {
    if (form.label == "portable") return;
    const Run run(attention, problem);
    const Results first = run();
    check_close(first, portable, tolerance(shape.type));
    check_same_bits(run(), first);
  });
}

TEST_CASE("attention ignores empty slots, and gives zeros without documents", "[attention]") {
  const AttentionShape shape{GENERATE(DType::f32, DType::bf16), 2, 1, 64, true};
  const Problem with_empty = whole_documents(shape, {3, 0, 4, 0}, 0, 8);
  check_forms(with_empty);
  for_each_form(with_empty.shape, [&](const Form&, Attention& attention) {
    check_same_bits(Run(attention, with_empty)(), Run(attention, whole_documents(shape, {3, 4}, 0, 8))());
    const Problem nothing = whole_documents(shape, {0, 0, 0, 0}, 0, 8);
    check_unused_rows(Run(attention, nothing)(), nothing);
  });
}

TEST_CASE("attention weighs two very negative scores equally", "[attention]") {
  const AttentionShape shape{GENERATE(DType::f32, DType::bf16), 1, 1, 64, GENERATE(true, false)};
  const float size = GENERATE(32768.0F, 1048576.0F);
  Problem problem = whole_documents(shape, {2}, 0, 3);
  std::ranges::fill(problem.q, 0.0F);
  problem.q[64] = 8;  // the root of the head size, so that both of row 1's scores are -size
  problem.k[0] = problem.k[64] = -size;
  const Results exact = attention_in_double(problem);
  for_each_form(problem.shape, [&](const Form&, Attention& attention) {
    const Results got = Run(attention, problem)();
    CHECK(relative_error(got.out, exact.out) < tolerance(shape.type));
    // The backward pass may find the weights from ln Σ exp, which fp32 holds only this finely.
    const double resolution = size * 0x1p-23;
    CHECK(relative_error(got.v_grad, exact.v_grad) < tolerance(shape.type) + resolution);
    CHECK(relative_error(got.k_grad, exact.k_grad) < 2 * tolerance(shape.type) + resolution);
    CHECK(std::isfinite(relative_error(got.q_grad, exact.q_grad)));
  });
}

TEST_CASE("attention repeats bit for bit, whatever its outputs and workspace held", "[attention]") {
  const Problem problem =
      whole_documents({DType::bf16, 4, 1, GENERATE(64, 256), true}, odd_lengths(), 3, odd_rows);
  for_each_form(problem.shape, [&](const Form&, Attention& attention) {
    const Run run(attention, problem);
    const Results first = run();
    check_same_bits(run(), first);
    run.clear();
    run.enqueue(0);
    check_same_bits(run.results(), first);
  });
}

TEST_CASE("attention takes fewer rows and slots than it was made for", "[attention]") {
  const AttentionShape shape{DType::bf16, 4, 2, 64, true};
  const Problem full = whole_documents(shape, odd_lengths(), 3, odd_rows);
  const Problem fewer = whole_documents(shape, {131, 20}, 0, 151);
  const Results exact = attention_in_double(fewer);
  for_each_form(full.shape, [&](const Form&, Attention& attention) {
    Run(attention, full).enqueue();
    check_close(Run(attention, fewer)(), exact, tolerance(shape.type));
  });
}

TEST_CASE("attention without query rows gives its keys zero gradients", "[attention]") {
  const Problem problem = with_tables({DType::bf16, 2, 1, 64, true}, pieces_of({0}), 8, pieces_of({5}), 8);
  for_each_form(problem.shape, [&](const Form&, Attention& attention) {
    Run run(attention, problem);
    run.args.queries.rows = 0;
    const Results got = run();
    CHECK(same_bits(got.k_grad, std::vector<float>(problem.k.size())));
    CHECK(same_bits(got.v_grad, std::vector<float>(problem.v.size())));
  });
}

TEST_CASE("cuda's attention refuses a call that is outside its shape", "[attention]") {
  if (backend_names().front() != "cuda") SKIP("this needs the cuda backend");
  const auto backend = make_backend("cuda", device());
  const auto attention = backend->attention({DType::bf16, 16, 2, 64, true, 100, 100, 32, 32, 100}).operation;
  AttentionArgs args;
  args.queries = args.keys = {.slots = 1, .rows = 101, .longest = 100};
  CHECK_THROWS_WITH(attention->forward(args), Catch::Matchers::ContainsSubstring("got 101"));
  args.queries.rows = args.keys.rows = 100;
  args.q = {nullptr, DType::bf16, 100, 1024, 1028};
  CHECK_THROWS_WITH(attention->forward(args), Catch::Matchers::ContainsSubstring("stride 1028"));
}

TEST_CASE("one graph of attention replays for other tables", "[attention]") {
  if (!backend_forms(&Backend::attention).front().backend->can_capture())
    SKIP("no backend of this build captures graphs");
  const AttentionShape shape{DType::bf16, 4, 2, GENERATE(128, 256), true};
  const Problem captured = whole_documents(shape, odd_lengths(), 3, odd_rows);
  for_each_form(captured.shape, [&](const Form& form, Attention& attention) {
    if (!form.backend->can_capture()) return;
    const Run run(attention, captured);
    run.enqueue();
    const auto graph = form.backend->capture([&] { run.enqueue(); });
    for (std::vector<Index> lengths : {std::vector<Index>{odd_rows}, {5, 0, 257, 190}, {}}) {
      lengths.resize(captured.keys.size());
      const Problem other = whole_documents(shape, lengths, 0, odd_rows, 2);
      run.load(other);
      graph->replay();
      check_same_bits(run.results(), Run(attention, other)());
    }
  });
}

}  // namespace
}  // namespace sheaf::test
