#include "kernels/expert_tasks.hpp"

// Dropless experts as grouped GEMMs: Gale et al., "MegaBlocks", arXiv:2211.15841.

namespace sheaf {
namespace {

using namespace experts;

/// A matrix's input and its output's gradient, at its adapter's rank.
struct Reduced {
  Matrix x;
  Matrix d_y;
};

/// One call's passes and buffers. Each matrix has a row for every slot.
class Call {
 public:
  Call(const TeamPool& pool, const ExpertsShape& shape, const ExpertsArgs& args, Arena& saved, Arena& scratch)
      : pool_(pool),
        shape_(shape),
        args_(args),
        dispatch_(args.dispatch, args.x.rows),
        runs_(view_of(scratch.take<Run>(most_runs(shape.rows)), most_runs(args.x.rows))),
        gate_up_(shape.choices > 0
                     ? BySlot({args.pool.data, shape.type, args.pool.slots, 2 * shape.width, 2 * shape.width},
                              args.pool.first)
                     : by_slot(saved, 2 * shape.width)),
        active_(by_slot(scratch, shape.width)),
        results_(by_slot(scratch, shape.hidden)),
        x_(by_slot(scratch, shape.hidden)),
        d_gate_up_(by_slot(scratch, 2 * shape.width)),
        d_out_(by_slot(scratch, shape.hidden)),
        of_gate_up_{by_slot(saved, shape.rank), by_slot(scratch, shape.rank)},
        of_down_{by_slot(scratch, shape.rank), by_slot(scratch, shape.rank)},
        sums_(scratch.matrix(DType::f32, shape.slots(1), 2 * shape.width)),
        unscaled_(scratch.matrix(DType::f32, shape.slots(1), shape.rank)),
        ones_(scratch.matrix(DType::f32, shape.slots(1), shape.biases ? 1 : 0)) {}

  void forward() const {
    const auto& [gate_up, down] = args_.adapters;
    list_runs(pool_.device(), dispatch_, runs_);
    gather(x_, args_.x);
    project(sums_, x_, args_.gate_up, true, gate_up.a, gate_up.b, of_gate_up_.x);
    if (shape_.biases) affine(sums_, sums_, 1, args_.biases.gate_up);
    run("Sheaf::Experts::activate", Activate{Swiglu(shape_.clamped), sums_, gate_up_, active_});
    if (!args_.out) return;
    project(results_, active_, args_.down, true, down.a, down.b, of_down_.x);
    if (shape_.biases) affine(biased(results_), biased(results_), 1, args_.biases.down);
    combine(args_.out, true, args_.add);
  }

  void rows_backward(const ExpertsGrads& grads) const {
    const auto& [gate_up, down] = args_.adapters;
    list_runs(pool_.device(), dispatch_, runs_);
    if (grads.gate_up || gate_up.a) gather(x_, args_.x);
    gather(d_out_, grads.out);
    const Matrix d_active = sums_.col_range(0, shape_.width);
    project(d_active, d_out_, args_.down, false, down.b, down.a, of_down_.d_y);
    run("Sheaf::Experts::activate_backward",
        ActivateBackward{{Swiglu(shape_.clamped), d_active, gate_up_, active_},
                         d_gate_up_,
                         dispatch_.prob,
                         view_of(grads.prob, args_.dispatch.slots)});
    if (shape_.biases) multiply(column(grads.prob), biased(d_out_), args_.biases.down, true, true);
    if (down.a) reduce(of_down_.x, active_, down.a);
    project(results_, d_gate_up_, args_.gate_up, false, gate_up.b, gate_up.a, of_gate_up_.d_y);
    combine(grads.x, false, false);
  }

  void weights_backward(const ExpertsGrads& grads) const {
    const View2<float> ones = view_of<float>(ones_);
    if (grads.biases.gate_up)
      for_each(
          pool_.device(), "Sheaf::Experts::ones", ones_.rows,
          KOKKOS_LAMBDA(Index slot) { ones(slot, 0) = 1.0F; });
    const auto& [gate_up, down] = grads.adapters;
    for (const auto& [grad, left, right] :
         {std::tuple{grads.gate_up, d_gate_up_, x_},
          {grads.down, d_out_, active_},
          {gate_up.a, x_, of_gate_up_.d_y},
          {gate_up.b, d_gate_up_, of_gate_up_.x},
          {down.a, active_, of_down_.d_y},
          {down.b, d_out_, of_down_.x},
          {grads.biases.gate_up, ones_, d_gate_up_},
          {grads.biases.down, column(args_.dispatch.prob), biased(d_out_)}}) {
      if (!grad) continue;
      const WeightGrad work{dispatch_, by_expert(grad), left, right, grads.accumulate};
      pool_.run("Sheaf::Experts::weight_grad", shape_.experts * work.blocks_down() * work.blocks_across(), {},
                work);
    }
  }

 private:
  Index most_runs(Index rows) const {
    return std::min(rows * shape_.top_k, shape_.most_choices()) / task_rows + shape_.experts;
  }

  Matrix by_slot(Arena& arena, Index cols) const { return arena.matrix(shape_.type, shape_.slots(1), cols); }
  ByExpert by_expert(const Matrix& all) const { return {all, all.rows / shape_.experts}; }
  Matrix column(float* by_slot) const { return {by_slot, DType::f32, args_.dispatch.slots, 1, 1}; }

  /// The columns that the down projection's bias covers.
  Matrix biased(const Matrix& outputs) const {
    return col_block(outputs, args_.first_biased, args_.biases.down.cols);
  }

  template <class Pass>
  void run(const char* label, const Pass& pass, Index blocks = 1) const {
    pool_.run(label, rows_of(runs_) * blocks, {}, OverRuns<Pass>{pass, runs_, static_cast<int>(blocks)});
  }

  void gather(const Matrix& out, const Matrix& rows) const {
    run("Sheaf::Experts::gather", Gather{out, rows, dispatch_.row_of_slot});
  }

  void multiply(const Matrix& out, const Matrix& x, const Matrix& weight, bool transpose, bool add) const {
    const Index blocks = ceil_div(out.cols, task_cols(out.cols));
    if (transpose) {
      run("Sheaf::Experts::multiply", Multiply<true>{out, x, by_expert(weight), add}, blocks);
    } else {
      run("Sheaf::Experts::multiply_back", Multiply<false>{out, x, by_expert(weight), add}, blocks);
    }
  }

  void affine(const Matrix& out, const Matrix& x, float scale, const Matrix& bias) const {
    run("Sheaf::Experts::affine", Affine{out, x, scale, as_tile(bias)});
  }

  /// `thin` = the adapters' scale × x · factor.
  void reduce(const Matrix& thin, const Matrix& x, const Matrix& factor) const {
    multiply(unscaled_, x, factor, false, false);
    affine(thin, unscaled_, args_.adapter_scale, {});
  }

  /// y = x · weight + thin · secondᵀ, with `thin` from `first`. The adapter goes first, since a small change
  /// to a rounded sum would round away.
  void project(const Matrix& y, const Matrix& x, const Matrix& weight, bool transpose, const Matrix& first,
               const Matrix& second, const Matrix& thin) const {
    if (first) {
      reduce(thin, x, first);
      multiply(y, thin, second, true, false);
    }
    multiply(y, x, weight, transpose, static_cast<bool>(first));
  }

  void combine(const Matrix& out, bool forward, bool add) const {
    with_values(shape_.type, holds_packets({out}), [&]<class T, class V>(T, V) {
      combine_as<T, V>(pool_.device(), dispatch_, results_, out, forward, add);
    });
  }

  const TeamPool& pool_;
  const ExpertsShape& shape_;
  const ExpertsArgs& args_;
  DispatchView dispatch_;
  View1<Run> runs_;
  BySlot gate_up_;  ///< saved
  Matrix active_;   ///< times the routing weight in the backward pass
  Matrix results_;  ///< an expert's outputs, or its inputs' gradients
  Matrix x_;
  Matrix d_gate_up_;
  Matrix d_out_;
  Reduced of_gate_up_;
  Reduced of_down_;
  // These are fp32, so that what comes of them is rounded once.
  Matrix sums_;  ///< of the gate and up projections, or of the activations' gradient
  Matrix unscaled_;
  Matrix ones_;  ///< one column: a bias is a weight for this input
};

class TiledExperts final : public Experts {
 public:
  TiledExperts(const Device& device, const TileMath& math, const ExpertsShape& shape)
      : shape_(shape), pool_(device, math) {
    Arena saved;
    Arena scratch;
    const ExpertsArgs none;
    [[maybe_unused]] const Call counted(pool_, shape_, none, saved, scratch);
    saved_bytes_ = saved.used();
    scratch_bytes_ = scratch.used();
  }

  std::string name() const override { return pool_.name(); }
  Index saved_bytes() const override { return saved_bytes_; }
  Index scratch_bytes() const override { return scratch_bytes_; }
  Index slot_alignment() const override { return 1; }
  Index pooled_bytes() const override {
    return shape_.choices > 0 ? 2 * shape_.width * size_of(shape_.type) : 0;
  }

  void forward(const ExpertsArgs& args) override { bind(args).forward(); }

  void backward(const ExpertsArgs& args, const ExpertsGrads& grads) override {
    const Call call = bind(args);
    if (grads.parts != ExpertsGrads::Parts::weights) call.rows_backward(grads);
    if (grads.parts != ExpertsGrads::Parts::rows) call.weights_backward(grads);
  }

 private:
  Call bind(const ExpertsArgs& args) const {
    Arena saved(args.workspace.saved);
    Arena scratch(args.workspace.scratch);
    return {pool_, shape_, args, saved, scratch};
  }

  ExpertsShape shape_;
  TeamPool pool_;
  Index saved_bytes_ = 0;
  Index scratch_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Experts> make_tiled_experts(const Device& device, const TileMath& math,
                                            const ExpertsShape& shape) {
  return std::make_unique<TiledExperts>(device, math, shape);
}

}  // namespace sheaf
