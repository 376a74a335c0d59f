#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.hpp"
#include "deck/model_config.hpp"
#include "model/pass.hpp"
#include "parallel/mesh.hpp"

namespace sheaf {

/// Of a mixer for `key_heads` of the model's key heads, with their value heads.
DeltaShape delta_shape(const ModelConfig& config, Index key_heads, DType type = DType::f32,
                       const PassShape& shape = {});

/// The key heads whose mixer a context rank of this tensor rank runs. It may have none.
Share delta_heads(const ModelConfig& config, const Mesh& mesh, Index context_rank);

/// The seam's operations for one model and pass shape. `portable` stands in where the backend declines.
class Operations {
 public:
  /// With `fp8`, the large products run in fp8 where the backend gains from it.
  Operations(Backend& backend, const Mesh& mesh, const ModelConfig& config, DType type, bool fp8,
             const PassShape& shape);

  struct Choice {
    std::string operation;
    std::string runs;
    std::string declined;  ///< the backend's reason; empty if it accepted
  };

  const std::vector<Choice>& choices() const { return choices_; }

  // Each exists if this rank has such a layer.
  Attention& attention() const { return *attention_; }
  DeltaMixer& delta_mixer() const { return *delta_mixer_; }
  Experts& experts() const { return *experts_; }
  Head& head() const { return *head_; }

  /// One more, of another shape.
  std::unique_ptr<Attention> make_attention(const char* name, const AttentionShape& shape);
  /// For one more linear layer. Null if it runs in the model's type, as it must unless `may_round`.
  Fp8Linear* fp8_linear(const LinearShape& shape, bool may_round);
  /// The share of a part's FLOPs that run in fp8.
  double fp8_share(Part part) const;

 private:
  std::string describe(const Operation& operation) const;
  template <class Op, class Shape>
  std::unique_ptr<Op> choose(const char* name, Offer<Op> (Backend::*offer)(const Shape&), const Shape& shape);

  Backend& backend_;
  bool fp8_;
  std::unique_ptr<Backend> portable_;
  std::vector<Choice> choices_;
  std::unique_ptr<Attention> attention_;
  std::unique_ptr<DeltaMixer> delta_mixer_;
  std::unique_ptr<Experts> experts_;
  std::unique_ptr<Head> head_;
  std::map<std::pair<Index, Index>, std::unique_ptr<Fp8Linear>> linears_;  ///< by inputs and outputs
  // Of all linear layers, and of those in fp8.
  double linear_weights_ = 0;
  double fp8_weights_ = 0;
};

}  // namespace sheaf
