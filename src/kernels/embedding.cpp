#include "kernels/embedding.hpp"

#include "kernels/launch.hpp"

namespace sheaf {
namespace {

template <class V, class T>
void forward(const Device& device, const std::int32_t* piece_of_row, const std::int32_t* tokens,
             MatrixOf<const T> weight, MatrixOf<T> out) {
  for_values<V>(
      device, "Sheaf::Embedding::forward", out.rows, out.cols, KOKKOS_LAMBDA(Index row, Index col) {
        store(&out(row, col), piece_of_row[row] < 0 ? V{} : load<V>(&weight(tokens[row], col)));
      });
}

template <class V, class T>
void backward(const Device& device, const std::int32_t* tokens, const std::int32_t* by_token,
              MatrixOf<const T> d_out, MatrixOf<float> d_weight) {
  for_values<V>(
      device, "Sheaf::Embedding::backward", d_out.rows, d_out.cols, KOKKOS_LAMBDA(Index first, Index col) {
        const auto token_at = [&](Index i) {
          return i >= 0 && i < d_out.rows && by_token[i] >= 0 ? tokens[by_token[i]] : -1;
        };
        const std::int32_t token = token_at(first);
        if (token < 0 || token_at(first - 1) == token) return;
        // The run's end is found first, by doubling, so that its loads do not wait for each other.
        Index count = 1;
        Index stride = 1;
        for (; token_at(first + count + stride - 1) == token; stride *= 2) count += stride;
        for (stride /= 2; stride > 0; stride /= 2)
          count += token_at(first + count + stride - 1) == token ? stride : 0;
        V sum = load<V>(&d_weight(token, col));
        SHEAF_UNROLL(4)
        for (Index i = first; i < first + count; ++i) sum += load<V>(&d_out(by_token[i], col));
        store(&d_weight(token, col), sum);
      });
}

}  // namespace

void embed(const Device& device, const PieceTable& table, const std::int32_t* tokens, const Matrix& weight,
           const Matrix& out) {
  with_values(out.type, holds_packets({weight, out}), [&]<class T, class V>(T, V) {
    forward<V>(device, table.piece_of_row, tokens, weight.as<const T>(), out.as<T>());
  });
}

void embed_backward(const Device& device, const std::int32_t* tokens, const std::int32_t* by_token,
                    const Matrix& d_out, const Matrix& d_weight) {
  with_values(d_out.type, holds_packets({d_out, d_weight}), [&]<class T, class V>(T, V) {
    backward<V>(device, tokens, by_token, d_out.as<const T>(), d_weight.as<float>());
  });
}

}  // namespace sheaf
