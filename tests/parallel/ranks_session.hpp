#pragma once

#include "support/ranks.hpp"
#include "train/session.hpp"

namespace sheaf::test {

struct Layout {
  int data = 1;
  int context = 1;
  int pipeline = 1;
  int tensor = 1;
  int expert = 1;
  int virtual_stages = 1;
  bool shard = false;  ///< the weights too

  int ranks() const { return data * context * pipeline * tensor; }
  Overrides keys() const;
};

/// A small hybrid MoE with large weights, odd widths and the router losses on.
std::string odd_deck();
/// For that deck or `hybrid_deck`: DeltaNet and attention in turn.
Overrides with_layers(int count);

/// A session on the first ranks of the job. Its DeltaNet decays slowly, so that a leak would show, and
/// its experts' biases are not zero.
class RanksSession {
 public:
  /// Does nothing on a rank outside the layout.
  RanksSession(const std::string& yaml, const Layout& layout, const Overrides& overrides,
               const std::vector<Document>& documents);

  explicit operator bool() const { return session_ != nullptr; }
  Session* operator->() const { return session_.get(); }

  /// All ranks' parts put together, for the names in `like`.
  Tensors whole(const Tensors& own, const Tensors& like) const;

 private:
  std::unique_ptr<World> world_;
  std::unique_ptr<Session> session_;
};

/// The same on this rank alone.
std::unique_ptr<Session> alone(const std::string& yaml, const Overrides& overrides,
                               const std::vector<Document>& documents);

std::vector<Document> documents_of(const std::vector<Index>& lengths, std::uint64_t seed = 0);

}  // namespace sheaf::test
