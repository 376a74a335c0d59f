#include "kernels/embedding.hpp"

#include "core/share.hpp"
#include "kernels/launch.hpp"

namespace sheaf {
namespace {

template <class V, class T>
void forward(const Device& device, const EmbeddingArgs& args, MatrixOf<const T> weight, MatrixOf<T> out) {
  const std::int32_t* const origin = args.rows.own_origin();
  const Share held{args.first_token, weight.rows};
  for_values<V>(
      device, "Sheaf::Embedding::forward", out.rows, out.cols, KOKKOS_LAMBDA(Index row, Index col) {
        const Index token =
            args.rows.own.piece_of_row[row] < 0 ? -1 : args.tokens[origin != nullptr ? origin[row] : row];
        store(&out(row, col), held.contains(token) ? load<V>(&weight(token - held.first, col)) : V{});
      });
}

template <class V, class T>
void backward(const Device& device, const EmbeddingArgs& args, MatrixOf<const T> d_out,
              MatrixOf<float> d_weight) {
  const Share held{args.first_token, d_weight.rows};
  const Index rows = args.rows.whole.rows;
  for_values<V>(
      device, "Sheaf::Embedding::backward", rows, d_out.cols, KOKKOS_LAMBDA(Index first, Index col) {
        const auto token_at = [&](Index i) {
          return i >= 0 && i < rows && args.by_token[i] >= 0 ? args.tokens[args.by_token[i]] : -1;
        };
        const std::int32_t token = token_at(first);
        if (!held.contains(token) || token_at(first - 1) == token) return;
        // The run's end is found first, by doubling, so that its loads do not wait for each other.
        Index count = 1;
        Index stride = 1;
        for (; token_at(first + count + stride - 1) == token; stride *= 2) count += stride;
        for (stride /= 2; stride > 0; stride /= 2)
          count += token_at(first + count + stride - 1) == token ? stride : 0;
        float* const target = &d_weight(token - held.first, col);
        V sum = load<V>(target);
        SHEAF_UNROLL(4)
        for (Index i = first; i < first + count; ++i) {
          const Index row = args.rows.own_row(args.by_token[i]);
          const V term =
              load<V>(&d_out(row < 0 ? 0 : row, col));  // loaded regardless, to stay free of branches
          sum += row < 0 ? V{} : term;
        }
        store(target, sum);
      });
}

}  // namespace

void embed(const Device& device, const EmbeddingArgs& args, const Matrix& weight, const Matrix& out) {
  with_values(out.type, holds_packets({weight, out}),
              [&]<class T, class V>(T, V) { forward<V>(device, args, weight.as<const T>(), out.as<T>()); });
}

void embed_backward(const Device& device, const EmbeddingArgs& args, const Matrix& d_out,
                    const Matrix& d_weight) {
  with_values(d_out.type, holds_packets({d_out, d_weight}), [&]<class T, class V>(T, V) {
    backward<V>(device, args, d_out.as<const T>(), d_weight.as<float>());
  });
}

}  // namespace sheaf
