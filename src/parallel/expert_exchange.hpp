#pragma once

#include "backend/experts.hpp"
#include "kernels/expert_round.hpp"
#include "parallel/mesh.hpp"

namespace sheaf {

/// The fixed buffers between the ranks of an expert group.
struct ExpertTraffic {
  ExpertTraffic(const Mesh& mesh, const MoeConfig& moe, Index rows);

  Index capacity;  ///< rows from one rank to another in a round
  Index rounds;    ///< enough even if every row goes to one rank
};

/// Runs experts that are spread over ranks: sends each row to its experts, and brings the results back.
///
/// A call normally takes one round, and flags an overflow if that was too few. The step is then redone with
/// all rounds, so no row is ever dropped.
class ExpertExchange {
 public:
  /// `experts` was made for this rank's experts, one choice a row, and ranks × capacity rows. `routed` has
  /// their weights, and this rank's rows with their dispatch over all experts.
  ExpertExchange(const Mesh& mesh, const ExpertTraffic& traffic, Experts& experts, const ExpertsArgs& routed,
                 const Choices& choices, Arena& saved, Arena& scratch);

  /// `overflow` is on the device. Null takes all rounds, which the backward call must then do too.
  void forward(const Matrix& out, double* overflow) const;
  void backward(const ExpertsGrads& grads, bool all_rounds) const;

 private:
  /// Sends a round's rows, and runs this rank's experts on those that arrive.
  void send_and_run(Index round, double* overflow) const;
  void swap(const Matrix& from, const Matrix& to) const;
  void swap_words(void* from, void* to) const;

  const Mesh& mesh_;
  Experts& experts_;
  Index rounds_;
  Matrix x_;
  ExpertRound round_;
  // What arrives, as rows with one expert each.
  PieceTable arrivals_;
  Choices arrived_;
  ExpertTally tally_;
  ExpertsArgs local_;
  // Scratch, with an entry for each place.
  Matrix travelling_;
  Matrix d_x_;
  float* d_share_by_slot_;
  float* d_share_;
  float* returned_d_share_;
};

}  // namespace sheaf
