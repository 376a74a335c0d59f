#include "engine/step.hpp"

#include "core/error.hpp"
#include "kernels/affine.hpp"
#include "kernels/rotary.hpp"

namespace sheaf {
namespace {

/// Copies element `index` of an array of arrays of `count` values.
template <class T>
void copy_part(const Device& device, T* to, const T* parts, Index index, Index count) {
  device.copy_staged(to, parts + index * count, count * Index{sizeof(T)});
}

}  // namespace

StagedStep::StagedStep(const RankState& rank) : capacity_(rank.shape.microbatches) {
  const MicrobatchShape& shape = rank.shape.microbatch;
  const auto lay_out = [&](Arena arena) {
    scalars = arena.take<StepScalars>(1);
    totals = arena.take<StepTotals>(1);
    loads = arena.take<std::int32_t>(rank.model.loads.size());
    pieces = arena.take<Piece>(capacity_ * shape.slots());
    rows = arena.take<std::int32_t>(capacity_ * HostMicrobatch::arrays(shape) * shape.rows());
    return arena.peak();
  };
  block_ = rank.mesh().device().allocate_staging("Step::staging", lay_out(Arena()));
  lay_out(Arena(block_.get()));
  if (rank.model.encoder) images.emplace(rank);
  if (shape.fetches_ngrams) ngrams.emplace(rank);
}

void StagedStep::fill(const Batch& batch, const StepScalars& step_scalars, bool is_training) {
  if (std::ssize(batch.microbatches) > capacity_)
    fail("a batch has more microbatches than the planned {}", capacity_);
  *scalars = step_scalars;
  trains = is_training;
  if (images) images->fill(batch.images);
  if (ngrams) ngrams->fill(batch);
  rows_in_use.clear();
  for (const HostMicrobatch& mb : batch.microbatches) {
    std::ranges::copy(mb.pieces, pieces + rows_in_use.size() * mb.pieces.size());
    std::ranges::copy(mb.rows, rows + rows_in_use.size() * mb.rows.size());
    rows_in_use.push_back(mb.in_use);
  }
}

void Step::enqueue() {
  const ProfilerRange range(staged_.trains ? "Sheaf::Step::train" : "Sheaf::Step::evaluate");
  const Index microbatches = std::ssize(staged_.rows_in_use);
  copy_part(device_, buffers_.scalars, staged_.scalars, 0, 1);
  {
    const PartScope part(Part::exchange);
    mesh_[Group::data].all_reduce(&buffers_.scalars->targets, 2, Element::f64);
  }
  start_step(device_, buffers_.scalars, buffers_.totals);
  if (staged_.images) staged_.images->enqueue_forward();
  const Index own_rank = mesh_.rank(Group::pipeline);
  run_timetable(mesh_, timetable(mesh_.keys(), own_rank, microbatches, staged_.trains), *this);
  if (staged_.trains) {
    if (staged_.images) staged_.images->enqueue_backward();
    const ProfilerRange updating("Sheaf::Step::update");
    microbatch({own_rank}).run({Scope::step, Region::Phase::update}, [&] { update(); });
    rank_.model.loads.report(staged_.loads);
  } else {
    all_reduce_sums();
  }
  copy_part(device_, staged_.totals, buffers_.totals, 0, 1);
}

Microbatch Step::microbatch(const Pass& pass) const {
  const Index index = pass.microbatch;
  const IndexRange sets = buffers_.sets_of_stage.at(pass.stage);
  const MicrobatchShape& shape = rank_.shape.microbatch;
  Microbatch mb = buffers_.in_flight.at(sets.first + index % sets.count);
  const RowsInUse& in_use = staged_.rows_in_use.at(index);
  mb.target_rows.count = in_use.targets;
  mb.shifted.target_rows.count = in_use.mtp_targets;
  mb.rows.whole.rows = shape.rows_to_run(in_use.all);
  mb.rows.own.rows = shape.own_rows(mb.rows.whole.rows);
  mb.accumulate = index > 0;
  mb.reduce = index + 1 == std::ssize(staged_.rows_in_use) && rank_.sharding.is_replicated();
  mb.expert_rounds = staged_.expert_rounds;
  mb.overflow = &buffers_.totals->sums.overflow;
  mb.regions = regions_;
  return mb;
}

void Step::forward(const Pass& pass) const {
  const Index index = pass.microbatch;
  const ProfilerRange range("Pass", index, "forward");
  const MicrobatchShape& shape = rank_.shape.microbatch;
  const Microbatch mb = microbatch(pass);
  std::int32_t* const rows = buffers_.rows.at(mb.buffer_set);
  copy_part(device_, mb.rows.whole.pieces, staged_.pieces, index, shape.slots());
  copy_part(device_, rows, staged_.rows, index, HostMicrobatch::arrays(shape) * shape.rows());
  if (staged_.ngrams) staged_.ngrams->enqueue(mb, index);
  mb.forward_region(Scope::step, 0, [&] {
    cut_zigzag(device_, mb.rows);
    if (mb.rows.ranks > 1)
      gather_own(device_, mb.rows, rows + HostMicrobatch::targets * shape.rows(), no_target, mb.targets);
    if (staged_.images) {
      spatial_angles(device_, mb.rows, mb.images, rank_.model.context.spec.vision->rope_sections,
                     buffers_.inverse_frequencies, mb.angles);
    } else {
      rotary_angles(device_, mb.table(), buffers_.inverse_frequencies, mb.angles);
    }
    if (const float scale = rank_.model.context.spec.rope_scale; scale != 1)
      add_scaled(device_, scale, mb.angles, {}, mb.angles);
    decoder_.forward(mb, [&](Index layer) { return rank_.sharding.fetch(layer, false); });
  });
  if (staged_.trains) return;
  decoder_.score(mb);
  add_losses(mb);
}

void Step::backward(const Pass& pass) const {
  const ProfilerRange range("Pass", pass.microbatch, "backward");
  const Microbatch mb = microbatch(pass);
  device_.fill(mb.router_losses, 0, mb.table().rows * size_of(DType::f32));
  decoder_.head_backward(mb);
  mb.backward_region(Scope::step, 0, [&] {
    decoder_.backward(
        mb, [&](Index layer) { return rank_.sharding.fetch(layer, true); },
        [&](Index layer) { rank_.sharding.start_reduce(layer, mb); });
    rank_.sharding.finish_reduce(mb);
    add_losses(mb);
  });
}

void Step::add_losses(const Microbatch& mb) const {
  StepSums& sums = buffers_.totals->sums;
  const auto add = [&](const float* losses, double* sum) {
    add_sum(device_, losses, mb.table().rows, Terms::values, buffers_.totals, sum);
  };
  // Every tensor rank has all of the token losses, but only its part of the router's.
  if (mb.stage + 1 == mesh_.keys().stages() && mesh_.rank(Group::tensor) == 0) {
    add(mb.token_losses, &sums.loss);
    if (staged_.trains && rank_.shape.microbatch.has_mtp) add(mb.shifted.losses, &sums.mtp_loss);
  }
  if (staged_.trains) add(mb.router_losses, &sums.router_loss);
}

void Step::all_reduce_sums() const {
  const PartScope part(Part::exchange);
  mesh_[Group::world].all_reduce(&buffers_.totals->sums, sizeof(StepSums) / sizeof(double), Element::f64);
}

void Step::update() const {
  StepTotals* const totals = buffers_.totals;
  rank_.sharding.reduce_late();
  // ‖g‖² = Σ over the ranks of ‖their shards‖²
  add_gradient_squares(device_, rank_.sharding, totals);
  all_reduce_sums();
  // g ← g × min(1, clip / ‖g‖), and no update at all if g is not finite or an all-to-all overflowed
  clip_and_gate(device_, rank_.gradient_clip, buffers_.scalars, totals);
  rank_.optimizer->step(totals);
  rank_.sharding.all_gather_weights();
  rank_.model.loads.end_step(totals);
}

}  // namespace sheaf
