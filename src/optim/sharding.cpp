#include "optim/sharding.hpp"

#include <algorithm>

#include "backend/profiling.hpp"

namespace sheaf {
namespace {

constexpr std::array reduced_in_backward{Group::replicas, Group::expert_replicas, Group::expert_stage,
                                         Group::stage};

Index stride_of(const Parameter& parameter) { return round_up(parameter.cols, 8); }

Index padded_size(const Parameter& parameter) {
  return round_up(parameter.rows * stride_of(parameter), shard_granule);
}

bool is_reduced_late(const Bucket& bucket) {
  return bucket.holders == Group::embedding || bucket.group == ParameterGroup::encoder;
}

/// Not an embedding, the head, a router or a vector. The encoder's patch embedding is stored as a
/// convolution.
bool is_hidden_matrix(const Parameter& parameter) {
  const NamedTensor& tensor = parameter.tensors.front();
  return parameter.is_routed() || is_adapter(tensor.name) ||
         (parameter.is_linear && !parameter.is_router && tensor.shape.size() == 2);
}

}  // namespace

Sharding::Sharding(Parameters& parameters, const Mesh& mesh, DType type, bool trains, bool with_muon)
    : mesh_(mesh), type_(type) {
  for (Parameter& parameter : parameters.all()) {
    if (parameter.fp8_bytes > 0) {
      in_fp8_.push_back(&parameter);
      continue;
    }
    // Holders that coincide with the replicas share their buckets, and lone ones need none for each layer.
    const Index holder_count = mesh.size(parameter.holders);
    const bool are_replicas =
        holder_count == mesh.size(Group::replicas) && parameter.holders != Group::expert_stage;
    const Bucket wanted{parameter.kind,
                        parameter.group,
                        trains && parameter.trainable,
                        are_replicas ? Group::replicas : parameter.holders,
                        holder_count > 1 ? parameter.layer : Parameters::no_layer,
                        with_muon && is_hidden_matrix(parameter)};
    const auto key = [](const Bucket& b) {
      return std::tuple(b.kind, b.group, b.trainable, b.holders, b.layer, b.takes_muon);
    };
    auto bucket = std::ranges::find(buckets_, key(wanted), key);
    if (bucket == buckets_.end()) bucket = buckets_.insert(bucket, wanted);
    bucket->parameters.push_back(&parameter);
  }
  for (const Bucket& bucket : buckets_) {
    if (bucket.trainable) trainable_.push_back(&bucket);
  }
}

void Sharding::bind(Arena& weights, Arena& grads, Arena& scratch) {
  for (Parameter* parameter : in_fp8_) {
    const Index mark = scratch.used();
    const Matrix value = scratch.matrix(type_, parameter->rows, parameter->cols);
    scratch.rewind(mark);
    parameter->weights = {value, nullptr,
                          mesh_.own_range(value.rows, parameter->holders).times(value.stride)};
    parameter->codes = weights.take<std::byte>(parameter->fp8_bytes);
  }
  for (Bucket& bucket : buckets_) {
    Index size = 0;
    for (const Parameter* parameter : bucket.parameters) size += padded_size(*parameter);
    size = round_up(size, shard_granule * mesh_.size(bucket.holders));
    const DType type = bucket.kind == ParameterKind::matrix ? type_ : DType::f32;
    bucket.weights = {weights.matrix(type, 1, size), nullptr, mesh_.own_range(size, bucket.holders)};
    if (bucket.trainable && type == DType::bf16)
      bucket.weights.remainder = weights.take<std::int16_t>(bucket.shard().count);
    if (bucket.trainable) bucket.grad = grads.take<float>(size);

    Index first = 0;
    for (Parameter* parameter : bucket.parameters) {
      parameter->weights = bucket.weights.block({}, {first, 0});
      Matrix& value = parameter->weights.value;
      value = {value.data, type, parameter->rows, parameter->cols, stride_of(*parameter)};
      if (bucket.trainable)
        parameter->grad = {bucket.grad + first, DType::f32, value.rows, value.cols, value.stride};
      first += padded_size(*parameter);
    }
  }
}

bool Sharding::is_replicated() const {
  return std::ranges::any_of(reduced_in_backward, [&](Group holders) { return mesh_.size(holders) > 1; });
}

void Sharding::zero_gradients(ParameterGroup group) const {
  for (const Bucket* bucket : trainable_) {
    if (bucket->group == group)
      mesh_.device().fill(bucket->grad, 0, bucket->weights.value.cols * size_of(DType::f32));
  }
}

void Sharding::start_reduce(Index layer) const {
  for (const Bucket* bucket : trainable_) {
    if (bucket->layer != layer || is_reduced_late(*bucket)) continue;
    mesh_.start([this, bucket] {
      const IndexRange shard = bucket->shard();
      mesh_[bucket->holders].reduce_scatter(bucket->grad, bucket->grad + shard.first, shard.count,
                                            Element::f32);
    });
  }
}

void Sharding::finish_reduce() const {
  const PartScope part(Part::exchange);
  mesh_.device().finish_messages();
}

void Sharding::reduce_late() const {
  const PartScope part(Part::exchange);
  for (const Bucket* bucket : trainable_) {
    const IndexRange shard = bucket->shard();
    if (is_reduced_late(*bucket))
      mesh_[bucket->holders].reduce_scatter(bucket->grad, bucket->grad + shard.first, shard.count,
                                            Element::f32);
  }
}

void Sharding::all_gather_weights() const {
  const PartScope part(Part::exchange);
  for (const Bucket* bucket : trainable_) {
    const Matrix& all = bucket->weights.value;
    const Matrix own = all.col_range(bucket->shard().first, bucket->shard().count);
    mesh_[bucket->holders].all_gather(own.data, all.data, own.cols * size_of(all.type));
  }
}

}  // namespace sheaf
