#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <sheaf/attention.hpp>

#include "backend/attention_reference.hpp"
#include "backend/registry.hpp"
#include "core/kokkos.hpp"
#include "support/listener.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

using Catch::Matchers::ContainsSubstring;
template <class T>
using Rows = Kokkos::View<T**, Kokkos::LayoutRight>;
using Values = std::vector<float>;

/// On a GPU it is not the default instance, so work that strays from it loses its order.
const Exec& exec() { return exec_of(device()); }

template <class T, class From>
Rows<T> upload(const std::vector<From>& values, Index rows) {
  const std::vector<T> converted(values.begin(), values.end());
  const Rows<T> view(Kokkos::view_alloc(exec(), "Test::rows"), rows, values.size() / rows);
  device().upload<T>(view.data(), converted);
  return view;
}

template <class T>
Values download(const Rows<T>& view) {
  const std::vector<T> values = device().download(view.data(), view.size());
  return {values.begin(), values.end()};
}

template <class T>
Rows<T> filled(Index rows, Index cols, float value) {
  return upload<T>(Values(rows * cols, value), rows);
}

template <class T>
auto columns(const Rows<T>& view, Index first, Index count) {
  return Kokkos::subview(view, Kokkos::ALL, std::pair(first, first + count));
}

AttentionProblem problem_of(const PackLayout& pack, const AttentionOptions& options) {
  AttentionProblem problem{{DType::f32, options.query_heads, options.kv_heads, options.head_size,
                            options.causal, pack.rows, pack.rows}};
  for (const PackedDocument& document : pack.documents) {
    problem.keys.push_back({.document = static_cast<int>(problem.keys.size()),
                            .first_row = static_cast<int>(document.first_row),
                            .length = static_cast<int>(document.length)});
  }
  problem.queries = problem.keys;
  problem.q = normal_values(pack.rows * options.query_heads * options.head_size, 1);
  problem.k = normal_values(pack.rows * options.kv_heads * options.head_size, 2);
  problem.v = normal_values(std::ssize(problem.k), 3);
  problem.out_grad = normal_values(std::ssize(problem.q), 4);
  return problem;
}

/// Runs each rank in turn, with `filler` in all padding, and puts the results together as a caller would.
template <class T>
AttentionResults attend(const PackLayout& pack, const AttentionOptions& options, int ranks, float filler) {
  const AttentionProblem problem = problem_of(pack, options);
  const Index wide = options.query_heads * options.head_size;
  const Index narrow = options.kv_heads * options.head_size;
  const auto with_filler = [&](const Values& values) {
    Values padded(values.size(), filler);
    for (const PackedDocument& document : pack.documents) {
      const Index first = document.first_row * narrow;
      std::copy_n(values.begin() + first, document.length * narrow, padded.begin() + first);
    }
    return upload<T>(padded, pack.rows);
  };
  const Rows<T> out = filled<T>(pack.rows, wide, 0);
  const Rows<T> d_q = filled<T>(pack.rows, wide, 0);
  AttentionResults results{.k_grad = Values(problem.k.size()), .v_grad = Values(problem.v.size())};
  for (int rank = 0; rank < ranks; ++rank) {
    ContextShard shard(exec(), {.max_rows = pack.rows + 9, .max_documents = 8, .rank = rank, .ranks = ranks});
    shard.assign(from_cu_seqlens({0, 2, 3, 9}));  // nothing of it may remain
    shard.assign(pack);
    PackedAttention attention(shard, options);
    PackedAttention::Saved saved(attention);

    // The shard's four are columns of one view.
    Values own_values(shard.rows() * 4 * wide, filler);
    for (const ShardPiece& piece : shard_of(pack, rank, ranks).pieces) {
      for (Index i = 0; i < piece.length; ++i) {
        const Index from = (pack.documents[piece.document].first_row + piece.offset + i) * wide;
        std::copy_n(&problem.q[from], wide, &own_values[(piece.first_row + i) * 4 * wide]);
        std::copy_n(&problem.out_grad[from], wide, &own_values[((piece.first_row + i) * 4 + 3) * wide]);
      }
    }
    const Rows<T> own = upload<T>(own_values, shard.rows());
    const auto part = [&](Index index) { return columns(own, index * wide, wide); };
    const Rows<T> k = with_filler(problem.k);
    const Rows<T> v = with_filler(problem.v);
    const Rows<T> d_k = filled<T>(pack.rows, narrow, NAN);
    const Rows<T> d_v = filled<T>(pack.rows, narrow, NAN);

    attention.forward(shard, {part(0), k, v, part(1)}, saved);
    attention.backward(shard, {part(0), k, v, part(1)}, saved, {part(2), d_k, d_v, part(3)});
    shard.scatter(part(1), out);
    shard.scatter(part(2), d_q);
    std::ranges::transform(results.k_grad, download(d_k), results.k_grad.begin(), std::plus());
    std::ranges::transform(results.v_grad, download(d_v), results.v_grad.begin(), std::plus());
  }
  results.out = download(out);
  results.q_grad = download(d_q);
  return results;
}

void check_attention(const PackLayout& pack, AttentionOptions options, int ranks) {
  options.backend = GENERATE("auto", "portable");
  const bool is_fp32 = GENERATE(true, false);
  options.type = is_fp32 ? ElementType::fp32 : ElementType::bf16;
  CAPTURE(options.backend, is_fp32, options.head_size, options.causal, ranks);
  const auto run = is_fp32 ? attend<float> : attend<bfloat16>;

  const AttentionResults exact = attention_in_double(problem_of(pack, options));
  const AttentionResults got = run(pack, options, ranks, 0);
  for (const auto member : {&AttentionResults::out, &AttentionResults::q_grad, &AttentionResults::k_grad,
                            &AttentionResults::v_grad}) {
    CHECK(relative_error(got.*member, exact.*member) < (is_fp32 ? 1e-5 : 6e-3));
  }
  for (const float filler : {3e38F, NAN}) {
    const AttentionResults other = run(pack, options, ranks, filler);
    CHECK((same_bits(other.out, got.out) && same_bits(other.q_grad, got.q_grad) &&
           same_bits(other.k_grad, got.k_grad) && same_bits(other.v_grad, got.v_grad)));
  }
}

TEST_CASE("tail padding under context parallelism changes no bit") {
  check_attention(from_cu_seqlens({0, 21}, {0, 24}), {2, 1, 64}, GENERATE(1, 2));
}

TEST_CASE("ranks that hold only padding add nothing") {
  check_attention(from_cu_seqlens({0, 3}, {0, 16}), {1, 1, 64}, 4);
}

TEST_CASE("attention on shards matches a plain loop over the pack") {
  const auto [head_size, causal, ranks] =
      GENERATE(table<Index, bool, int>({{64, true, 1}, {16, true, 3}, {16, false, 2}, {5, true, 2}}));
  check_attention(from_cu_seqlens({0, 1, 1, 131, 196}, {0, 1, 1, 140, 205}, 211),
                  {.query_heads = 4, .kv_heads = 2, .head_size = head_size, .causal = causal}, ranks);
}

TEST_CASE("rows of any type move between a pack and its shards") {
  const Index cols = GENERATE(1, 2, 8);  // 2, 4 and 16 bytes
  const auto numbered = [&](const std::vector<int>& rows) {
    std::vector<int> values;
    for (const int row : rows) {
      for (int col = 0; col < cols; ++col) values.push_back(row == 0 ? 0 : 10 * row + col);
    }
    return upload<std::int16_t>(values, std::ssize(rows));
  };
  ContextShard shard(exec(), {.max_rows = 8, .rank = 1, .ranks = 2});
  shard.assign(from_cu_seqlens({0, 2, 6}, {0, 4, 8}));
  CHECK(device().download(shard.pack_rows().data(), shard.rows()) == std::vector{1, -1, 5, 6});
  CHECK(device().download(shard.positions().data(), shard.rows()) == std::vector{1, -1, 1, 2});

  const Rows<const std::int16_t> whole = numbered({1, 2, 3, 4, 5, 6, 7, 8});
  const auto own = numbered({9, 9, 9, 9});
  const auto all = numbered(std::vector(8, 9));
  const auto back = numbered(std::vector(8, 9));
  shard.gather(whole, own);
  CHECK(download(own) == download(numbered({2, 0, 6, 7})));
  shard.scatter(own, back);
  CHECK(download(back) == download(numbered({9, 2, 9, 9, 9, 6, 7, 9})));
  shard.gather_all(whole, all);
  CHECK(download(all) == download(numbered({1, 0, 5, 8, 2, 0, 6, 7})));
  shard.scatter_all(all, back);
  CHECK(download(back) == download(numbered({1, 2, 9, 9, 5, 6, 7, 8})));
}

TEST_CASE("the public bf16 rounds as the kernels' does") {
  Values values = normal_values(100, 1);
  for (float& value : values) value *= 1.001F;
  values.insert(values.end(), {1.00390625F, 1.01171875F, -0.0F, 3.4e38F, INFINITY});
  for (const float value : values) CHECK(bfloat16(value).bits == Bf16(value).bits);
  CHECK(std::isnan(static_cast<float>(bfloat16(bits_as<float>(0x7f800001U)))));
}

/// 21 tokens in 24 rows, on the first of two ranks.
struct Layer {
  ContextShard shard{exec(), {.max_rows = 24, .ranks = 2}};
  PackedAttention attention{shard, {2, 1, 64, ElementType::bf16}};
  PackedAttention::Saved saved{attention};
  Rows<bfloat16> q{"q", 12, 128}, k{"k", 24, 64}, v{"v", 24, 64}, out{"out", 12, 128};
  Rows<bfloat16> d_q{"d_q", 12, 128}, d_k{"d_k", 24, 64}, d_v{"d_v", 24, 64}, d_out{"d_out", 12, 128};

  Layer() { shard.assign(from_cu_seqlens({0, 21}, {0, 24})); }

  void forward_with(const AnyView& queries) { attention.forward(shard, {queries, k, v, out}, saved); }
  void backward() { attention.backward(shard, {q, k, v, out}, saved, {d_q, d_k, d_v, d_out}); }
};

TEST_CASE("warmed-up calls allocate nothing and wait for nothing, and all use the caller's instance") {
  Layer layer;
  const Rows<bfloat16> whole("whole", 24, 128);
  const auto calls = [&] {
    layer.shard.gather(whole, layer.q);
    layer.forward_with(layer.q);
    layer.backward();
    layer.shard.scatter(layer.d_q, whole);
  };
  calls();
  const Listener listener;
  calls();
  CHECK(Listener::waits.empty());
  layer.shard.assign(from_cu_seqlens({0, 5, 9}));
  CHECK(Listener::waits == std::vector<std::string>{"fence: Sheaf::Device::fence"});
  CHECK(Listener::instances == std::set{Kokkos::Tools::Experimental::device_id(exec())});
}

TEST_CASE("a graph of the calls serves another pack of as many rows") {
  const std::unique_ptr<Backend> backend = make_backend("auto", device());
  if (!backend->can_capture()) SKIP("this build has no graphs");
  Layer layer;
  const auto calls = [&] {
    layer.forward_with(layer.q);
    layer.backward();
  };
  calls();
  const std::unique_ptr<Graph> graph = backend->capture(calls);
  layer.shard.assign(from_cu_seqlens({0, 5, 21}, {0, 8, 24}));
  const auto gradient_after = [&](const std::function<void()>& run) {
    for (const auto& input : {layer.q, layer.k, layer.v, layer.d_out})
      Kokkos::deep_copy(exec(), input, upload<bfloat16>(normal_values(input.size(), 3), input.extent(0)));
    Kokkos::deep_copy(exec(), Kokkos::subview(layer.v, 6, Kokkos::ALL), bfloat16(NAN));
    run();
    return download(layer.d_k);
  };
  CHECK(relative_error(gradient_after([&] { graph->replay(); }), gradient_after(calls)) == 0);
}

TEST_CASE("wrong views are refused with the way to mend them") {
  Layer layer;
  const auto refuses = [&](const AnyView& queries, const char* advice) {
    CHECK_THROWS_WITH(layer.forward_with(queries), ContainsSubstring(advice));
  };
  using Heads = Kokkos::View<bfloat16***, Kokkos::LayoutRight>;
  CHECK_NOTHROW(layer.forward_with(Heads("q", 12, 2, 64)));
  refuses(Heads("q", 12, 64, 2), "q must be [rows, 2, 64] or [rows, 128], but is [12, 64, 2]");
  refuses(Rows<bfloat16>("q", 24, 128), "q has 24 rows, but needs the shard's 12");
  refuses(Rows<float>("q", 12, 128), "must be sheaf::bfloat16");
  refuses(Kokkos::View<bfloat16**, Kokkos::LayoutLeft>("q", 12, 128), "Kokkos::LayoutRight");
  refuses(layer.out, "out shares memory with q");
  if (!exec_is_host) {
    refuses(Kokkos::View<bfloat16**, Kokkos::LayoutRight, Kokkos::HostSpace>("q", 12, 128), "Host memory");
    refuses(columns(Rows<bfloat16>("q", 12, 136), 4, 128), "16-byte boundaries");
  }
  const Rows<bfloat16> both("both", 12, 256);
  CHECK_THROWS_WITH(
      layer.attention.forward(layer.shard, {columns(both, 0, 128), layer.k, layer.v, columns(both, 120, 128)},
                              layer.saved),
      ContainsSubstring("out shares memory with q"));
  CHECK_THROWS_WITH(layer.shard.gather(layer.k, layer.q), ContainsSubstring("64 elements in a row"));
  CHECK_THROWS_WITH(layer.shard.gather(Rows<float>("k", 24, 64), layer.q), ContainsSubstring("element type"));
}

TEST_CASE("wrong options and wrong orders of calls are refused") {
  Layer layer;
  CHECK_THROWS_WITH(layer.backward(), ContainsSubstring("does not come from a forward call"));
  layer.forward_with(layer.q);
  layer.shard.assign(from_cu_seqlens({0, 20}, {0, 24}));
  CHECK_THROWS_WITH(layer.backward(), ContainsSubstring("this shard's pack"));
  layer.shard.assign(from_cu_seqlens({0, 21}, {0, 24}));
  CHECK_NOTHROW(layer.backward());

  CHECK_THROWS_WITH(layer.shard.assign(from_cu_seqlens({0, 25})), ContainsSubstring("max_rows is 24"));
  CHECK_THROWS_WITH(PackedAttention(layer.shard, {3, 2, 64}), ContainsSubstring("does not divide"));
  CHECK_THROWS_WITH(
      PackedAttention(layer.shard, {.query_heads = 1, .kv_heads = 1, .head_size = 8, .backend = "tpu"}),
      ContainsSubstring("no backend 'tpu'"));
  if (backend_names().front() == "cuda") {
    CHECK(layer.attention.name().starts_with("cuda"));
    CHECK_THROWS_WITH(PackedAttention(layer.shard, {1, 1, 64, ElementType::fp32, true, "cuda"}),
                      ContainsSubstring("needs bf16"));
  }
  layer.saved = PackedAttention::Saved(PackedAttention(layer.shard, {1, 1, 8}));
  CHECK_THROWS_WITH(layer.forward_with(layer.q), ContainsSubstring("not made for this attention"));
  layer.shard = ContextShard(exec(), {.max_rows = 48, .max_documents = 1});
  CHECK_THROWS_WITH(layer.shard.rows(), ContainsSubstring("call its assign first"));
  CHECK_THROWS_WITH(layer.shard.assign(from_cu_seqlens({0, 1, 2})), ContainsSubstring("max_documents is 1"));
  CHECK_THROWS_WITH(layer.forward_with(layer.q), ContainsSubstring("make one for this shard"));
}

}  // namespace
}  // namespace sheaf::test
