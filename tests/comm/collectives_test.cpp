#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <functional>

#include "backend/registry.hpp"
#include "core/error.hpp"
#include "support/ranks.hpp"
#include "support/rig.hpp"
#ifdef SHEAF_WITH_MPI
#include "mpi/staged_group.hpp"
#endif

namespace sheaf::test {
namespace {

// Empty, fewer than the ranks, odd, and several of MPI's rounds and pieces.
constexpr Index counts[] = {0, 1, 37, 300'001};

/// Runs `body` on groups of 1, 2, 3 and 8 ranks, most of them out of order.
void for_each_group(const std::function<void(Communicator&)>& body) {
  const std::vector<std::vector<int>> groups = {{1}, {1, 0}, {2, 0, 1}, {3, 6, 0, 5, 7, 1, 4, 2}};
  for (const std::vector<int>& ranks : groups) {
    const auto own = std::ranges::find(ranks, world().rank());
    if (own == ranks.end() || std::ranges::max(ranks) >= world().size()) continue;
    CAPTURE(ranks);
    std::unique_ptr<Communicator> group = world().group(device(), ranks);
    REQUIRE(group->size() == std::ssize(ranks));
    REQUIRE(group->rank() == own - ranks.begin());
    body(*group);
#ifdef SHEAF_WITH_MPI
    INFO("staged through the host");
    if (Device::is_host() && ranks.size() == 3) body(*mpi::stage_through_host(device(), std::move(group)));
#endif
  }
  body(*single_world()->group(device(), {0}));
}

template <class T>
std::vector<T> values_of(Index count, const auto& formula) {
  std::vector<T> values(count);
  for (Index i = 0; i < count; ++i) values[i] = static_cast<T>(static_cast<float>(formula(i)));
  return values;
}

/// The first element that differs from the formula, or -1.
template <class T>
Index first_wrong(const T* data, Index count, const auto& formula) {
  const std::vector<T> values = device().download(data, count);
  for (Index i = 0; i < count; ++i) {
    if (static_cast<float>(values[i]) != static_cast<float>(formula(i))) return i;
  }
  return -1;
}

// Small integers, so that every type holds every partial sum exactly.
Index term(int rank, Index i) { return i % 23 - 11 + 2 * rank; }
Index total(int size, Index i) { return size * (i % 23 - 11) + size * (size - 1); }

void for_each_element(const auto& body) {
  body(float{}, Element::f32);
  body(Bf16{}, Element::bf16);
  body(double{}, Element::f64);
  body(std::int32_t{}, Element::i32);
}

Index letter(int from, int to, Index i) { return (i + 31 * from + 7 * to) % 251; }

}  // namespace

TEST_CASE("all_reduce gives every rank the sum") {
  for_each_group([](Communicator& group) {
    for_each_element([&]<class T>(T, Element element) {
      for (const Index count : counts) {
        CAPTURE(element, count);
        Rig rig;
        T* data = rig.array(values_of<T>(count + 1, std::bind_front(term, group.rank())));
        group.all_reduce(data, count, element);
        const auto sums_then_own = [&](Index i) {
          return i < count ? total(group.size(), i) : term(group.rank(), i);
        };
        CHECK(first_wrong(data, count + 1, sums_then_own) == -1);
      }
    });
  });
}

TEST_CASE("reduce_scatter gives each rank the sum of its part") {
  for_each_group([](Communicator& group) {
    for_each_element([&]<class T>(T, Element element) {
      for (const Index count : {0, 1, 70'001}) {
        for (const bool in_place : {false, true}) {
          CAPTURE(element, count, in_place);
          Rig rig;
          const Index first = count * group.rank();
          T* all = rig.array(values_of<T>(count * group.size(), std::bind_front(term, group.rank())));
          T* own = in_place ? all + first : static_cast<T*>(rig.poisoned(count * sizeof(T)));
          group.reduce_scatter(all, own, count, element);
          CHECK(first_wrong(own, count, [&](Index i) { return total(group.size(), first + i); }) == -1);
        }
      }
    });
  });
}

TEST_CASE("all_gather lays the parts out in the group's order") {
  for_each_group([](Communicator& group) {
    for (const Index bytes : {0, 1, 48, 1'100'003}) {
      for (const bool in_place : {false, true}) {
        CAPTURE(bytes, in_place);
        Rig rig;
        auto* all = static_cast<std::uint8_t*>(rig.poisoned(bytes * group.size()));
        auto* own = in_place ? all + bytes * group.rank() : static_cast<std::uint8_t*>(rig.poisoned(bytes));
        device().upload<std::uint8_t>(
            own, values_of<std::uint8_t>(bytes, std::bind_front(letter, group.rank(), 0)));
        group.all_gather(own, all, bytes);
        for (int from = 0; from < group.size(); ++from) {
          CHECK(first_wrong(all + bytes * from, bytes, std::bind_front(letter, from, 0)) == -1);
        }
      }
    }
  });
}

TEST_CASE("exchange delivers uneven messages in order, to the sender too") {
  for_each_group([](Communicator& group) {
    const int own = group.rank();
    const auto bytes_between = [](int from, int to, int turn) {
      return counts[(from + 2 * to + turn + 1) % 4];
    };
    Rig rig;
    std::vector<Transfer> sends;
    std::vector<Transfer> receives;
    for (int turn = 0; turn < 2; ++turn) {
      for (int peer = 0; peer < group.size(); ++peer) {
        const Index out = bytes_between(own, peer, turn);
        const Index in = bytes_between(peer, own, turn);
        sends.push_back(
            {peer, rig.array(values_of<std::uint8_t>(out, std::bind_front(letter, own, peer))), out});
        receives.push_back({peer, rig.poisoned(in), in});
      }
    }
    group.exchange(sends, receives);
    for (const Transfer& in : receives) {
      CHECK(first_wrong(static_cast<std::uint8_t*>(in.data), in.bytes,
                        std::bind_front(letter, in.peer, own)) == -1);
    }
  });
}

TEST_CASE("an exchange involves only the ranks that it names") {
  for_each_group([](Communicator& group) {
    if (group.size() < 3 || group.rank() == 1 || group.rank() > 2) return;
    Rig rig;
    auto* data = rig.array(std::vector<std::int32_t>{40 + group.rank()});
    const Transfer transfer[] = {{2 - group.rank(), data, 4}};
    group.rank() == 2 ? group.exchange(transfer, {}) : group.exchange({}, transfer);
    CHECK(device().download(data, 1)[0] == 42);
  });
}

TEST_CASE("sums beside compute are there after the wait, also from a graph") {
  const std::unique_ptr<Backend> backend = make_backend("auto", device());
  for_each_group([&](Communicator& group) {
    constexpr Index count = 1001;
    const int size = group.size();
    const Index whole = count * size;
    Rig rig;
    const auto floats = [&](Index length) { return static_cast<float*>(rig.poisoned(4 * length)); };
    float* input = floats(whole);
    float* buckets[] = {floats(whole), floats(whole), floats(whole), floats(whole)};
    float* passed_on = floats(whole);
    const Transfer send[] = {{(group.rank() + 1) % size, input, 4 * whole}};
    const Transfer receive[] = {{(group.rank() + size - 1) % size, passed_on, 4 * whole}};
    const auto sum = [&](int b) {
      group.reduce_scatter(buckets[b], buckets[b] + count * group.rank(), count, Element::f32);
    };
    const auto enqueue = [&] {
      for (float* bucket : buckets) device().copy_staged(bucket, input, 4 * whole);
      device().finish_messages();  // with nothing started
      const Event first = device().start_messages([&] { sum(0); });
      group.all_reduce(buckets[2], whole, Element::f32);
      device().start_messages([&] { sum(1); });
      device().wait_for(first);
      sum(3);
      device().finish_messages();
      for (const int b : {0, 1, 3})
        group.all_gather(buckets[b] + count * group.rank(), buckets[b], 4 * count);
      group.exchange(send, receive);
    };

    std::unique_ptr<Graph> graph;
    for (const Index shift : {0, 5, 9}) {
      CAPTURE(shift);
      device().upload<float>(input,
                             values_of<float>(whole, [&](Index i) { return term(group.rank(), i + shift); }));
      graph ? graph->replay() : enqueue();
      for (const float* bucket : buckets) {
        CHECK(first_wrong(bucket, whole, [&](Index i) { return total(size, i + shift); }) == -1);
      }
      CHECK(first_wrong(passed_on, whole, [&](Index i) { return term(receive[0].peer, i + shift); }) == -1);
      if (!graph && backend->can_capture() && world().can_capture()) graph = backend->capture(enqueue);
    }
  });
}

TEST_CASE("rounded sums have the same bits on every rank and in every run") {
  for_each_group([](Communicator& group) {
    constexpr Index count = 5000;
    std::vector<float> terms = normal_values(count, group.rank());
    for (float& value : terms) value /= 3;
    Rig rig;
    float* first = rig.array(terms);
    float* second = rig.array(terms);
    auto* all = static_cast<float*>(rig.poisoned(4 * count * group.size()));
    group.all_reduce(first, count, Element::f32);
    group.all_reduce(second, count, Element::f32);
    group.all_gather(second, all, 4 * count);
    for (int rank = 0; rank < group.size(); ++rank) {
      CHECK(same_bits(device().download(all + rank * count, count), device().download(first, count)));
    }
  });
}

TEST_CASE("MPI adds in the group's order, and rounds bf16 once") {
  if (world().name() != "mpi") SKIP("NCCL chooses its own order");
  for_each_group([](Communicator& group) {
    if (group.size() != 3) return;
    Rig rig;
    // In fp32, 2^24 + 1 is 2^24; in bf16, 256 + 1 is 256.
    float* wide = rig.array(std::vector<float>(3, std::array{0x1p24F, 1.F, -0x1p24F}[group.rank()]));
    Bf16* narrow = rig.array(std::vector<Bf16>(3, Bf16(group.rank() == 0 ? 256.F : 1.F)));
    group.all_reduce(wide, 3, Element::f32);
    group.all_reduce(narrow, 3, Element::bf16);
    CHECK(first_wrong(wide, 3, [](Index) { return 0; }) == -1);
    CHECK(first_wrong(narrow, 3, [](Index) { return 258; }) == -1);
  });
}

// Hidden, since it takes 4 GiB on each of two ranks.
TEST_CASE("a sum of more than 2^31 elements", "[.large]") {
  if (!sub_world(2)) return;
  constexpr Index count = (Index{1} << 31) + 7;
  Rig rig;
  auto* data = static_cast<Bf16*>(rig.poisoned(2 * count));
  device().fill(data, 0x40, 2 * count);  // 3 in every element
  world().group(device(), {0, 1})->all_reduce(data, count, Element::bf16);
  for (const Index first : {Index{0}, count / 2 - 10, count - 20}) {
    CHECK(first_wrong(data + first, 20, [](Index) { return 6; }) == -1);
  }
}

TEST_CASE("every rank gets every rank's text") {
  const auto check_gather = [](World& ranks) {
    const auto text_of = [](int rank) { return std::string(rank % 3 * 500, static_cast<char>(rank)); };
    const std::vector<std::string> texts = ranks.gather_text(text_of(ranks.rank()));
    REQUIRE(std::ssize(texts) == ranks.size());
    for (int rank = 0; rank < ranks.size(); ++rank) CHECK(texts[rank] == text_of(rank));
  };
  check_gather(world());
  check_gather(*single_world());
  const std::unique_ptr<World> part = sub_world(2);
  CHECK((part != nullptr) == (world().rank() < 2));
  if (part) check_gather(*part);
}

TEST_CASE("wrong groups and transfers are refused") {
  const int own = world().rank();
  for (const std::vector<int>& ranks :
       {std::vector<int>{}, {own + 1}, {own, own}, {own, -1}, {own, world().size()}}) {
    CHECK_THROWS_AS(world().group(device(), ranks), Error);
  }
  const std::unique_ptr<Communicator> group = world().group(device(), {own});
  Rig rig;
  const Transfer to_self[] = {{0, rig.poisoned(4), 4}};
  const Transfer to_nobody[] = {{1, rig.poisoned(4), 4}};
  CHECK_THROWS_AS(group->exchange(to_self, {}), Error);
  CHECK_THROWS_AS(group->exchange(to_nobody, {}), Error);
}

}  // namespace sheaf::test
