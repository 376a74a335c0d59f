#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/backend.hpp"
#include "deck/model_config.hpp"
#include "model/pass.hpp"

namespace sheaf {

DeltaShape delta_shape(const ModelConfig& config, DType type, const PassShape& shape);

/// The seam's operations for one model and pass shape. `portable` stands in where the backend declines.
class Operations {
 public:
  Operations(Backend& backend, const ModelConfig& config, DType type, const PassShape& shape);

  struct Choice {
    std::string operation;
    std::string runs;
    std::string declined;  ///< the backend's reason; empty if it accepted
  };

  const std::vector<Choice>& choices() const { return choices_; }

  // Each exists if the model has such a layer.
  Attention& attention() const { return *attention_; }
  DeltaMixer& delta_mixer() const { return *delta_mixer_; }
  Experts& experts() const { return *experts_; }
  Head& head() const { return *head_; }

 private:
  template <class Op, class Shape>
  std::unique_ptr<Op> choose(Backend& backend, const char* name, Offer<Op> (Backend::*offer)(const Shape&),
                             const Shape& shape);

  std::unique_ptr<Backend> portable_;
  std::vector<Choice> choices_;
  std::unique_ptr<Attention> attention_;
  std::unique_ptr<DeltaMixer> delta_mixer_;
  std::unique_ptr<Experts> experts_;
  std::unique_ptr<Head> head_;
};

}  // namespace sheaf
