#include "train/memory.hpp"

#include <numeric>

#include "core/error.hpp"
#include "kernels/pieces.hpp"

namespace sheaf {
namespace {

constexpr std::array<const char*, owner_count> owner_names{"weights",     "gradients", "moments",
                                                           "activations", "scratch",   "inputs"};

}  // namespace

std::string format_bytes(Index bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? fmt::format("{:.1f} MiB", mebibytes)
                          : fmt::format("{:.2f} GiB", mebibytes / 1024);
}

Memory::Memory(Decoder& decoder, const ModelConfig& config, const PassShape& shape, bool trained)
    : decoder_(decoder), config_(config), shape_(shape), trained_(trained) {
  std::array<Arena, owner_count> counters;
  bind(counters);
  std::ranges::transform(counters, bytes_.begin(), &Arena::peak);
}

Index Memory::total() const { return std::accumulate(bytes_.begin(), bytes_.end(), Index{0}); }

std::string Memory::describe() const {
  std::string shares;
  for (std::size_t i = 0; i < owner_count; ++i) {
    if (bytes_.at(i) > 0)
      shares +=
          fmt::format("{}{} {}", shares.empty() ? "" : ", ", owner_names.at(i), format_bytes(bytes_.at(i)));
  }
  return fmt::format("{} ({})", format_bytes(total()), shares);
}

StepBuffers Memory::allocate(const Device& device) {
  std::array<Arena, owner_count> arenas;
  for (std::size_t i = 0; i < owner_count; ++i) {
    try {
      blocks_.at(i) = device.allocate(std::string("Memory::") + owner_names.at(i), bytes_.at(i));
    } catch (const std::exception&) {
      fail("the run needs {}, and that much is not free; is another program using the device?", describe());
    }
    arenas.at(i) = Arena(blocks_.at(i).get());
  }
  for (const Owner owner : {Owner::weights, Owner::gradients, Owner::moments, Owner::inputs}) {
    device.fill(block(owner), 0, bytes(owner));
  }
  return bind(arenas);
}

StepBuffers Memory::bind(std::array<Arena, owner_count>& arenas) const {
  const auto arena = [&](Owner owner) -> Arena& { return arenas.at(static_cast<std::size_t>(owner)); };
  StepBuffers buffers;
  decoder_.parameters().bind(arena(Owner::weights), arena(Owner::gradients), trained_);
  buffers.gradients = decoder_.parameters().flat(Parameters::roles.front()).grad;
  buffers.gradient_count = arena(Owner::gradients).used() / size_of(DType::f32);
  buffers.mean = arena(Owner::moments).take<float>(buffers.gradient_count);
  buffers.variance = arena(Owner::moments).take<float>(buffers.gradient_count);

  const Index rows = shape_.rows();
  const Index pairs = std::ssize(config_.attention.inverse_frequencies);
  Arena& inputs = arena(Owner::inputs);
  buffers.pass_rows = inputs.take<std::int32_t>(3 * rows);
  buffers.scalars = inputs.take<StepScalars>(1);
  buffers.totals = inputs.take<StepTotals>(1);
  buffers.inverse_frequencies = inputs.take<float>(pairs);

  Arenas pass_arenas{arena(Owner::activations), arena(Owner::scratch)};
  Arena& saved = pass_arenas.saved;
  buffers.pass = {.table = lay_out_table(inputs, shape_.slots(), rows, shape_.pack_rows),
                  .tokens = buffers.pass_rows,
                  .targets = buffers.pass_rows + rows,
                  .by_token = buffers.pass_rows + 2 * rows,
                  .scalars = buffers.scalars,
                  .token_losses = saved.take<float>(rows),
                  .router_losses = saved.take<float>(rows),
                  .angles = saved.matrix(DType::f32, rows, 2 * pairs)};
  decoder_.bind(pass_arenas, buffers.pass.table);
  arena(Owner::activations) = saved;
  arena(Owner::scratch) = pass_arenas.scratch;
  return buffers;
}

}  // namespace sheaf
