#include "cuda/attention/cudnn.hpp"

#include <cudnn_frontend.h>

#include <algorithm>
#include <map>
#include <unordered_map>

#include "core/error.hpp"
#include "cuda/context.hpp"

namespace sheaf::cuda::attention {
namespace {

namespace fe = cudnn_frontend;
using Tensor = fe::graph::Tensor_attributes;

/// Names of a graph's tensors. The ragged ones come first, in the order of `RaggedTable`.
enum Uid : std::uint8_t {
  q_uid,
  k_uid,
  v_uid,
  out_uid,
  sums_uid,
  q_grad_uid,
  k_grad_uid,
  v_grad_uid,
  out_grad_uid,
  query_lengths_uid,
  key_lengths_uid,
  offsets_uid
};

bool is_of_keys(int uid) { return uid == k_uid || uid == v_uid || uid == k_grad_uid || uid == v_grad_uid; }

/// The ragged tensors of a pass, by their names.
using Matrices = std::vector<Matrix>;

void require(fe::error_t status, const char* what) {
  if (status.is_bad()) fail("cuDNN could not {} attention: {}", what, status.get_message());
}

void require(cudnnStatus_t status, const char* what) {
  if (status != CUDNN_STATUS_SUCCESS) fail("cuDNN could not {}: {}", what, cudnnGetErrorString(status));
}

/// Describes one pass to cuDNN.
class Description {
 public:
  Description(const AttentionShape& shape, const Matrices& matrices) : shape_(shape), matrices_(matrices) {
    graph_->set_io_data_type(fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
  }

  void forward() {
    auto options = masked(fe::graph::SDPA_attributes()).set_generate_stats(true);
    auto [out, sums] = graph_->sdpa(input(q_uid), input(k_uid), input(v_uid), options);
    describe(*out, out_uid).set_output(true);
    describe(*sums, sums_uid).set_output(true);
  }

  void backward() {
    // Without the totals, cuDNN sizes its buffers for the longest document in every slot.
    auto options = masked(fe::graph::SDPA_backward_attributes())
                       .set_deterministic_algorithm(true)
                       .set_max_total_seq_len_q(round_up(shape_.query_rows, block_rows))
                       .set_max_total_seq_len_kv(round_up(shape_.key_rows, block_rows));
    auto [q, k, v] = graph_->sdpa_backward(input(q_uid), input(k_uid), input(v_uid), input(out_uid),
                                           input(out_grad_uid), input(sums_uid), options);
    describe(*q, q_grad_uid).set_output(true);
    describe(*k, k_grad_uid).set_output(true);
    describe(*v, v_grad_uid).set_output(true);
  }

  std::shared_ptr<fe::graph::Graph> build(cudnnHandle_t handle, Index workspace_bytes) {
    require(graph_->validate(), "describe");
    require(graph_->build_operation_graph(handle), "describe");
    require(graph_->create_execution_plans({fe::HeurMode_t::A}), "plan");
    graph_->deselect_workspace_greater_than(workspace_bytes);
    require(graph_->check_support(handle), "plan");
    require(graph_->build_plans(handle), "build");
    std::int64_t needed = 0;  // with the front end's own buffers
    require(graph_->get_workspace_size(needed), "size");
    if (needed > workspace_bytes) {
      fail("cuDNN needs {} bytes of workspace for attention, and has {}", needed, workspace_bytes);
    }
    return graph_;
  }

 private:
  std::shared_ptr<Tensor> list(int uid, Index count, fe::DataType_t type) {
    return graph_->tensor(
        Tensor().set_uid(uid).set_dim({count, 1, 1, 1}).set_stride({1, 1, 1, 1}).set_data_type(type));
  }

  Tensor& describe(Tensor& tensor, Uid uid) {
    const Matrix& matrix = matrices_[uid];
    const Index slots = shape_.key_slots;
    const Index rows = is_of_keys(uid) ? shape_.key_rows : shape_.query_rows;
    const Index longest = round_up(std::min(shape_.longest, rows), block_rows);
    const Index size = uid == sums_uid ? 1 : shape_.head_size;
    if (uid == sums_uid) tensor.set_data_type(fe::DataType_t::FLOAT);
    return tensor.set_uid(uid)
        .set_dim({slots, matrix.cols / size, longest, size})
        .set_stride({longest * matrix.stride, size, matrix.stride, 1})
        .set_ragged_offset(list(offsets_uid + static_cast<int>(uid), slots + 1, fe::DataType_t::INT64));
  }

  std::shared_ptr<Tensor> input(Uid uid) {
    Tensor tensor;
    return graph_->tensor(describe(tensor, uid));
  }

  template <class Options>
  Options masked(Options options) {
    options.set_attn_scale(shape_.softmax_scale())
        .set_padding_mask(true)
        .set_seq_len_q(list(query_lengths_uid, shape_.key_slots, fe::DataType_t::INT32))
        .set_seq_len_kv(list(key_lengths_uid, shape_.key_slots, fe::DataType_t::INT32));
    if (shape_.causal) {
      using Corner = fe::DiagonalAlignment_t;
      options.set_diagonal_alignment(turns_of(shape_) > 1 ? Corner::BOTTOM_RIGHT : Corner::TOP_LEFT)
          .set_diagonal_band_right_bound(0);
    }
    return options;
  }

  const AttentionShape& shape_;
  const Matrices& matrices_;
  std::shared_ptr<fe::graph::Graph> graph_ = std::make_shared<fe::graph::Graph>();
};

Matrices forward_matrices(const AttentionShape& shape, const AttentionArgs& args) {
  const Matrix sums{args.workspace.saved, DType::f32, args.q.rows, shape.query_heads, shape.query_heads};
  return {args.q, args.k, args.v, args.out, sums};
}

}  // namespace

struct Cudnn::State {
  Context context;
  AttentionShape shape;
  std::unique_ptr<cudnnContext, decltype(&cudnnDestroy)> handle{nullptr, cudnnDestroy};
  std::map<std::vector<Index>, std::shared_ptr<fe::graph::Graph>> by_strides{};

  void run(void (Description::*pass)(), const AttentionArgs& args, const Matrices& matrices,
           CudnnScratch& scratch, int turn) {
    if (!handle) {
      cudnnHandle_t created = nullptr;
      require(cudnnCreate(&created), "start");
      handle.reset(created);
    }
    require(cudnnSetStream(handle.get(), context.stream), "take the stream");

    std::unordered_map<std::int64_t, void*> pointers{{query_lengths_uid, scratch.table.query_lengths},
                                                     {key_lengths_uid, scratch.table.key_lengths}};
    std::vector<Index> strides;
    for (int uid = 0; uid < std::ssize(matrices); ++uid) {
      RaggedTable::Offsets& offsets = scratch.table.offsets[uid];
      offsets.stride = strides.emplace_back(matrices[uid].stride);
      offsets.of_keys = is_of_keys(uid);
      pointers[uid] = matrices[uid].data;
      pointers[offsets_uid + uid] = offsets.list;
    }
    auto& graph = by_strides[strides];
    if (!graph) {
      Description description(shape, matrices);
      (description.*pass)();
      graph = description.build(handle.get(), scratch.workspace_bytes);
    }
    fill_ragged_table(context, args, scratch.table, turn);
    require(graph->execute(handle.get(), pointers, scratch.workspace), "run");
  }
};

Cudnn::Cudnn(const Context& context, const AttentionShape& shape)
    : state_(std::make_unique<State>(State{context, shape})) {}

Cudnn::~Cudnn() = default;

int Cudnn::version() {
  const auto loaded = static_cast<int>(cudnnGetVersion());
  return CUDNN_FRONTEND_VERSION >= 12600 ? loaded : std::min(loaded, 92499);
}

bool Cudnn::takes(const AttentionArgs& args) const {
  return turns_of(state_->shape) == 1 ? args.queries.pieces == args.keys.pieces
                                      : args.queries.slots == 2 * args.keys.slots;
}

void Cudnn::forward(const AttentionArgs& args, CudnnScratch scratch) {
  for (int turn = 0; turn < scratch.table.turns; ++turn)
    state_->run(&Description::forward, args, forward_matrices(state_->shape, args), scratch, turn);
}

void Cudnn::backward(const AttentionArgs& args, const AttentionGrads& grads, CudnnScratch scratch) {
  Matrices matrices = forward_matrices(state_->shape, args);
  matrices.insert(matrices.end(), {grads.q, scratch.k_grad, scratch.v_grad, grads.out});
  for (int turn = 0; turn < scratch.table.turns; ++turn) {
    state_->run(&Description::backward, args, matrices, scratch, turn);
    add_key_gradient(state_->context, args.keys, scratch.table, turn, scratch.k_grad, grads.k);
    add_key_gradient(state_->context, args.keys, scratch.table, turn, scratch.v_grad, grads.v);
  }
}

}  // namespace sheaf::cuda::attention
