#include "train/snapshot.hpp"

#include <algorithm>

#include "checkpoint/safetensors_writer.hpp"
#include "data/file.hpp"
#include "train/weights.hpp"

namespace sheaf {
namespace {

constexpr const char* loads_name = "expert_loads";

/// Elements that this rank owns. (row, col) is the tensor's `first + row × stride + col`, and the bucket's
/// `own.first + at + row × pitch + col`.
struct Owned {
  const NamedTensor* tensor;
  Index rows;
  Index cols;
  Index first;
  Index stride;
  Index at;
  Index pitch;
};

/// A rank owns a flat range, which may begin and end within a row: so up to three rectangles of each part.
void add_owned(const MasterWeights& weights, const NamedTensor& tensor, const NamedTensor::Part& part,
               std::vector<Owned>& owned) {
  const Share own = weights.block(part.rows, part.cols).own;
  const Index pitch = weights.value.stride;
  for (Index row = std::max<Index>(own.first, 0) / pitch; row < part.rows.count && row * pitch < own.end();) {
    const Index left = std::max<Index>(own.first - row * pitch, 0);
    const Index cols = std::min(part.cols.count, own.end() - row * pitch) - left;
    const Index rows =
        cols == part.cols.count ? std::min(part.rows.count, (own.end() - cols) / pitch + 1) - row : 1;
    if (cols > 0) {
      owned.push_back({&tensor, rows, cols, part.first + row * part.stride + left, part.stride,
                       row * pitch + left - own.first, pitch});
    }
    row += rows;
  }
}

std::vector<Owned> owned_by(const Bucket& bucket) {
  std::vector<Owned> owned;
  for (const Parameter* parameter : bucket.parameters) {
    for (const NamedTensor& tensor : parameter->tensors) {
      for (const NamedTensor::Part& part : tensor.parts) {
        if (part.cols.count > 0) add_owned(parameter->weights, tensor, part, owned);
      }
    }
  }
  return owned;
}

/// `value_at` takes a place in what the rank owns.
template <class ValueAt>
TensorToWrite slice_of(const char* kind, const Owned& owned, ValueAt value_at) {
  return {slice_name(kind, owned.tensor->name, owned.tensor->shape, owned.first, owned.stride),
          "F32",
          {owned.rows, owned.cols},
          [=](DurableFile& file) {
            // Enough at once that the writes are large.
            const Index batch = std::min(owned.rows, ceil_div(Index{1} << 18, owned.cols));
            std::vector<float> values(batch * owned.cols);
            for (Index done = 0; done < owned.rows; done += batch) {
              const Index rows = std::min(batch, owned.rows - done);
              for (Index row = 0; row < rows; ++row) {
                const Index start = owned.at + (done + row) * owned.pitch;
                for (Index col = 0; col < owned.cols; ++col)
                  values[row * owned.cols + col] = value_at(start + col);
              }
              file.append(bytes_of(values.data(), rows * owned.cols));
            }
          }};
}

/// Consecutive elements of a tensor. `values` must outlive the result.
template <class T>
TensorToWrite flat_slice(const char* kind, const std::string& name, const std::vector<Index>& shape,
                         Index first, const std::vector<T>& values) {
  return {slice_name(kind, name, shape, first, std::ssize(values)),
          std::is_integral_v<T> ? "I32" : "F32",
          {1, std::ssize(values)},
          [&values](DurableFile& file) { file.append(bytes_of(values.data(), values.size())); }};
}

/// The multi-token layer comes after the others.
std::vector<Index> loads_shape(const Plan& plan) {
  const ModelConfig& model = plan.deck.model;
  return {std::ssize(model.layers) + (model.has_mtp ? 1 : 0), model.moe.experts};
}

/// The part of the expert loads that this stage counts.
Share own_loads(const Plan& plan) {
  const ModelConfig& model = plan.deck.model;
  Share layers = layers_of_stage(plan.mesh.keys(), std::ssize(model.layers), plan.mesh.rank(Group::pipeline));
  if (model.has_mtp && plan.mesh.is_last_stage()) ++layers.count;
  return layers.times(model.moe.experts);
}

void restore_moment(const Device& device, const SavedTensor& from, const Owned& owned, float* to) {
  const Index batch = std::min(owned.rows, ceil_div(Index{1} << 20, owned.pitch));
  // Where rows lie apart, the elements between them are padding.
  std::vector<float> values((batch - 1) * owned.pitch + owned.cols);
  for (Index done = 0; done < owned.rows; done += batch) {
    const Index rows = std::min(batch, owned.rows - done);
    for (Index row = 0; row < rows; ++row)
      from.read(owned.first + (done + row) * owned.stride, owned.cols, &values[row * owned.pitch]);
    device.upload<float>(to + owned.at + done * owned.pitch,
                         std::span(values).first((rows - 1) * owned.pitch + owned.cols));
  }
}

}  // namespace

std::vector<CarriedWeight> unused_weights(const Plan& plan, const SavedTensors& saved) {
  std::vector<CarriedWeight> weights;
  const World& world = plan.mesh.world();
  for (int turn = 0; const auto& [name, tensor] : saved.all(saved::weight)) {
    const bool is_unused = (name.starts_with(encoder_prefix) && !plan.decoder.encoder()) ||
                           (name.starts_with(multi_token_prefix) && !plan.deck.model.has_mtp);
    if (!is_unused || turn++ % world.size() != world.rank()) continue;
    std::vector<float> values(elements_of(tensor.shape()));
    tensor.read(0, std::ssize(values), values.data());
    weights.push_back({name, tensor.shape(), std::move(values)});
  }
  return weights;
}

Snapshot::Snapshot(const Plan& plan, std::span<const CarriedWeight> carried)
    : plan_(plan), carried_(carried) {
  Arena counter;
  gather(counter, false);
  bytes_ = counter.peak();
  if (Device::is_host()) {
    const Index memory = plan.backend.hardware().memory_bytes / plan.mesh.world().ranks_on_device();
    if (plan.memory.total() + bytes_ > memory / 4 * 3) return;
  }
  try {
    block_ = plan.mesh.device().allocate_staging("Snapshot::copy", bytes_);
  } catch (const std::exception&) {
    fail("checkpoints need {} of host memory for this rank, and that much is not free", format_bytes(bytes_));
  }
}

void Snapshot::gather(Arena& arena, bool copies) {
  const auto on_host = [&](const void* array, Index bytes) -> const void* {
    if (array == nullptr) return nullptr;
    void* const copy = arena.take<std::byte>(bytes);
    if (!copies) return array;
    plan_.mesh.device().copy(copy, array, bytes);
    return copy;
  };
  arrays_.clear();
  for (const Bucket& bucket : plan_.decoder.buckets().all()) {
    const auto& [value, remainder, own] = bucket.weights;
    const auto array = [&, count = own.count]<class T>(const T* values) {
      return static_cast<const T*>(on_host(values, count * Index{sizeof(T)}));
    };
    arrays_.push_back({&bucket,
                       on_host(value.col_range(own.first, own.count).data, own.count * size_of(value.type)),
                       array(remainder), array(bucket.mean), array(bucket.variance)});
  }
}

bool Snapshot::take(bool steps_follow) {
  const Device& device = plan_.mesh.device();
  const bool copies = !Device::is_host() || (steps_follow && block_);
  Arena arena = copies ? Arena(block_.get()) : Arena();
  gather(arena, copies);
  if (const Share own = own_loads(plan_); own.count > 0 && plan_.mesh.rank(Group::stage) == 0)
    loads_ = device.download(plan_.decoder.loads().previous + own.first, own.count);
  device.fence();
  return copies;
}

std::vector<FileSum> Snapshot::write(const std::filesystem::path& folder) const {
  std::vector<TensorToWrite> weights;
  std::vector<TensorToWrite> optimizer;
  for (const Arrays& arrays : arrays_) {
    const auto floats = [](const void* array) {
      return [array](Index i) { return static_cast<const float*>(array)[i]; };
    };
    const auto joined = [arrays](Index i) {
      return join_master(static_cast<const Bf16*>(arrays.value)[i],
                         arrays.remainder != nullptr ? arrays.remainder[i] : std::int16_t{0});
    };
    for (const Owned& owned : owned_by(*arrays.bucket)) {
      weights.push_back(arrays.bucket->weights.value.type == DType::f32
                            ? slice_of(saved::weight, owned, floats(arrays.value))
                            : slice_of(saved::weight, owned, joined));
      if (arrays.mean == nullptr) continue;
      optimizer.push_back(slice_of(saved::mean, owned, floats(arrays.mean)));
      optimizer.push_back(slice_of(saved::variance, owned, floats(arrays.variance)));
    }
  }
  for (const CarriedWeight& weight : carried_)
    weights.push_back(flat_slice(saved::weight, weight.name, weight.shape, 0, weight.values));
  if (!loads_.empty())
    optimizer.push_back(
        flat_slice(saved::count, loads_name, loads_shape(plan_), own_loads(plan_).first, loads_));
  const int rank = plan_.mesh.world().rank();
  make_folders(folder);
  return {write_safetensors(folder / file_name_of(FileKind::weights, rank), std::move(weights)),
          write_safetensors(folder / file_name_of(FileKind::optimizer, rank), std::move(optimizer))};
}

void restore_optimizer(const Plan& plan, const SavedTensors& tensors) {
  const Device& device = plan.mesh.device();
  for (const Bucket& bucket : plan.decoder.buckets().all()) {
    if (bucket.mean == nullptr) continue;
    for (const Owned& owned : owned_by(bucket)) {
      const NamedTensor& tensor = *owned.tensor;
      // An encoder that was unused until now starts without moments.
      if (bucket.tower != Tower::decoder && !tensors.has(saved::mean, tensor.name)) continue;
      restore_moment(device, tensors.at(saved::mean, tensor.name, tensor.shape), owned, bucket.mean);
      restore_moment(device, tensors.at(saved::variance, tensor.name, tensor.shape), owned, bucket.variance);
    }
  }
  if (const Share own = own_loads(plan); own.count > 0) {
    std::vector<std::int32_t> loads(own.count);
    tensors.at(saved::count, loads_name, loads_shape(plan)).read(own.first, own.count, loads.data());
    device.upload<std::int32_t>(plan.decoder.loads().previous + own.first, loads);
  }
}

}  // namespace sheaf
