#include "delta_reference.hpp"

#include <algorithm>
#include <cmath>

namespace sheaf::test {
namespace {

/// A dense matrix of doubles.
struct Table {
  Index cols;
  std::vector<double> values;

  Table(Index rows, Index width) : cols(width), values(static_cast<std::size_t>(rows * width)) {}
  Table(const std::vector<float>& from, Index width) : cols(width), values(from.begin(), from.end()) {}

  double* operator[](Index row) { return values.data() + row * cols; }
  std::vector<float> rounded() const { return {values.begin(), values.end()}; }
};

struct Tables {
  Table projected, conv, a_log, dt_bias, norm;

  Tables(const DeltaShape& shape, const DeltaValues& from)
      : projected(from.projected, shape.projected_width()),
        conv(from.conv, shape.conv_width),
        a_log(from.a_log, 1),
        dt_bias(from.dt_bias, 1),
        norm(from.norm, 1) {}
};

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double silu(double x) { return x * sigmoid(x); }
double silu_slope(double x) { return sigmoid(x) * (1 + x * sigmoid(-x)); }
double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

double dot(const double* a, const double* b, Index size) {
  double sum = 0;
  for (Index i = 0; i < size; ++i) sum += a[i] * b[i];
  return sum;
}

/// y = scale x / sqrt(weight Σ x² + eps)
struct Norm {
  Index size;
  double scale, weight, eps;

  double inverse(const double* x) const { return 1 / std::sqrt(weight * dot(x, x, size) + eps); }

  void forward(const double* x, double* y) const {
    const double r = inverse(x);
    for (Index i = 0; i < size; ++i) y[i] = scale * r * x[i];
  }

  void add_backward(const double* x, const double* dy, double* dx) const {
    const double r = inverse(x);
    const double along = weight * r * r * dot(x, dy, size);
    for (Index i = 0; i < size; ++i) dx[i] += scale * r * (dy[i] - along * x[i]);
  }
};

/// One value head of one document, from the activated convolution on.
class HeadReference {
 public:
  HeadReference(const DeltaShape& shape, const Piece& piece, Index head, Tables& inputs, Table& activated)
      : shape_(shape), piece_(piece), head_(head), in_(inputs), activated_(activated) {}

  void forward(Table& out) {
    for (Index t = 0; t < piece_.length; ++t) {
      q_norm_.forward(activated_[t] + q_col_, q_[t]);
      k_norm_.forward(activated_[t] + k_col_, k_[t]);
      const double decay = std::exp(g(t));
      for (Index v = 0; v < values_; ++v) {
        const double* before = states_[t * values_ + v];
        double* after = states_[(t + 1) * values_ + v];
        residual_[t][v] = activated_[t][v_col_ + v] - decay * dot(before, k_[t], keys_);
        const double update = beta(t) * residual_[t][v];
        for (Index k = 0; k < keys_; ++k) after[k] = decay * before[k] + update * k_[t][k];
        raw_[t][v] = dot(after, q_[t], keys_);
      }
      out_norm_.forward(raw_[t], normed_[t]);
      for (Index v = 0; v < values_; ++v) {
        out[piece_.first_row + t][head_ * values_ + v] =
            normed_[t][v] * *in_.norm[v] * gate(row(t)[z_col_ + v]);
      }
    }
  }

  void backward(Table& d_out, Tables& grads, Table& d_activated) {
    Table d_state(values_, keys_);
    for (Index t = piece_.length - 1; t >= 0; --t) {
      double* d_row = grads.projected[piece_.first_row + t];
      Table d_raw = gated_norm_backward(t, d_out[piece_.first_row + t] + head_ * values_, d_row, grads.norm);
      Table d_qk(2, keys_);
      const double decay = std::exp(g(t));
      double d_beta = 0;
      double d_g = 0;
      for (Index v = 0; v < values_; ++v) {
        const double* before = states_[t * values_ + v];
        const double* after = states_[(t + 1) * values_ + v];
        double* d = d_state[v];
        for (Index k = 0; k < keys_; ++k) d[k] += *d_raw[v] * q_[t][k];
        const double d_update = dot(d, k_[t], keys_);
        const double d_residual = beta(t) * d_update;
        const double update = beta(t) * residual_[t][v];
        d_beta += d_update * residual_[t][v];
        d_activated[t][v_col_ + v] = d_residual;
        for (Index k = 0; k < keys_; ++k) {
          d_qk[0][k] += *d_raw[v] * after[k];
          d_qk[1][k] += update * d[k] - d_residual * decay * before[k];
          d[k] = decay * (d[k] - d_residual * k_[t][k]);
          d_g += d[k] * before[k];
        }
      }
      q_norm_.add_backward(activated_[t] + q_col_, d_qk[0], d_activated[t] + q_col_);
      k_norm_.add_backward(activated_[t] + k_col_, d_qk[1], d_activated[t] + k_col_);
      const double d_a = -d_g * std::exp(*in_.a_log[head_]) * sigmoid(biased_a(t));
      d_row[shape_.b_column() + head_] = d_beta * beta(t) * (1 - beta(t));
      d_row[shape_.a_column() + head_] = d_a;
      *grads.dt_bias[head_] += d_a;
      *grads.a_log[head_] += d_g * g(t);
    }
  }

 private:
  const double* row(Index t) { return in_.projected[piece_.first_row + t]; }
  double beta(Index t) { return sigmoid(row(t)[shape_.b_column() + head_]); }
  double gate(double z) const { return shape_.sigmoid_gate ? sigmoid(z) : silu(z); }
  double gate_slope(double z) const { return shape_.sigmoid_gate ? sigmoid(z) * sigmoid(-z) : silu_slope(z); }
  double biased_a(Index t) { return row(t)[shape_.a_column() + head_] + *in_.dt_bias[head_]; }
  double g(Index t) { return -std::exp(*in_.a_log[head_]) * softplus(biased_a(t)); }

  Table gated_norm_backward(Index t, const double* d_out, double* d_row, Table& d_norm) {
    Table d_normed(values_, 1);
    for (Index v = 0; v < values_; ++v) {
      const double z = row(t)[z_col_ + v];
      *d_normed[v] = d_out[v] * *in_.norm[v] * gate(z);
      *d_norm[v] += d_out[v] * normed_[t][v] * gate(z);
      d_row[z_col_ + v] = d_out[v] * normed_[t][v] * *in_.norm[v] * gate_slope(z);
    }
    Table d_raw(values_, 1);
    out_norm_.add_backward(raw_[t], d_normed[0], d_raw[0]);
    return d_raw;
  }

  const DeltaShape& shape_;
  const Piece& piece_;
  Index head_;
  Tables& in_;
  Table& activated_;
  Index keys_ = shape_.key_size;
  Index values_ = shape_.value_size;
  Index q_col_ = head_ / (shape_.value_heads / shape_.key_heads) * keys_;
  Index k_col_ = shape_.key_width() + q_col_;
  Index v_col_ = 2 * shape_.key_width() + head_ * values_;
  Index z_col_ = shape_.z_column() + head_ * values_;
  Norm q_norm_{keys_, 1 / std::sqrt(static_cast<double>(keys_)), 1, 1e-6};
  Norm k_norm_{keys_, 1, 1, 1e-6};
  Norm out_norm_{values_, 1, 1 / static_cast<double>(values_), shape_.norm_eps};
  Table q_{piece_.length, keys_};
  Table k_{piece_.length, keys_};
  Table residual_{piece_.length, values_};
  Table raw_{piece_.length, values_};
  Table normed_{piece_.length, values_};
  Table states_{(piece_.length + 1) * values_, keys_};  ///< Sᵀ before each token
};

/// Calls `visit(t, channel, tap, row)` for each term of the convolution.
template <class Visit>
void for_each_tap(const DeltaShape& shape, const Piece& piece, Visit visit) {
  for (Index t = 0; t < piece.length; ++t) {
    for (Index back = 0; back < shape.conv_width && back <= t; ++back) {
      for (Index c = 0; c < shape.conv_channels(); ++c) {
        visit(t, c, shape.conv_width - 1 - back, piece.first_row + t - back);
      }
    }
  }
}

}  // namespace

DeltaResult reference_delta(const DeltaShape& shape, const std::vector<Piece>& pieces,
                            const DeltaValues& inputs, const std::vector<float>& d_out) {
  Tables in(shape, inputs);
  Tables grads = in;
  for (Table* table : {&grads.projected, &grads.conv, &grads.a_log, &grads.dt_bias, &grads.norm}) {
    std::ranges::fill(table->values, 0.0);
  }
  Table out(shape.rows, shape.value_width());
  Table d_outs(d_out, shape.value_width());
  for (const Piece& piece : pieces) {
    Table sums(piece.length, shape.conv_channels());
    for_each_tap(shape, piece, [&](Index t, Index c, Index tap, Index row) {
      sums[t][c] += in.conv[c][tap] * in.projected[row][c];
    });
    Table activated = sums;
    for (double& value : activated.values) value = silu(value);
    Table d_activated(piece.length, shape.conv_channels());
    for (Index head = 0; head < shape.value_heads; ++head) {
      HeadReference reference(shape, piece, head, in, activated);
      reference.forward(out);
      reference.backward(d_outs, grads, d_activated);
    }
    for_each_tap(shape, piece, [&](Index t, Index c, Index tap, Index row) {
      const double d_sum = d_activated[t][c] * silu_slope(sums[t][c]);
      grads.conv[c][tap] += d_sum * in.projected[row][c];
      grads.projected[row][c] += d_sum * in.conv[c][tap];
    });
  }
  return {out.rounded(),
          {grads.projected.rounded(), grads.conv.rounded(), grads.a_log.rounded(), grads.dt_bias.rounded(),
           grads.norm.rounded()}};
}

}  // namespace sheaf::test
