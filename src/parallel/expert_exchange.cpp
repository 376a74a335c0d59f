#include "parallel/expert_exchange.hpp"

#include "backend/profiling.hpp"
#include "kernels/rows.hpp"

namespace sheaf {

/// All-to-alls that travel in one exchange.
class ExpertExchange::Messages {
 public:
  explicit Messages(const Mesh& mesh) : mesh_(mesh) {}

  /// `to` has a part for each rank. So has `from`, or else one part for them all.
  Messages& add(const Matrix& from, const Matrix& to) {
    const Index rows = to.rows / mesh_.size(Group::expert);
    for (int peer = 0; peer < mesh_.size(Group::expert); ++peer) {
      const Matrix out = from.row_range(from.rows == rows ? 0 : peer * rows, rows);
      const Matrix in = to.row_range(peer * rows, rows);
      sends_.push_back({peer, out.data, bytes_of(out)});
      receives_.push_back({peer, in.data, bytes_of(in)});
    }
    return *this;
  }

  /// For arrays with a word for each choice of each place.
  Messages& add(const ExpertRound& round, void* from, void* to) {
    const auto words = [&](void* data) {
      return Matrix{data, DType::f32, round.places(), round.top_k, round.top_k};
    };
    return add(words(from), words(to));
  }

  Event start() const {
    return mesh_.start([*this] { mesh_[Group::expert].exchange(sends_, receives_); });
  }

 private:
  const Mesh& mesh_;
  std::vector<Transfer> sends_;
  std::vector<Transfer> receives_;
};

ExpertExchange::ExpertExchange(const Mesh& mesh, const ExpertCapacity& capacity, Experts& experts,
                               const Call& call, Arena& saved, Arena& scratch, SharedSlots* shared,
                               Index earlier_layers)
    : mesh_(mesh),
      device_(mesh.device()),
      capacity_(capacity),
      experts_(experts),
      call_(call),
      message_rounds_(std::min(call.rounds.messages, capacity.enough.messages)),
      slot_rounds_(std::min(call.rounds.slots, capacity.enough.slots)) {
  const ExpertsShape& shape = capacity.arrivals;
  const Index ranks = mesh.size(Group::expert);
  const Index top_k = shape.top_k;
  const Index alignment = experts.slot_alignment();
  const Index most = shape.slots(alignment);
  SharedSlots own;
  SharedSlots& pool = shared != nullptr ? *shared : own;
  if (!pool.is_bound()) {
    const Index mean = experts.pooled_bytes() > 0
                           ? Dispatch::capacity(capacity.mean_choices, 1, shape.experts, alignment)
                           : most;
    pool.add(experts.pooled_bytes(), capacity.waves * mean, capacity.waves * most);
  }
  if (shared == nullptr) own.bind(saved);

  tally_ = lay_out_tally(scratch, plain_rows(shape.rows), shape.experts, top_k);
  earlier_choices_ = scratch.take<std::int32_t>(shape.experts + 1);
  d_weights_by_slot_ = scratch.take<float>(most);
  void* const workspace = scratch.take<std::byte>(experts.scratch_bytes());
  const auto take_rows = [&](Arena& arena) { return arena.matrix(shape.type, shape.rows, shape.hidden); };
  const auto take_weights = [&](Arena& arena) { return arena.take<float>(shape.rows * top_k); };
  const auto take_choices = [&](Arena& arena) {
    return Choices{arena.take<std::int32_t>(shape.rows * top_k), take_weights(arena)};
  };
  for (Index index = 0; index < capacity.waves; ++index) {
    Wave& wave = waves_.emplace_back();
    const Index first = wave.first_row = std::min(index * capacity.rows, call.routed.x.rows);
    wave.round = {.choices = {call.choices.expert + first * top_k, call.choices.prob + first * top_k},
                  .piece_of_row = call.table.piece_of_row + first,
                  .rows = std::min(capacity.rows, call.routed.x.rows - first),
                  .top_k = top_k,
                  .ranks = ranks,
                  .experts_per_rank = shape.experts,
                  .capacity = capacity.to_peer,
                  .sent = take_choices(scratch),
                  .place_of = saved.take<std::int32_t>(capacity.rows * top_k)};
    if (capacity.packs) {
      wave.round.tally = lay_out_tally(scratch, plain_rows(capacity.rows), ranks, top_k);
      wave.round.by_rank = lay_out_dispatch(scratch, capacity.rows, ranks, top_k, 1);
      wave.round.row_of_place = saved.take<std::int32_t>(shape.rows);
    }
    wave.arrived = take_choices(saved);
    wave.claim = {pool.slots(), pool.used(), index == 0 && (shared == nullptr || earlier_layers == 0),
                  saved.take<std::int32_t>(1)};
    ExpertsArgs& local = wave.local = call.routed;
    local.dispatch = lay_out_dispatch(saved, shape.rows, shape.experts, top_k, alignment, shape.choices);
    local.x = take_rows(saved);
    local.out = take_rows(scratch);
    local.workspace = {saved.take<std::byte>(experts.saved_bytes()), workspace};
    local.pool = {pool.data(), pool.slots(), wave.claim.first};
    wave.buffer = take_rows(scratch);
    wave.d_x = take_rows(scratch);
    wave.d_weights = take_weights(scratch);
    wave.returned_d_weights = take_weights(scratch);
  }
}

void ExpertExchange::place(const Wave& wave, Index round) const {
  const PartScope part(Part::routing);
  fill_places(device_, wave.round, round, message_rounds_, call_.overflow);
}

void ExpertExchange::permute() const {
  for (const Wave& wave : waves_) place(wave, 0);
}

ExpertExchange::Messages ExpertExchange::outward(const Wave& wave, const Matrix& from,
                                                 const Matrix& to) const {
  if (!capacity_.packs) return Messages(mesh_).add(wave.of(from), to);
  const PartScope part(Part::routing, {wave.of(from), wave.buffer});
  gather_rows(device_, {wave.of(from), wave.round.row_of_place}, wave.buffer);
  return Messages(mesh_).add(wave.buffer, to);
}

Event ExpertExchange::dispatch(const Wave& wave) const {
  return outward(wave, call_.routed.x, wave.local.x)
      .add(wave.round, wave.round.sent.expert, wave.arrived.expert)
      .add(wave.round, wave.round.sent.prob, wave.arrived.prob)
      .start();
}

SlotWindow ExpertExchange::sort(const Wave& wave, Index window) const {
  const PartScope part(Part::routing);
  const ExpertsShape& shape = capacity_.arrivals;
  const SlotWindow slots{window * shape.choices, shape.choices, earlier_choices_};
  tally_experts(device_, plain_rows(shape.rows), wave.arrived, tally_);
  build_dispatch(device_, plain_rows(shape.rows), wave.arrived, tally_, wave.local.dispatch, slots);
  return slots;
}

void ExpertExchange::combine(const Wave& wave, const Matrix& out, bool add) const {
  const Matrix rows = wave.of(out);
  const PartScope part(Part::routing, {rows, rows});
  gather_rows(device_, {wave.buffer, wave.round.place_of, wave.round.top_k, add ? rows : Matrix{}}, rows);
}

Event ExpertExchange::run_forward(const Wave& wave, Event arrival, bool claims, bool returns) const {
  mesh_.wait(arrival);
  ExpertsArgs args = wave.local;
  if (!returns) args.out = {};
  for (Index window = 0; window < slot_rounds_; ++window) {
    const SlotWindow slots = sort(wave, window);
    const PartScope part(Part::experts, {args.x, args.gate_up, args.down, args.out});
    if (window == 0) {
      SlotClaim claim = wave.claim;
      claim.opens_pool = claim.opens_pool && claims;
      claim_slots(device_, args.dispatch, slots, claim, call_.rounds, call_.overflow);
    }
    args.add = window > 0;
    experts_.forward(args);
  }
  return returns ? Messages(mesh_).add(args.out, wave.buffer).start() : Event{};
}

void ExpertExchange::forward(const Matrix& out, const std::function<void()>& meanwhile) const {
  std::vector<Event> events(waves_.size());
  for (Index round = 0; round < message_rounds_; ++round) {
    for (std::size_t i = 0; i < waves_.size(); ++i) {
      if (round > 0) place(waves_[i], round);
      events[i] = dispatch(waves_[i]);
    }
    if (round == 0 && meanwhile) meanwhile();
    for (std::size_t i = 0; i < waves_.size(); ++i)
      events[i] = run_forward(waves_[i], events[i], round == 0, static_cast<bool>(out));
    if (!out) continue;
    for (std::size_t i = 0; i < waves_.size(); ++i) {
      mesh_.wait(events[i]);
      combine(waves_[i], out, true);
    }
  }
}

Event ExpertExchange::run_backward(const Wave& wave, Event arrival, const ExpertsGrads& grads) const {
  using enum ExpertsGrads::Parts;
  const ExpertsArgs& args = wave.local;
  // The last wave has no later one to hide its return behind, so it keeps the weights' gradients for that.
  const bool splits = &wave == &waves_.back() && mesh_.keys().overlap;
  ExpertsGrads local = grads;
  local.out = args.out;
  local.prob = d_weights_by_slot_;
  mesh_.wait(arrival);
  for (Index window = 0; window < slot_rounds_; ++window) {
    if (call_.rounds.recomputes()) sort(wave, window);
    const PartScope part(Part::experts,
                         {args.x, args.out, wave.d_x, args.gate_up, args.down, grads.gate_up, grads.down});
    if (call_.rounds.recomputes()) {
      ExpertsArgs again = args;
      again.out = {};
      experts_.forward(again);
    }
    // Between its two messages, the wave's buffer is free.
    local.x = window > 0 ? wave.buffer : wave.d_x;
    local.accumulate = grads.accumulate || window > 0;
    local.parts = splits && window + 1 == slot_rounds_ ? rows : both;
    experts_.backward(args, local);
    if (window > 0) gather_rows(device_, {.from = wave.buffer, .addend = wave.d_x}, wave.d_x);
    weights_from_slots(device_, args.dispatch, args.x.rows, d_weights_by_slot_, wave.d_weights, window > 0);
  }
  const Event back = Messages(mesh_)
                         .add(wave.d_x, wave.buffer)
                         .add(wave.round, wave.d_weights, wave.returned_d_weights)
                         .start();
  if (splits) {
    const PartScope part(Part::experts);
    local.parts = weights;
    experts_.backward(args, local);
  }
  return back;
}

void ExpertExchange::backward(const ExpertsGrads& grads, const std::function<void()>& meanwhile) const {
  std::vector<Event> events(waves_.size());
  ExpertsGrads sums = grads;
  for (Index round = 0; round < message_rounds_; ++round) {
    for (std::size_t i = 0; i < waves_.size(); ++i) {
      if (message_rounds_ > 1) {  // only one round's rows are saved
        place(waves_[i], round);
        mesh_.wait(dispatch(waves_[i]));
      }
      events[i] = outward(waves_[i], grads.out, waves_[i].local.out).start();
    }
    if (round == 0 && meanwhile) meanwhile();
    for (std::size_t i = 0; i < waves_.size(); ++i) {
      events[i] = run_backward(waves_[i], events[i], sums);
      sums.accumulate = true;
    }
    for (std::size_t i = 0; i < waves_.size(); ++i) {
      const Wave& wave = waves_[i];
      mesh_.wait(events[i]);
      combine(wave, grads.x, round > 0 || meanwhile);
      weights_from_places(device_, wave.round, wave.returned_d_weights,
                          grads.prob + wave.first_row * wave.round.top_k, round > 0);
    }
  }
}

}  // namespace sheaf
