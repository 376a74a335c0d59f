#include "model/buckets.hpp"

#include <algorithm>

#include "kernels/adamw.hpp"

namespace sheaf {
namespace {

constexpr std::array reduced_in_backward{Group::replicas, Group::expert_replicas, Group::stage};

Index stride_of(const Parameter& parameter) { return round_up(parameter.cols, 8); }

Index padded_size(const Parameter& parameter) {
  return round_up(parameter.rows * stride_of(parameter), adamw_granule);
}

bool is_reduced_late(const Bucket& bucket) {
  return bucket.holders == Group::both_ends || bucket.tower != Tower::decoder;
}

}  // namespace

Buckets::Buckets(Parameters& parameters, const Mesh& mesh, DType type) : mesh_(mesh), type_(type) {
  for (Parameter& parameter : parameters.all()) {
    // As few buckets as will do. A group of the same size as the replicas is the replicas.
    const Index holder_count = mesh.size(parameter.holders);
    const Group holders = holder_count == mesh.size(Group::replicas) ? Group::replicas : parameter.holders;
    const Index layer = holder_count > 1 ? parameter.layer : Parameters::no_layer;
    auto bucket = std::ranges::find_if(buckets_, [&](const Bucket& b) {
      return b.role == parameter.role && b.holders == holders && b.layer == layer &&
             b.tower == parameter.tower;
    });
    if (bucket == buckets_.end())
      bucket = buckets_.insert(bucket, {parameter.role, holders, layer, parameter.tower});
    bucket->parameters.push_back(&parameter);
  }
}

void Buckets::bind(Arena& weights, Arena& grads, Arena& moments, bool trained) {
  for (Bucket& bucket : buckets_) {
    Index size = 0;
    for (const Parameter* parameter : bucket.parameters) size += padded_size(*parameter);
    size = round_up(size, adamw_granule * mesh_.size(bucket.holders));
    const Share own = mesh_.share(size, bucket.holders);
    const DType type = bucket.role == Role::matrix ? type_ : DType::f32;
    bucket.weights = {weights.matrix(type, 1, size), nullptr, own};
    if (trained && type == DType::bf16) bucket.weights.remainder = weights.take<std::int16_t>(own.count);
    const bool changes = trained && bucket.tower != Tower::frozen;
    if (changes) {
      bucket.grad = grads.take<float>(size);
      bucket.mean = moments.take<float>(own.count);
      bucket.variance = moments.take<float>(own.count);
    }

    Index first = 0;
    for (Parameter* parameter : bucket.parameters) {
      parameter->weights = bucket.weights.block({}, {first, 0});
      Matrix& value = parameter->weights.value;
      value = {value.data, type, parameter->rows, parameter->cols, stride_of(*parameter)};
      parameter->grad = {changes ? bucket.grad + first : nullptr, DType::f32, value.rows, value.cols,
                         value.stride};
      first += padded_size(*parameter);
    }
  }
}

bool Buckets::are_shared() const {
  return std::ranges::any_of(reduced_in_backward, [&](Group holders) { return mesh_.size(holders) > 1; });
}

void Buckets::start_reducing(Index layer) const {
  for (const Bucket& bucket : buckets_) {
    if (bucket.layer != layer || is_reduced_late(bucket)) continue;
    mesh_[bucket.holders].start_reduce_scatter(bucket.grad,
                                               bucket.weights.value.cols / mesh_.size(bucket.holders));
  }
}

void Buckets::finish_reducing() const {
  for (const Group holders : reduced_in_backward) mesh_[holders].finish();
}

void Buckets::reduce_late() const {
  for (const Bucket& bucket : buckets_) {
    if (!is_reduced_late(bucket) || bucket.tower == Tower::frozen) continue;
    const Share own = bucket.weights.own;
    mesh_[bucket.holders].reduce_scatter(bucket.grad, bucket.grad + own.first, own.count, Element::f32);
  }
}

void Buckets::share_weights() const {
  for (const Bucket& bucket : buckets_) {
    if (bucket.tower == Tower::frozen) continue;
    const Matrix& all = bucket.weights.value;
    const Share own = bucket.weights.own;
    mesh_[bucket.holders].all_gather(all.col_range(own.first, own.count).data, all.data,
                                     own.count * size_of(all.type));
  }
}

}  // namespace sheaf
