// Muon (Jordan et al., 2024), scaled to AdamW's rates (Liu et al., arXiv:2502.16982), as `torch.optim.Muon`
// has it with `match_rms_adamw`.
//
// It needs whole matrices, and ranks have flat shards. So each matrix has an owner among its holders, who
// gets the others' pieces and sends the result back. Both land in the gradient's own memory, which every
// holder has whole; where that memory is lent, the layers take turns. Tensor ranks join their parts, and all
// repeat the iteration.

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "backend/profiling.hpp"
#include "kernels/affine.hpp"
#include "kernels/muon.hpp"
#include "kernels/reduce.hpp"
#include "optim/optimizer.hpp"

namespace sheaf {
namespace {

constexpr float momentum = 0.95F;
constexpr float eps = 1e-7F;
constexpr int iterations = 5;
constexpr Quadratic newton_schulz{3.4445F, -4.7750F, 2.0315F};
constexpr double update_rms = 0.2;

/// One of a tensor's stacked matrices.
struct LogicalMatrix {
  /// Rows of a parameter's gradient, and their place in the matrix.
  struct Piece {
    Matrix grad;
    Index row;
    Index col;
  };

  Index rows = 0;
  Index cols = 0;
  bool is_split = false;  ///< over the tensor ranks
  std::vector<Piece> pieces;

  Index side() const { return std::min(rows, cols); }
  double flops() const {
    return 2.0 * iterations * static_cast<double>(side() * side() * (2 * std::max(rows, cols) + side()));
  }
};

/// The rows of the stacked matrix that holds `row`.
IndexRange matrix_around(const NamedTensor& tensor, Index row) {
  if (tensor.stack.empty()) return {0, tensor.shape.front()};
  Index first = row - row % std::accumulate(tensor.stack.begin(), tensor.stack.end(), Index{0});
  auto rows = tensor.stack.begin();
  while (first + *rows <= row) first += *rows++;
  return {first, *rows};
}

std::vector<LogicalMatrix> matrices_of(const Bucket& bucket) {
  std::vector<LogicalMatrix> all;
  for (const Parameter* parameter : bucket.parameters) {
    const bool is_split =
        parameter->holders == Group::replicas || parameter->holders == Group::expert_replicas;
    for (const NamedTensor& tensor : parameter->tensors) {
      std::map<Index, LogicalMatrix> by_first_row;
      for (const NamedTensor::Part& part : tensor.parts) {
        for (Index done = 0, count = 0; done < part.rows.count; done += count) {
          const Index row = part.first / part.stride + done;
          const IndexRange rows = matrix_around(tensor, row);
          count = std::min(part.rows.count - done, rows.end() - row);
          by_first_row.try_emplace(rows.first, LogicalMatrix{rows.count, part.stride, is_split})
              .first->second.pieces.push_back({parameter->grad.row_range(part.rows.first + done, count)
                                                   .col_range(part.cols.first, part.cols.count),
                                               row - rows.first, part.first % part.stride});
        }
      }
      for (auto& [first, matrix] : by_first_row) all.push_back(std::move(matrix));
    }
  }
  return all;
}

struct Buffers {
  Matrix whole;  ///< fp32: the direction, and later the result
  std::array<Matrix, 2> x;
  Matrix gram;
  Matrix gram_squared;
  Matrix factor;
  double* squares;
};

/// What one group of holders sends to the owners. The way back is the reverse.
struct Traffic {
  std::vector<double> loads;  ///< each rank's FLOPs
  std::vector<Transfer> to_owners;
  std::vector<Transfer> from_holders;
};

struct Work {
  LogicalMatrix matrix;
  DType type;
  Arena scratch;
};

/// Buckets whose gradients are whole at the same time.
struct Round {
  std::vector<const Bucket*> buckets;
  std::map<Group, Traffic> traffic;
  std::vector<Work> own;
};

class Muon final : public Optimizer {
 public:
  Muon(Backend& backend, const Mesh& mesh, const Sharding& sharding, const OptimizerKeys& keys,
       const Rates& rates)
      : backend_(backend),
        mesh_(mesh),
        sharding_(sharding),
        rates_(rates),
        moments_(keys.moments),
        adamw_(make_adamw(mesh.device(), sharding, keys, rates)) {}

  void bind(Arena& state, Arena& scratch) override {
    adamw_->bind(state, scratch);
    state_ = adamw_->state();
    rounds_.clear();
    for (const Bucket* bucket : sharding_.trainable()) {
      if (!bucket->takes_muon) continue;
      state_.push_back({"momentum", bucket, state.matrix(moments_, 1, bucket->shard().count)});
      Round& round = rounds_[bucket->is_lent ? bucket->layer : Parameters::no_layer];
      round.buckets.push_back(bucket);
      for (const LogicalMatrix& matrix : matrices_of(*bucket)) {
        // Every rank has room for every matrix, so that the first rank's plan holds for all.
        const Index mark = scratch.used();
        const Arena start = scratch;
        lay_out(scratch, matrix, bucket->weights.value.type);
        scratch.rewind(mark);
        if (assign(*bucket, matrix, round.traffic[bucket->holders]))
          round.own.push_back({matrix, bucket->weights.value.type, start});
      }
    }
  }

  const std::vector<State>& state() const override { return state_; }

  void step(StepTotals* totals) const override {
    adamw_->step(totals);
    const Device& device = mesh_.device();
    const auto momenta = std::span(state_).subspan(adamw_->state().size());
    for (const auto& [name, bucket, values] : momenta) {
      const IndexRange shard = bucket->shard();
      const PartScope part(Part::optimizer, {}, (8 + 2 * size_of(moments_)) * shard.count);
      for (const ShardStretch& stretch : stretches_of(*bucket, moments_)) {
        nesterov_direction(device, totals, momentum, bucket->own_grad, values, stretch);
      }
    }
    for (const auto& [layer, round] : rounds_) {
      for (const Bucket* bucket : round.buckets) {
        const IndexRange shard = bucket->shard();
        device.copy_staged(bucket->grad + shard.first, bucket->own_grad, shard.count * size_of(DType::f32));
      }
      exchange(round, &Traffic::to_owners, &Traffic::from_holders);
      for (const Work& work : round.own) orthogonalize(work);
      exchange(round, &Traffic::from_holders, &Traffic::to_owners);
      for (const Bucket* bucket : round.buckets) {
        const IndexRange shard = bucket->shard();
        const PartScope part(Part::optimizer, {}, 12 * shard.count);
        descend(device, totals, rates_.scale(*bucket), rates_.weight_decay(*bucket),
                bucket->grad + shard.first, bucket->own_weights());
      }
    }
  }

 private:
  static Buffers lay_out(Arena& arena, const LogicalMatrix& matrix, DType type) {
    const auto like = [&](DType of) { return arena.matrix(of, matrix.rows, matrix.cols); };
    const auto square = [&](DType of) { return arena.matrix(of, matrix.side(), matrix.side()); };
    return {like(DType::f32), {like(type), like(type)}, square(type), square(DType::f32),
            square(type),     arena.take<double>(1)};
  }

  /// Gives the matrix to the holder with the least work so far, and says whether that is this rank.
  bool assign(const Bucket& bucket, const LogicalMatrix& matrix, Traffic& traffic) const {
    const Communicator& holders = mesh_[bucket.holders];
    traffic.loads.resize(holders.size());
    const auto owner = static_cast<int>(std::ranges::min_element(traffic.loads) - traffic.loads.begin());
    traffic.loads[owner] += matrix.flops();
    const Index shard = bucket.shard().count;
    for (const LogicalMatrix::Piece& piece : matrix.pieces) {
      Index first = static_cast<float*>(piece.grad.data) - bucket.grad;
      for (const Index end = first + (piece.grad.rows - 1) * piece.grad.stride + piece.grad.cols;
           first < end;) {
        const auto holder = static_cast<int>(first / shard);
        const Index count = std::min(end, (holder + 1) * shard) - first;
        const Index bytes = count * size_of(DType::f32);
        if (holder != owner && holder == holders.rank())
          traffic.to_owners.push_back({owner, bucket.grad + first, bytes});
        if (holder != owner && owner == holders.rank())
          traffic.from_holders.push_back({holder, bucket.grad + first, bytes});
        first += count;
      }
    }
    return owner == holders.rank();
  }

  void exchange(const Round& round, std::vector<Transfer> Traffic::* sends,
                std::vector<Transfer> Traffic::* receives) const {
    const PartScope part(Part::exchange);
    for (const auto& [holders, traffic] : round.traffic)
      mesh_[holders].exchange(traffic.*sends, traffic.*receives);
  }

  /// Replaces the direction with its nearly orthogonal factor, scaled to `update_rms`.
  void orthogonalize(const Work& work) const {
    const Device& device = mesh_.device();
    const LogicalMatrix& matrix = work.matrix;
    Arena scratch = work.scratch;
    const Buffers b = lay_out(scratch, matrix, work.type);
    const auto place_of = [&](const LogicalMatrix::Piece& piece) {
      return b.whole.row_range(piece.row, piece.grad.rows).col_range(piece.col, piece.grad.cols);
    };
    const PartScope part(Part::optimizer);
    const Index count = b.whole.rows * b.whole.stride;
    device.fill(b.whole.data, 0, count * size_of(DType::f32));
    for (const auto& piece : matrix.pieces) add_scaled(device, 1, piece.grad, {}, place_of(piece));
    if (matrix.is_split) mesh_[Group::tensor].all_reduce(b.whole.data, count, Element::f32);
    sum_squares(device, static_cast<float*>(b.whole.data), count, b.squares);
    divide_by_norm(device, b.whole, b.squares, eps, b.x[0]);

    // X ← (a + b A + c A²) X with A = X Xᵀ, or the transpose of all that if it makes A smaller.
    const bool is_wide = matrix.rows <= matrix.cols;
    for (int i = 0; i < iterations; ++i) {
      const Matrix& x = b.x.at(i % 2);
      const Matrix& next = i + 1 < iterations ? b.x.at(1 - i % 2) : b.whole;
      backend_.multiply({x, x, b.gram, {}, !is_wide, is_wide});
      backend_.multiply({b.gram, b.gram, b.gram_squared});
      matrix_polynomial(device, newton_schulz, b.gram, b.gram_squared, b.factor);
      backend_.multiply(is_wide ? Gemm{b.factor, x, next} : Gemm{x, b.factor, next});
    }
    const auto scale = static_cast<float>(update_rms * std::sqrt(std::max(matrix.rows, matrix.cols)));
    for (const auto& piece : matrix.pieces) add_scaled(device, scale, place_of(piece), {}, piece.grad);
  }

  Backend& backend_;
  const Mesh& mesh_;
  const Sharding& sharding_;
  Rates rates_;
  DType moments_;
  std::unique_ptr<Optimizer> adamw_;
  std::vector<State> state_;  ///< AdamW's, and then the momenta
  std::map<Index, Round> rounds_;
};

}  // namespace

std::unique_ptr<Optimizer> make_muon(Backend& backend, const Mesh& mesh, const Sharding& sharding,
                                     const OptimizerKeys& keys, const Rates& rates) {
  return std::make_unique<Muon>(backend, mesh, sharding, keys, rates);
}

}  // namespace sheaf
