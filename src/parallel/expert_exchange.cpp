#include "parallel/expert_exchange.hpp"

#include <cmath>

#include "kernels/pieces.hpp"
#include "kernels/rows.hpp"

namespace sheaf {

ExpertCapacity::ExpertCapacity(const Mesh& mesh, Index experts, Index top_k, Index own_rows) {
  const Index ranks = mesh.size(Group::expert);
  const Index most = own_rows * std::min(top_k, experts / ranks);
  const double even = static_cast<double>(own_rows * top_k) / static_cast<double>(ranks);
  rows = std::min(most, round_up(static_cast<Index>(std::ceil(even * mesh.keys().expert_capacity)), 8));
  rounds = ceil_div(most, rows);
}

ExpertExchange::ExpertExchange(const Mesh& mesh, const ExpertCapacity& capacity, Experts& experts,
                               const ExpertsArgs& routed, const Choices& choices, Arena& saved,
                               Arena& scratch)
    : mesh_(mesh), experts_(experts), rounds_(capacity.rounds), x_(routed.x), local_(routed) {
  const Index ranks = mesh.size(Group::expert);
  const Index places = ranks * capacity.rows;
  const Index own_experts = routed.dispatch.experts / ranks;
  const auto take_choices = [&] {
    return Choices{scratch.take<std::int32_t>(places), scratch.take<float>(places)};
  };
  const auto take_rows = [&](Arena& arena) { return arena.matrix(x_.type, places, x_.cols); };
  round_ = {choices,        routed.dispatch,
            x_.rows,        ranks,
            capacity.rows,  saved.take<std::int32_t>(places),
            take_choices(), saved.take<std::int32_t>(x_.rows * routed.dispatch.top_k)};
  arrivals_ = lay_out_table(scratch, ranks, places, capacity.rows);
  arrived_ = take_choices();
  tally_ = lay_out_tally(scratch, arrivals_, own_experts, 1);
  local_.dispatch = lay_out_dispatch(saved, places, own_experts, 1, experts.slot_alignment());
  local_.x = take_rows(saved);
  local_.out = take_rows(scratch);
  send_buffer_ = take_rows(scratch);
  d_x_ = take_rows(scratch);
  d_prob_by_slot_ = scratch.take<float>(local_.dispatch.slots);
  d_prob_ = scratch.take<float>(places);
  returned_d_prob_ = scratch.take<float>(places);
}

void ExpertExchange::all_to_all_rows(const Matrix& from, const Matrix& to) const {
  all_to_all(mesh_[Group::expert], from.data, to.data, bytes_of(from) / round_.ranks);
}

void ExpertExchange::all_to_all_words(void* from, void* to) const {
  all_to_all(mesh_[Group::expert], from, to, 4 * round_.capacity);
}

void ExpertExchange::send_and_run(Index round, double* overflow) const {
  const Device& device = mesh_.device();
  fill_places(device, round_, round, overflow);
  gather_rows(device, {x_, round_.row_of_place}, send_buffer_);
  all_to_all_rows(send_buffer_, local_.x);
  all_to_all_words(round_.sent.expert, arrived_.expert);
  all_to_all_words(round_.sent.prob, arrived_.prob);

  index_arrivals(device, arrived_.expert, round_.capacity, arrivals_);
  tally_experts(device, arrivals_, arrived_, tally_);
  build_dispatch(device, arrivals_, arrived_, tally_, local_.dispatch);
  device.fill(local_.out.data, 0, bytes_of(local_.out));
  experts_.forward(local_);
}

void ExpertExchange::forward(const Matrix& out, double* overflow) const {
  for (Index round = 0; round < (overflow != nullptr ? 1 : rounds_); ++round) {
    send_and_run(round, overflow);
    if (!out) continue;
    all_to_all_rows(local_.out, send_buffer_);
    gather_rows(mesh_.device(), {send_buffer_, round_.place_of, round_.dispatch.top_k, out}, out);
  }
}

void ExpertExchange::backward(const ExpertsGrads& grads, bool all_rounds) const {
  const Device& device = mesh_.device();
  const Index top_k = round_.dispatch.top_k;
  const Index choices = x_.rows * top_k;
  // After an overflow some slots are in no round, and the doomed step should still read no stale bytes.
  device.fill(grads.prob, 0, choices * size_of(DType::f32));
  for (Index round = 0; round < (all_rounds ? rounds_ : 1); ++round) {
    if (all_rounds) send_and_run(round, nullptr);  // only one round's activations are saved
    const Matrix& d_out = local_.out;
    gather_rows(device, {grads.out, round_.row_of_place}, send_buffer_);
    all_to_all_rows(send_buffer_, d_out);
    experts_.backward(local_, {d_out, d_x_, d_prob_by_slot_, grads.gate_up, grads.down,
                               grads.accumulate || round > 0, grads.adapters});

    all_to_all_rows(d_x_, send_buffer_);
    gather_rows(device, {send_buffer_, round_.place_of, top_k, round > 0 ? grads.x : Matrix{}}, grads.x);
    move_values(device, d_x_.rows, std::span(d_prob_by_slot_, local_.dispatch.slots), local_.dispatch.slot_of,
                std::span(d_prob_, d_x_.rows), nullptr);
    all_to_all_words(d_prob_, returned_d_prob_);
    move_values(device, choices, std::span(returned_d_prob_, d_x_.rows), round_.place_of,
                std::span(grads.prob, choices), round_.dispatch.slot_of);
  }
}

}  // namespace sheaf
