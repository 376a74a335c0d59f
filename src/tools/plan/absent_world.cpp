#include "tools/plan/absent_world.hpp"

#include <algorithm>

#include "engine/rank_state.hpp"

namespace sheaf {
namespace {

constexpr Index noise_bytes = Index{4} << 20;

Movement in_place(void* data, Index bytes) { return {data, data, bytes, bytes}; }

}  // namespace

std::unique_ptr<Communicator> AbsentWorld::group(const Device& device, const std::vector<int>& ranks) {
  return std::make_unique<AbsentGroup>(*this, device, ranks);
}

void AbsentWorld::prepare_for(const RankState& rank) {
  const Device& device = rank.mesh().device();
  state_ = &rank;
  noise_ = device.allocate("StandIn::noise", noise_bytes);
  // Zeros would draw less power. Two of these also make a normal fp32 value.
  const Index count = noise_bytes / size_of(DType::bf16);
  initialize_weights(device, {{noise_.get(), DType::bf16, 1, count, count}}, {Init::Kind::normal, 0, 0.02F},
                     Random(0), 0, count);
}

AbsentGroup::AbsentGroup(const AbsentWorld& world, const Device& device, const std::vector<int>& members)
    : world_(world),
      device_(device),
      rank_(static_cast<int>(std::ranges::find(members, world.rank()) - members.begin())) {
  const Index node_size = world.links_.node_size;
  for (const int member : members) is_near_.push_back(member / node_size == world.rank() / node_size);
}

/// NCCL lays a ring through each of a node's members' network cards, so these share the bytes.
AbsentGroup::Load AbsentGroup::ring_of(Index bytes) const {
  const auto near = std::ranges::count(is_near_, true);
  const auto all = static_cast<double>(bytes);
  return {near > 1 ? all : 0, near < size() ? all / static_cast<double>(near) : 0};
}

void AbsentGroup::pass(std::vector<Movement> movements, Load load) {
  const Links& links = world_.links_;
  if (links.are_free) {
    std::erase_if(movements, [](const Movement& it) { return it.to == it.from && it.period == it.bytes; });
    return pass_message(device_, movements, std::max<Index>(1, device_.concurrency() / 1024), 0);
  }
  if (load.near + load.far == 0) return;
  const double seconds =
      1e-6 * links.latency + 1e-9 * std::max(load.near / links.in_node, load.far / links.between_nodes);
  sent.seconds += seconds;
  device_.finish_messages();  // as NCCL's calls do, to keep one order
  pass_message(device_, movements, message_multiprocessors, seconds);
}

void AbsentGroup::all_reduce(void* data, Index count, Element element) {
  if (size() == 1) return;
  const Index bytes = 2 * count * size_of(element) * (size() - 1) / size();
  sent.all_reduce += bytes;
  pass({in_place(data, count * size_of(element))}, ring_of(bytes));
  // Counts must add up, and activations must keep their size.
  if (element == Element::f64) scale_values(device_, static_cast<double*>(data), count, size());
  if (element == Element::i32) scale_values(device_, static_cast<std::int32_t*>(data), count, size());
}

void AbsentGroup::all_gather(const void* own, void* all, Index bytes) {
  if (size() == 1) return device_.copy_staged(all, own, bytes);
  sent.all_gather += bytes * (size() - 1);
  // The other ranks' shards of the weights stay as they were drawn.
  const RankState* state = world_.state_;
  const bool is_weights =
      state != nullptr && own == static_cast<std::byte*>(all) + rank_ * bytes &&
      IndexRange{reinterpret_cast<Index>(state->block(Owner::weights)), state->memory.bytes(Owner::weights)}
          .contains(reinterpret_cast<Index>(all));
  pass({is_weights ? in_place(all, bytes * size()) : Movement{all, own, bytes * size(), bytes}},
       ring_of(bytes * (size() - 1)));
}

void AbsentGroup::reduce_scatter(void* all, void* own, Index count, Element element) {
  const Index bytes = count * size_of(element);
  device_.copy_staged(own, static_cast<std::byte*>(all) + rank_ * bytes, bytes);
  sent.reduce_scatter += bytes * (size() - 1);
  pass({in_place(all, bytes * (size() - 1))}, ring_of(bytes * (size() - 1)));
}

void AbsentGroup::exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) {
  const auto add = [&](const Transfer& transfer, Load& load) {
    (is_near_.at(transfer.peer) ? load.near : load.far) += static_cast<double>(transfer.bytes);
  };
  Load out;
  std::vector<Transfer> own;
  for (const Transfer& send : sends) send.peer == rank_ ? own.push_back(send) : add(send, out);
  sent.exchange += static_cast<Index>(out.near + out.far);

  Load in;
  std::vector<Movement> movements;
  std::vector<std::size_t> arrived(size());
  for (const Transfer& receive : receives) {
    const std::size_t turn = arrived.at(receive.peer)++;
    if (receive.peer == rank_) {
      device_.copy_staged(receive.data, own.at(turn).data, receive.bytes);
      continue;
    }
    add(receive, in);
    const bool has_like = turn < own.size() && own[turn].bytes >= receive.bytes;
    movements.push_back({receive.data, has_like ? own[turn].data : world_.noise_.get(), receive.bytes,
                         has_like ? receive.bytes : noise_bytes});
  }
  for (const Transfer& send : sends) {
    if (in.near + in.far == 0 && send.peer != rank_) movements.push_back(in_place(send.data, send.bytes));
  }
  pass(std::move(movements), {std::max(in.near, out.near), std::max(in.far, out.far)});
}

}  // namespace sheaf
