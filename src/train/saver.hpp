#pragma once

#include <future>

#include "engine/snapshot.hpp"
#include "io/folder_lock.hpp"

namespace sheaf {

/// Throws `InputError` if the `bytes` of this node's ranks together exceed its memory, or the job's limit.
/// The system would kill such a job without a word. All ranks call it.
void check_host_memory(World& world, Index bytes);

/// Asynchronous checkpointing: each rank writes its files on a thread, and then rank 0 publishes them on
/// another. All ranks make the same calls, and any call may rethrow a thread's error.
class Saver {
 public:
  /// `lock` is rank 0's, and null on the others.
  Saver(const Deck& deck, const RankState& rank, RunOrigin origin, const RunState& start,
        std::span<const CarriedWeight> carried, FolderLock* lock, Log log);

  /// Waits for the save before, and for the copy to the host. No step may be in flight.
  void start(const RunState& state, bool milestone, bool steps_follow);
  /// Whether this rank still writes its files. It never waits.
  bool is_writing();
  /// Waits until all ranks have written, if a save was started.
  void publish();
  /// Returns once the last checkpoint is complete.
  void finish();
  /// The same, and removes a checkpoint that an evaluation has since displaced as the best.
  void review();

  /// What a whole save may take: the longest so far, or a guess.
  double expected_seconds() const;

 private:
  using Clock = std::chrono::steady_clock;

  void collect_files();
  void collect_publication();
  void prune();

  World& world_;
  RunFolder folder_;
  Index keep_;
  bool keeps_best_;
  std::deque<Index> kept_;  ///< the checkpoints that may yet be removed, the newest first
  FolderLock* lock_;
  Log log_;
  Snapshot snapshot_;
  Manifest manifest_;
  bool unpublished_ = false;  ///< this rank has written its files
  double paused_seconds_ = 0;
  double longest_seconds_ = 0;
  // Declared last, so that their threads are joined before what they use is destroyed.
  std::future<double> writing_;
  std::future<void> publishing_;
};

}  // namespace sheaf
