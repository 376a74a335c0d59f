#pragma once

#include <cstdint>
#include <memory>
#include <sheaf/shard.hpp>
#include <string>

namespace sheaf {
inline namespace api {

struct AttentionOptions {
  std::int64_t query_heads = 0;
  std::int64_t kv_heads = 0;  ///< consecutive query heads share one
  std::int64_t head_size = 0;
  ElementType type = ElementType::fp32;
  bool causal = true;
  /// "auto" takes the fastest that accepts these options. A named one that declines them is an error.
  std::string backend = "auto";
};

/// The views of a call, or their gradients. Each is [rows, heads, head_size] or [rows, heads × head_size].
///
/// Padding may hold anything, even NaN. A call sets it to zero in every view that it is given.
struct AttentionViews {
  AnyView q;    ///< the shard's rows
  AnyView k;    ///< the whole pack's rows
  AnyView v;    ///< the whole pack's rows
  AnyView out;  ///< the shard's rows
};

/// softmax(q · kᵀ / √head_size) · v within each document, for one shard's queries.
///
/// One object serves every layer and every pack. After a first call, its calls allocate no device memory and
/// wait for nothing. Results repeat bit for bit.
class PackedAttention {
 public:
  /// What `forward` leaves for `backward`. Keep one for each layer.
  class Saved {
   public:
    explicit Saved(const PackedAttention& attention);
    Saved(Saved&&) noexcept = default;
    Saved& operator=(Saved&&) noexcept = default;

   private:
    friend class PackedAttention;

    std::shared_ptr<void> block_;
    std::uint64_t owner_ = 0;
    std::uint64_t pack_ = 0;
  };

  /// For `shard`, and for any other with the same instance, limits and number of ranks.
  PackedAttention(const ContextShard& shard, const AttentionOptions& options);
  PackedAttention(PackedAttention&&) noexcept;
  PackedAttention& operator=(PackedAttention&&) noexcept;
  ~PackedAttention();

  /// The backend and the kernels that run.
  std::string name() const;

  /// Writes `views.out`.
  void forward(const ContextShard& shard, const AttentionViews& views, Saved& saved);

  /// Reads `views` as `forward` left them, and `grads.out`. Overwrites the other three gradients. Those of
  /// `k` and `v` hold what this shard's queries add, so the caller sums them over the ranks.
  void backward(const ContextShard& shard, const AttentionViews& views, const Saved& saved,
                const AttentionViews& grads);

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace api
}  // namespace sheaf
