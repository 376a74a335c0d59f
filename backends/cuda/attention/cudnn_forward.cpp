#include "cuda/attention/cudnn_forward.hpp"

#include <cudnn_frontend.h>

#include <array>
#include <cmath>
#include <map>
#include <unordered_map>

#include "core/error.hpp"

namespace sheaf::cuda::attention {
namespace {

namespace fe = cudnn_frontend;

/// Names of the graph's tensors. The ragged ones come first, in the order of `RaggedTable`.
enum Uid : std::uint8_t {
  q_uid,
  k_uid,
  v_uid,
  out_uid,
  sums_uid,
  query_lengths_uid,
  key_lengths_uid,
  offsets_uid
};

void require(fe::error_t status, const char* what) {
  if (status.is_bad()) fail("cuDNN could not {} attention: {}", what, status.get_message());
}

void require(cudnnStatus_t status, const char* what) {
  if (status != CUDNN_STATUS_SUCCESS) fail("cuDNN could not {}: {}", what, cudnnGetErrorString(status));
}

/// cuDNN keeps a few tensor maps for each slot. Its exact need is known only once a plan is built.
Index workspace_bytes(const AttentionShape& shape) { return (Index{1} << 20) + shape.query_slots * 4096; }

struct Scratch {
  RaggedTable ragged;
  void* workspace = nullptr;

  Scratch(Arena& arena, const AttentionShape& shape) {
    ragged.slots = static_cast<int>(shape.query_slots);
    ragged.lengths = arena.take<std::int32_t>(shape.query_slots);
    for (Index*& offsets : ragged.offsets) offsets = arena.take<Index>(shape.query_slots + 1);
    workspace = arena.take<std::byte>(workspace_bytes(shape));
  }
};

std::shared_ptr<fe::graph::Graph> build(cudnnHandle_t handle, const AttentionShape& shape,
                                        const RaggedTable& ragged) {
  using Tensor = fe::graph::Tensor_attributes;
  auto graph = std::make_shared<fe::graph::Graph>();
  graph->set_io_data_type(fe::DataType_t::BFLOAT16)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);

  const Index slots = shape.query_slots;
  const Index longest = round_up(shape.longest, block_rows);
  const auto list = [&](int uid, Index count, fe::DataType_t type) {
    return graph->tensor(
        Tensor().set_uid(uid).set_dim({count, 1, 1, 1}).set_stride({1, 1, 1, 1}).set_data_type(type));
  };
  const auto describe = [&](Tensor& tensor, Uid uid, Index heads, Index size) -> Tensor& {
    const Index stride = ragged.strides[uid];
    return tensor.set_uid(uid)
        .set_dim({slots, heads, longest, size})
        .set_stride({longest * stride, size, stride, 1})
        .set_ragged_offset(list(offsets_uid + static_cast<int>(uid), slots + 1, fe::DataType_t::INT64));
  };
  const auto input = [&](Uid uid, Index heads) {
    Tensor tensor;
    return graph->tensor(describe(tensor, uid, heads, shape.head_size));
  };

  auto options = fe::graph::SDPA_attributes()
                     .set_generate_stats(true)
                     .set_attn_scale(1.0F / std::sqrt(static_cast<float>(shape.head_size)))
                     .set_padding_mask(true)
                     .set_seq_len_q(list(query_lengths_uid, slots, fe::DataType_t::INT32))
                     .set_seq_len_kv(list(key_lengths_uid, slots, fe::DataType_t::INT32));
  if (shape.causal)
    options.set_diagonal_alignment(fe::DiagonalAlignment_t::TOP_LEFT).set_diagonal_band_right_bound(0);
  auto [out, sums] = graph->sdpa(input(q_uid, shape.query_heads), input(k_uid, shape.kv_heads),
                                 input(v_uid, shape.kv_heads), options);
  describe(*out, out_uid, shape.query_heads, shape.head_size).set_output(true);
  describe(*sums, sums_uid, shape.query_heads, 1).set_output(true).set_data_type(fe::DataType_t::FLOAT);

  require(graph->validate(), "describe");
  require(graph->build_operation_graph(handle), "describe");
  require(graph->create_execution_plans({fe::HeurMode_t::A}), "plan");
  graph->deselect_workspace_greater_than(workspace_bytes(shape));
  require(graph->check_support(handle), "plan");
  require(graph->build_plans(handle), "build");
  return graph;
}

}  // namespace

struct CudnnForward::Plans {
  std::unique_ptr<cudnnContext, decltype(&cudnnDestroy)> handle{nullptr, cudnnDestroy};
  std::map<std::array<Index, RaggedTable::tensors>, std::shared_ptr<fe::graph::Graph>> by_strides;
};

CudnnForward::CudnnForward() : plans_(std::make_unique<Plans>()) {}
CudnnForward::~CudnnForward() = default;

bool CudnnForward::takes(const AttentionShape& shape) {
  return (shape.head_size == 64 || shape.head_size == 128 || shape.head_size == 256) &&
         shape.query_rows == shape.key_rows && shape.query_slots == shape.key_slots;
}

Index CudnnForward::scratch_bytes(const AttentionShape& shape) {
  Arena arena;
  const Scratch counted(arena, shape);
  return arena.peak();
}

void CudnnForward::run(const Call& call) {
  if (!plans_->handle) {
    cudnnHandle_t handle = nullptr;
    require(cudnnCreate(&handle), "start");
    plans_->handle.reset(handle);
  }
  require(cudnnSetStream(plans_->handle.get(), call.context.stream), "take the stream");

  const AttentionArgs& args = call.args;
  Arena arena(args.workspace.scratch);
  Scratch scratch(arena, call.shape);
  RaggedTable& ragged = scratch.ragged;
  const std::array strides{args.q.stride, args.k.stride, args.v.stride, args.out.stride,
                           call.shape.query_heads};
  std::ranges::copy(strides, ragged.strides);
  auto& graph = plans_->by_strides[strides];
  if (!graph) graph = build(plans_->handle.get(), call.shape, ragged);

  fill_ragged_table(call.context.stream, args.queries, ragged);
  std::unordered_map<std::int64_t, void*> pointers{{q_uid, args.q.data},
                                                   {k_uid, args.k.data},
                                                   {v_uid, args.v.data},
                                                   {out_uid, args.out.data},
                                                   {sums_uid, call.log_sums},
                                                   {query_lengths_uid, ragged.lengths},
                                                   {key_lengths_uid, ragged.lengths}};
  for (int i = 0; i < RaggedTable::tensors; ++i) pointers[offsets_uid + i] = ragged.offsets[i];
  require(graph->execute(plans_->handle.get(), pointers, scratch.workspace), "run");
}

}  // namespace sheaf::cuda::attention
