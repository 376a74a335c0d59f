#pragma once

#include <array>
#include <deque>
#include <string>
#include <vector>

#include "core/arena.hpp"
#include "kernels/weights.hpp"

namespace sheaf {

/// A Hugging Face tensor, and the rows of a parameter that hold it. Parameters fuse several tensors, so
/// that one product serves them all.
struct NamedTensor {
  struct Run {
    Index row = 0;  ///< in the parameter
    Index count = 0;
  };

  std::string name;
  std::vector<Index> shape;
  std::vector<Run> runs;  ///< in the tensor's own order
};

/// How the optimizer treats a parameter. Each role is one flat range of memory.
enum class Role : std::uint8_t {
  matrix,          ///< in the run's precision, with weight decay
  decayed_vector,  ///< fp32
  spared_vector,   ///< fp32, without weight decay
};

struct Parameter {
  Role role = Role::matrix;
  Index rows = 0;  ///< those that no tensor fills stay zero
  Index cols = 0;
  Init init;
  std::vector<NamedTensor> tensors;
  std::vector<NamedTensor> alternative;  ///< another way in which folders store it

  // Set by `Parameters::bind`.
  MasterWeights weights;
  Matrix grad;

  const Matrix& value() const { return weights.value; }
  float* floats() const { return static_cast<float*>(weights.value.data); }
  float* grad_floats() const { return static_cast<float*>(grad.data); }
};

/// All parameters of one role, as one row.
struct FlatRange {
  MasterWeights weights;
  float* grad = nullptr;
};

/// The parameters that a model's layers declare, and their place in memory.
class Parameters {
 public:
  Parameters(DType type, float init_deviation) : type_(type), deviation_(init_deviation) {}

  /// The reference stays valid.
  Parameter& declare(Parameter parameter);
  /// Tensors [rows, cols] on top of each other, and zero rows up to a multiple of `row_multiple`.
  Parameter& matrix(const std::vector<std::pair<std::string, Index>>& names_and_rows, Index cols,
                    Index row_multiple = 1);
  Parameter& vector(const std::string& name, const std::vector<Index>& shape, Init init,
                    Role role = Role::spared_vector);
  Init matrix_init() const { return {Init::Kind::normal, 0, deviation_}; }

  /// Takes weights from `weights`, and if `trained` their remainders too and gradients from `grads`.
  /// The gradients of all roles are consecutive. Padding must be zeroed by the caller.
  void bind(Arena& weights, Arena& grads, bool trained);

  const std::deque<Parameter>& all() const { return all_; }
  const FlatRange& flat(Role role) const { return flat_.at(static_cast<std::size_t>(role)); }
  /// Without padding.
  Index count() const;

  static constexpr std::array roles{Role::matrix, Role::decayed_vector, Role::spared_vector};

 private:
  DType type_;
  float deviation_;
  std::deque<Parameter> all_;
  std::array<FlatRange, roles.size()> flat_;
};

}  // namespace sheaf
