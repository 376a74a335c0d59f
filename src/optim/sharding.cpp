#include "optim/sharding.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include "backend/profiling.hpp"
#include "kernels/affine.hpp"
#include "kernels/rows.hpp"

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

/// Two buffers, for the even and the odd layers. A layer's buckets lie side by side in one.
struct Lender {
  std::map<Index, Index> bytes;  ///< by layer
  std::array<std::byte*, 2> buffers{};

  void take(Arena& arena) {
    for (const Index parity : {0, 1}) {
      Index most = 0;
      for (const auto& [layer, size] : bytes) most = std::max(most, layer % 2 == parity ? size : 0);
      buffers.at(parity) = arena.take<std::byte>(most);
    }
  }
  void* lend(Index layer, Index size) { return buffers.at(layer % 2) + (bytes.at(layer) -= size); }
};

}  // namespace

Sharding::Sharding(Parameters& parameters, const Mesh& mesh, DType type, bool trains, bool with_muon,
                   Index lent_layers)
    : mesh_(mesh), type_(type) {
  for (Parameter& parameter : parameters.all()) {
    if (parameter.stays_in_files) continue;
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
                        with_muon && is_hidden_matrix(parameter),
                        holder_count > 1 && is_in_layers(parameter, lent_layers)};
    lends_ = lends_ || wanted.is_lent;
    const auto key = [](const Bucket& b) {
      return std::tuple(b.kind, b.group, b.trainable, b.holders, b.layer, b.takes_muon, b.is_lent);
    };
    auto bucket = std::ranges::find(buckets_, key(wanted), key);
    if (bucket == buckets_.end()) bucket = buckets_.insert(bucket, wanted);
    bucket->parameters.push_back(&parameter);
  }
  // For `shareable_bytes`.
  std::ranges::stable_partition(buckets_,
                                [](const Bucket& bucket) { return bucket.kind == ParameterKind::matrix; });
  for (const Bucket& bucket : buckets_) {
    if (bucket.trainable) trainable_.push_back(&bucket);
  }
}

Index Sharding::size_of_whole(const Bucket& bucket) const {
  Index size = 0;
  for (const Parameter* parameter : bucket.parameters) size += padded_size(*parameter);
  return round_up(size, shard_granule * mesh_.size(bucket.holders));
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

  Lender weights_lender;
  Lender grads_lender;
  for (const Bucket& bucket : buckets_) {
    if (bucket.is_lent)
      weights_lender.bytes[bucket.layer] += size_of_whole(bucket) * size_of(type_of(bucket));
    if (bucket.is_lent && bucket.trainable)
      grads_lender.bytes[bucket.layer] += size_of_whole(bucket) * size_of(DType::f32);
  }
  weights_lender.take(weights);
  grads_lender.take(grads);

  for (Bucket& bucket : buckets_) {
    const Index size = size_of_whole(bucket);
    const IndexRange shard = mesh_.own_range(size, bucket.holders);
    const DType type = type_of(bucket);
    const Index kept = bucket.is_lent ? shard.count : size;
    void* const values = weights.take<std::byte>(kept * size_of(type));
    bucket.weights = {{values, type, 1, size, size}, nullptr, shard};
    if (bucket.is_lent)
      bucket.weights.kept =
          std::exchange(bucket.weights.value.data, weights_lender.lend(bucket.layer, size * size_of(type)));
    if (bucket.trainable) {
      if (type == DType::bf16) bucket.weights.remainder = weights.take<std::int16_t>(shard.count);
      float* const grad = grads.take<float>(kept);
      bucket.grad = bucket.is_lent
                        ? static_cast<float*>(grads_lender.lend(bucket.layer, size * size_of(DType::f32)))
                        : grad;
      bucket.own_grad = bucket.is_lent ? grad : grad + shard.first;
    }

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

Index Sharding::shareable_bytes(const std::function<Index(Index)>& freed) const {
  if (lends_) return 0;
  Index most = std::numeric_limits<Index>::max();
  Index end = 0;
  for (const Bucket* bucket : trainable_) {
    for (const Parameter* parameter : bucket->parameters) {
      const Matrix& grad = parameter->grad;
      const bool one_layer_writes_it = parameter->kind == ParameterKind::matrix &&
                                       parameter->group == ParameterGroup::decoder &&
                                       parameter->holders != Group::embedding;
      // Padding must stay zero.
      const bool is_padded =
          grad.data != trainable_.front()->grad + end / size_of(grad.type) || grad.cols != grad.stride;
      if (!one_layer_writes_it || is_padded) return std::min(most, end);
      most = std::min(most, end + freed(parameter->layer));
      end += bytes_of(grad);
    }
  }
  return std::min(most, end);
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

Event Sharding::fetch(Index layer, bool is_backward) const {
  if (!lends_) return {};
  return mesh_.start([this, layer, is_backward] {
    for (const Bucket& bucket : buckets_) {
      if (!bucket.is_lent || bucket.layer != layer) continue;
      all_gather(bucket);
      // The layer adds to it, or leaves its padding alone.
      if (is_backward && bucket.trainable)
        mesh_.device().fill(bucket.grad, 0, bucket.weights.value.cols * size_of(DType::f32));
    }
  });
}

void Sharding::start_reduce(Index layer, const Microbatch& mb) const {
  for (const Bucket* bucket : trainable_) {
    if (bucket->layer != layer || is_reduced_late(*bucket) || !(bucket->is_lent || mb.reduce)) continue;
    mesh_.start([this, bucket, accumulate = mb.accumulate] {
      const IndexRange shard = bucket->shard();
      const bool adds = bucket->is_lent && accumulate;
      float* const sum = adds ? bucket->grad + shard.first : bucket->own_grad;
      mesh_[bucket->holders].reduce_scatter(bucket->grad, sum, shard.count, Element::f32);
      const auto rows = [&](float* values) {
        return Matrix{values, DType::f32, shard.count / shard_granule, shard_granule, shard_granule};
      };
      if (adds) add_scaled(mesh_.device(), 1, rows(sum), rows(bucket->own_grad), rows(bucket->own_grad));
    });
  }
}

void Sharding::finish_reduce(const Microbatch& mb) const {
  if (!mb.reduce && !lends_) return;
  const PartScope part(Part::exchange);
  mesh_.device().finish_messages();
}

void Sharding::reduce_late() const {
  const PartScope part(Part::exchange);
  for (const Bucket* bucket : trainable_) {
    if (is_reduced_late(*bucket))
      mesh_[bucket->holders].reduce_scatter(bucket->grad, bucket->own_grad, bucket->shard().count,
                                            Element::f32);
  }
}

void Sharding::all_gather(const Bucket& bucket) const {
  const MasterWeights& all = bucket.weights;
  mesh_[bucket.holders].all_gather(all.home_of(all.own.first), all.value.data,
                                   all.own.count * size_of(all.value.type));
}

void Sharding::all_gather_weights() const {
  const PartScope part(Part::exchange);
  for (const Bucket* bucket : trainable_) {
    if (!bucket->is_lent) all_gather(*bucket);
  }
}

void Sharding::share_weights() const {
  for (const Bucket& bucket : buckets_) {
    if (!bucket.is_lent) all_gather(bucket);
  }
}

}  // namespace sheaf
