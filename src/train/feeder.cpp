#include "train/feeder.hpp"

#include "core/error.hpp"

namespace sheaf {

Feeder::Feeder(const Corpus& corpus, const Plan& plan, const FeedOrder& order)
    : corpus_(corpus), plan_(plan), order_(order) {
  read_ahead();
}

std::optional<Batch> Feeder::next() {
  std::optional<Batch> batch = ahead_.get();
  read_ahead();
  return batch;
}

void Feeder::read_ahead() {
  ahead_ = std::async(std::launch::async, [this] { return produce(); });
}

std::optional<Batch> Feeder::produce() {
  std::vector<Pack> packs;
  while (packs.empty() && (!order_.epochs || epoch_ < *order_.epochs)) {
    const bool starts_epoch = !stream_;
    if (!stream_) stream_.emplace(corpus_, plan_.deck.packing, order_.shuffle, order_.seed, epoch_);
    while (stream_ && std::ssize(packs) < order_.packs_per_batch) {
      if (std::optional<Pack> pack = stream_->next()) {
        packs.push_back(std::move(*pack));
      } else {
        stream_.reset();
        ++epoch_;
      }
    }
    if (starts_epoch && packs.empty()) reject_input("the data holds no token");
  }
  if (packs.empty()) return std::nullopt;
  return make_batch(corpus_, plan_.deck.packing, plan_.shape, packs, plan_.mesh[Group::data]);
}

}  // namespace sheaf
