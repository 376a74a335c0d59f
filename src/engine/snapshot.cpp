#include "engine/snapshot.hpp"

#include <algorithm>

#include "checkpoint/safetensors_writer.hpp"
#include "engine/upload.hpp"
#include "io/file.hpp"
#include "optim/owned.hpp"

namespace sheaf {
namespace {

constexpr const char* loads_name = "expert_loads";

/// `value_at` takes a place in what the rank owns.
template <class ValueAt>
TensorToWrite slice_of(const char* kind, const Owned& owned, ValueAt value_at) {
  const TensorBlock block = owned.in_tensor;
  return {slice_name(kind, owned.tensor->name, owned.tensor->shape, block.first, block.stride),
          "F32",
          {block.rows, block.cols},
          [=](DurableFile& file) {
            // Enough at once that the writes are large.
            const Index batch = std::min(block.rows, ceil_div(Index{1} << 18, block.cols));
            std::vector<float> values(batch * block.cols);
            for (Index done = 0; done < block.rows; done += batch) {
              const Index rows = std::min(batch, block.rows - done);
              for (Index row = 0; row < rows; ++row) {
                const Index start = owned.at() + (done + row) * owned.pitch();
                for (Index col = 0; col < block.cols; ++col)
                  values[row * block.cols + col] = value_at(start + col);
              }
              file.append(bytes_of(values.data(), rows * block.cols));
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

}  // namespace

std::vector<CarriedWeight> unused_weights(const RankState& rank, const SavedTensors& saved) {
  std::vector<CarriedWeight> weights;
  const World& world = rank.mesh().world();
  for (int turn = 0; const auto& [name, tensor] : saved.all(saved::weight)) {
    const bool is_unused = (name.starts_with(encoder_prefix) && !rank.model.encoder) ||
                           (name.starts_with(multi_token_prefix) && !rank.shape.microbatch.has_mtp);
    if (!is_unused || turn++ % world.size() != world.rank()) continue;
    std::vector<float> values(elements_of(tensor.shape()));
    tensor.read(0, std::ssize(values), values.data());
    weights.push_back({name, tensor.shape(), std::move(values)});
  }
  return weights;
}

Snapshot::Snapshot(const RankState& rank, std::span<const CarriedWeight> carried)
    : rank_(rank), carried_(carried) {
  Arena counter;
  gather(counter, false);
  bytes_ = counter.peak();
}

void Snapshot::allocate() {
  if (Device::is_host()) {
    const Index memory = rank_.backend().hardware().memory_bytes / rank_.mesh().world().ranks_on_device();
    if (rank_.memory.total() + bytes_ > memory / 4 * 3) return;
  }
  try {
    block_ = rank_.mesh().device().allocate_staging("Snapshot::copy", bytes_);
  } catch (const std::exception&) {
    fail("checkpoints need {} of host memory for this rank, and that much is not free", format_bytes(bytes_));
  }
}

void Snapshot::gather(Arena& arena, bool copies) {
  const auto on_host = [&](void* array, Index bytes) -> void* {
    if (array == nullptr) return nullptr;
    void* const copy = arena.take<std::byte>(bytes);
    if (!copies) return array;
    rank_.mesh().device().copy(copy, array, bytes);
    return copy;
  };
  const auto values_of = [&]<class T>(T* values, Index first, Index count) {
    return static_cast<T*>(on_host(values != nullptr ? values + first : nullptr, count * Index{sizeof(T)}));
  };
  weights_.clear();
  for (const Parameter& parameter : rank_.model.parameters.all()) {
    const auto& [value, remainder, own, kept] = parameter.weights;
    const Index start = std::max<Index>(own.first, 0);
    const Index count = std::min(own.end(), value.rows * value.stride) - start;
    if (count <= 0 || std::ranges::all_of(parameter.tensors, &NamedTensor::stays_in_source)) continue;
    if (parameter.codes != nullptr) {
      weights_.push_back({&parameter, 0, parameter.original.get(), nullptr});
      continue;
    }
    const Index bytes = size_of(value.type);
    weights_.push_back({&parameter, start - own.first,
                        on_host(parameter.weights.home_of(start), count * bytes),
                        values_of(remainder, start - own.first, count)});
  }
  state_ = rank_.optimizer->state();
  for (Optimizer::State& state : state_)
    state.values.data = on_host(state.values.data, state.values.cols * size_of(state.values.type));
}

bool Snapshot::take(bool steps_follow) {
  const Device& device = rank_.mesh().device();
  const bool copies = !Device::is_host() || (steps_follow && block_);
  Arena arena = copies ? Arena(block_.get()) : Arena();
  gather(arena, copies);
  if (const Index count = rank_.model.loads.size(); count > 0 && rank_.mesh().rank(Group::world) == 0)
    loads_ = device.download(rank_.model.loads.previous(), count);
  device.fence();
  return copies;
}

std::vector<FileSum> Snapshot::write(const std::filesystem::path& folder) const {
  std::vector<TensorToWrite> weights;
  std::vector<TensorToWrite> optimizer;
  const auto floats = [](const void* array, DType type = DType::f32) {
    return [=](Index i) {
      return with_scalar(type,
                         [&]<class T>(T) { return static_cast<float>(static_cast<const T*>(array)[i]); });
    };
  };
  for (const Weights& part : weights_) {
    const auto joined = [part](Index i) {
      return join_master(static_cast<const Bf16*>(part.value)[i],
                         part.remainder != nullptr ? part.remainder[i] : std::int16_t{0});
    };
    for (Owned owned : owned_by({&part.parameter, 1})) {
      owned.weights.own.first += part.first;  // the copy starts there
      weights.push_back(part.parameter->value().type == DType::f32
                            ? slice_of(saved::weight, owned, floats(part.value))
                            : slice_of(saved::weight, owned, joined));
    }
  }
  for (const auto& [name, bucket, values] : state_) {
    for (const Owned& owned : owned_by(bucket->parameters))
      optimizer.push_back(slice_of(name, owned, floats(values.data, values.type)));
  }
  for (const CarriedWeight& weight : carried_)
    weights.push_back(flat_slice(saved::weight, weight.name, weight.shape, 0, weight.values));
  if (!loads_.empty())
    optimizer.push_back(flat_slice(saved::count, loads_name, rank_.model.loads.shape(), 0, loads_));
  const int rank = rank_.mesh().world().rank();
  make_folders(folder);
  return {write_safetensors(folder / file_name_of(FileKind::weights, rank), std::move(weights)),
          write_safetensors(folder / file_name_of(FileKind::optimizer, rank), std::move(optimizer))};
}

void restore_optimizer(const RankState& rank, const SavedTensors& tensors, Index updates) {
  const Device& device = rank.mesh().device();
  device.upload<std::int64_t>(&rank.buffers.totals->updates, {&updates, 1});
  std::vector<Upload> uploads;
  for (const auto& [name, bucket, values] : rank.optimizer->state()) {
    for (const Owned& owned : owned_by(bucket->parameters)) {
      const NamedTensor& tensor = *owned.tensor;
      // An encoder that was unused until now starts without state.
      if (bucket->group == ParameterGroup::encoder && !tensors.has(name, tensor.name)) continue;
      const TensorBlock& block = owned.in_tensor;
      uploads.push_back({tensors.at(name, tensor.name, tensor.shape).block_reader(),
                         block,
                         {{values.col_range(owned.at(), block.cols).data, values.type, block.rows, block.cols,
                           owned.pitch()}}});
    }
  }
  upload_all(device, uploads);
  if (const Index count = rank.model.loads.size(); count > 0) {
    std::vector<std::int32_t> loads(count);
    tensors.at(saved::count, loads_name, rank.model.loads.shape()).read(0, count, loads.data());
    device.upload<std::int32_t>(rank.model.loads.previous(), loads);
  }
}

}  // namespace sheaf
