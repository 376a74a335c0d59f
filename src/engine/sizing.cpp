#include "engine/sizing.hpp"

#include <limits>
#include <ranges>

#include "core/error.hpp"
#include "engine/survey.hpp"
#include "engine/targets.hpp"

namespace sheaf {
namespace {

/// Only sizes that divide the rank's count of packs, since a static microbatch costs as much half empty as
/// full.
std::vector<Index> useful_sizes(const Deck& deck, const Mesh& mesh) {
  const Index own_packs = ceil_div(deck.train.packs_per_step, mesh.size(Group::data));
  if (deck.train.packs_per_pass) return {std::min(*deck.train.packs_per_pass, own_packs)};
  // More rows share each read of the weights, until a host's activations leave its cache.
  const Index useful_rows = (is_gpu(mesh.device()) ? 65536 : 2048) * mesh.size(Group::context);
  // Only many microbatches make a pipeline's bubble small.
  const ParallelKeys& keys = mesh.keys();
  const Index passes = keys.pipeline > 1 ? keys.pipeline * ceil_div(4, keys.virtual_stages) : 1;
  const Index most = std::min(useful_rows / deck.packing.token_budget, own_packs / passes);
  std::vector<Index> sizes;
  for (Index packs = std::max<Index>(1, most); packs > 0; --packs) {
    if (own_packs % packs == 0) sizes.push_back(packs);
  }
  return sizes;
}

DType compute_type(const Deck& deck, const Backend& backend) {
  const Precision precision = deck.precision;
  if (deck.needs_fp8_hardware() && !backend.hardware().fp8) {
    reject_input(
        "precision: fp8 needs the cuda backend on a GPU of compute capability 9.0 or later, and this run has "
        "{} on {}; use precision: bf16, or backend: portable for a slow emulation",
        backend.name(), backend.hardware().name);
  }
  const bool bf16 =
      precision == Precision::automatic ? backend.hardware().fast_bf16 : precision != Precision::fp32;
  return bf16 ? DType::bf16 : DType::f32;
}

/// The most image tokens that a rank can have to encode in a step.
Index image_tokens_bound(const Deck& deck, const RunShape& shape, const Mesh& mesh) {
  const Index replica_rows = shape.microbatches * shape.microbatch.rows();
  if (!deck.mdp) return replica_rows;
  // The bound of `plan_images`: the mean, and the largest image with its slack.
  const Index all_rows = replica_rows * mesh.size(Group::data);
  const Index largest = shape.microbatch.image_patches / deck.model.vision->token_patches();
  return std::min(all_rows, ceil_div(all_rows, mesh.size(Group::world)) +
                                ceil_div(largest * (1000 + deck.vision.locality_slack), 1000));
}

EncoderShape encoder_shape(const Deck& deck, const RunShape& shape, const Backend& backend, const Mesh& mesh,
                           Index eighths) {
  const VisionSpec& vision = deck.model.vision.value();
  const Keep keep = !shape.trains || !shape.tuning.trains_encoder ? Keep::nothing
                    : deck.vision.recompute                       ? Keep::layer_inputs
                                                                  : Keep::everything;
  const Index share = backend.hardware().memory_bytes / 8 * (keep == Keep::everything ? eighths : 1);
  const Index room = is_gpu(mesh.device()) ? share : Index{1} << 29;
  const Index patch_bytes = (10 * vision.hidden + 2 * vision.mlp_width) * size_of(shape.type) *
                            (keep == Keep::everything ? vision.depth + 1 : 4);
  const Index wanted = deck.vision.chunk_patches.value_or(std::min<Index>(room / patch_bytes, 32768));
  const Index group = vision.token_patches();
  const Index largest = shape.microbatch.image_patches;
  const Index tokens = image_tokens_bound(deck, shape, mesh);
  return {round_up(std::max(std::min(wanted, tokens * group), largest), group), largest, tokens, keep};
}

/// Without recomputation, the fastest first.
std::vector<Sizes> sizes_to_try(const Deck& deck, const Mesh& mesh) {
  const std::vector<Index> pack_counts = useful_sizes(deck, mesh);
  const Index routed_rows = pack_counts.front() * deck.packing.token_budget * deck.model.layout_needs().top_k;
  if (routed_rows > Index{1} << 30) {
    reject_input(
        "a pass has {} rows, counting each once for each of its experts, and the limit is 2^30; lower "
        "packing.token_budget or train.packs_per_pass",
        routed_rows);
  }
  // The backward pass recomputes all chunks but one, so they get memory that the microbatch leaves. With
  // many ranks that memory stays free, since NCCL's share is only an estimate.
  const Index most_eighths =
      deck.model.vision && is_gpu(mesh.device()) && mesh.size(Group::world) == 1 ? 4 : 1;
  std::vector<Sizes> sizes;
  for (const Index packs : pack_counts) {
    for (Index eighths = most_eighths; eighths > 0; eighths /= 2) sizes.push_back({packs, eighths});
  }
  return sizes;
}

Index frozen_tables(const Tuning& tuning) {
  return std::ranges::count_if(tuning.frozen,
                               [](const std::string& name) { return name.ends_with(ngram_table_name); });
}

bool fetches_ngrams(const Deck& deck, const Tuning& tuning) {
  const Index tables = std::ssize(deck.model.ngram_tables());
  return tables > 0 && frozen_tables(tuning) == tables && !deck.model_folder.empty();
}

/// The values of `Sizes::shards_weights` to try, the fastest first.
std::vector<bool> ways_to_shard(const Mesh& mesh) {
  const Sharded asked = mesh.size(Group::stage) > 1 ? mesh.keys().shard : Sharded::optimizer;
  return asked == Sharded::automatic ? std::vector{false, true} : std::vector{asked == Sharded::weights};
}

}  // namespace

Sizer::Sizer(const Deck& deck, DeckUse use, const Backend& backend, Index largest_image)
    : deck_(deck),
      trains_(use == DeckUse::train),
      backend_(backend),
      largest_image_(largest_image),
      tuning_(deck.lora.rank > 0 || !deck.train.frozen.empty()
                  ? choose_targets(deck, survey().parameters(), largest_image > 0)
                  : Tuning{.trains_encoder = !deck.vision.freeze}) {}

Sizer::~Sizer() = default;

const Survey& Sizer::survey() const {
  if (!survey_) survey_ = std::make_unique<Survey>(deck_, compute_type(deck_, backend_), backend_.device());
  return *survey_;
}

Index Sizer::all_blocks() const { return std::ssize(deck_.model.layers) * blocks_per_layer; }

RunShape Sizer::shape(const Mesh& mesh, Sizes sizes) const {
  RunShape shape{.type = compute_type(deck_, backend_),
                 .fp8 = deck_.precision == Precision::fp8,
                 .trains = trains_,
                 .tuning = tuning_,
                 .shards_weights = sizes.shards_weights,
                 .microbatch = {.packs = sizes.packs,
                                .pack_rows = deck_.packing.token_budget,
                                .pack_slots = deck_.packing.max_sequences,
                                .alignment = deck_.packing.alignment,
                                .is_static = deck_.packing.is_static,
                                .context = mesh.size(Group::context),
                                .tensor = mesh.size(Group::tensor),
                                .image_patches = largest_image_,
                                .has_mtp = deck_.model.has_mtp,
                                .ngram_heads = deck_.model.ngram_heads(),
                                .fetches_ngrams = fetches_ngrams(deck_, tuning_)},
                 .microbatches = ceil_div(deck_.train.packs_per_step, sizes.packs * mesh.size(Group::data))};
  for (Index place = 0; place < all_blocks() && std::ssize(shape.recomputed) < sizes.recomputed; ++place) {
    const Index block = sizes.recomputed < all_blocks() ? survey().cheapest_first().at(place) : place;
    if (const Index layer = block / blocks_per_layer; mesh.has_layer(layer) && layer >= tuning_.lowest_layer)
      shape.recomputed.insert(block);
  }
  if (largest_image_ > 0) shape.encoder = encoder_shape(deck_, shape, backend_, mesh, sizes.chunk_eighths);
  return shape;
}

Sizes Sizer::fastest(const Mesh& mesh) const {
  Sizes sizes = sizes_to_try(deck_, mesh).front();
  sizes.recomputed = recompute() == Recompute::always ? all_blocks() : 0;
  sizes.shards_weights = ways_to_shard(mesh).front();
  return sizes;
}

Sizes Sizer::smallest(const Mesh& mesh, bool shards_weights) const {
  Sizes sizes = sizes_to_try(deck_, mesh).back();
  sizes.recomputed = recompute() == Recompute::never ? 0 : all_blocks();
  sizes.shards_weights = shards_weights;
  return sizes;
}

Sizes Sizer::smallest(const Mesh& mesh) const { return smallest(mesh, ways_to_shard(mesh).back()); }

bool Sizer::choose(const Mesh& mesh, const std::function<bool(Sizes)>& fits) const {
  if (fits(fastest(mesh))) return true;
  const std::vector<Sizes> all = sizes_to_try(deck_, mesh);
  const Index least = fastest(mesh).recomputed;

  // Recomputation and sharded weights may buy a larger microbatch, which reads the weights less often.
  std::optional<Sizes> best;
  double best_time = std::numeric_limits<double>::infinity();
  const auto time = [&](Sizes sizes) { return survey().time(tuning_, mesh, sizes); };
  for (const bool shards_weights : ways_to_shard(mesh)) {
    if (!fits(smallest(mesh, shards_weights))) continue;
    for (const Sizes& sizes : all) {
      const auto with = [&](Index count) {
        return Sizes{sizes.packs, sizes.chunk_eighths, count, shards_weights};
      };
      Index most = recompute() == Recompute::automatic && sizes.chunk_eighths == 1 ? all_blocks() : least;
      while (most >= least && time(with(most)) >= best_time) --most;
      if (most < least) continue;
      if (fits(with(least))) {
        best = with(least);
      } else if (most > least && fits(with(most))) {
        best = with(*std::ranges::partition_point(std::views::iota(least + 1, most + 1), [&](Index count) {
          return count < most && !fits(with(count));
        }));
      }
      if (best) best_time = time(*best);
    }
  }
  return fits(best.value_or(smallest(mesh)));
}

Index nccl_bytes(const Deck& deck, const Mesh& mesh) {
  // Ranks that share a GPU talk over sockets, whose buffers are on the host.
  if (mesh.world().name() != "nccl" || mesh.world().ranks_on_device() > 1) return 0;
  const auto members = [&](Group group) {
    return group_members(mesh.keys(), mesh.size(Group::world), 0, group);
  };
  // Groups with the same members share a communicator.
  std::set<std::vector<int>> communicators;
  for (std::size_t group = 0; group < group_count; ++group)
    communicators.insert(members(static_cast<Group>(group)));
  const auto rings = std::ranges::count_if(communicators, [](const auto& ranks) { return ranks.size() > 1; });
  // NCCL 2.28 gives each NVLink peer of a send 32 channels of 12 MiB. A node is taken to have eight GPUs.
  std::map<std::vector<int>, Index> peers;
  const auto sends_in = [&](Group group, Index most) {
    Index& count = peers[members(group)];
    count = std::max(count, std::min(mesh.size(group) - 1, most));
  };
  sends_in(Group::pipeline, 2);
  for (const Group group : {Group::expert, Group::context}) sends_in(group, 7);
  if (deck.optimizer.name == OptimizerName::muon) {
    for (const Group group : {Group::replicas, Group::expert_replicas}) sends_in(group, 7);
  }
  if (deck.model.vision && deck.mdp) sends_in(Group::world, 7);
  Index mebibytes = 512 * rings;
  for (const auto& [ranks, count] : peers) mebibytes += 384 * count;
  return mebibytes << 20;
}

Index room_in(Index memory_bytes, const Deck& deck, const Mesh& mesh) {
  // A GPU's runtime is its context, its libraries and graphs.
  return memory_bytes - (Index{is_gpu(mesh.device()) ? 1792 : 128} << 20) - nccl_bytes(deck, mesh);
}

std::string ways_to_fit(const RunShape& shape, const MemoryPlan& memory, Index room) {
  const Index of_rows = memory.bytes(Owner::activations) + memory.bytes(Owner::scratch);
  const Index state = memory.total() - of_rows;
  const char* const table =
      shape.microbatch.ngram_heads > 0 && frozen_tables(shape.tuning) == 0
          ? ". With train.freeze: ['*.ngram_embedding.*'], the n-gram table of model.from stays in its files"
          : "";
  if (state > room || 4 * of_rows < memory.total()) {
    return fmt::format(
        "The model's own state is {} of that, so it takes a layout that splits it further, a larger device "
        "or a smaller model{}{}",
        format_bytes(state), table,
        shape.trains && shape.tuning.rank == 0 ? ". An adapter (lora.rank) needs far less" : "");
  }
  return fmt::format("Lower {}{}{}",
                     shape.microbatch.packs > 1 ? "train.packs_per_pass" : "packing.token_budget",
                     shape.trains && shape.recomputed.empty() ? ", or set train.recompute: auto" : "", table);
}

std::unique_ptr<RankState> plan_rank(const Deck& deck, DeckUse use, Backend& backend, const Mesh& mesh,
                                     Index largest_image, std::optional<Sizes>* sizes) {
  const Hardware hardware = backend.hardware();
  const Index room = room_in(hardware.memory_bytes / mesh.world().ranks_on_device(), deck, mesh);
  const std::string who =
      mesh.size(Group::world) > 1 ? fmt::format("rank {}", mesh.rank(Group::world)) : "it";
  const Sizer sizer(deck, use, backend, largest_image);
  std::unique_ptr<RankState> rank;
  std::string problem;
  const auto fits_all = [&](Sizes tried) {
    if (sizes != nullptr) *sizes = tried;
    rank.reset();
    rank = std::make_unique<RankState>(deck, sizer.shape(mesh, tried), backend, mesh);
    const bool fits = hardware.memory_bytes == 0 || rank->memory.total() <= room;
    const std::vector<std::string> problems = mesh.world().gather_text(
        fits ? ""
             : fmt::format("{} needs {}, and {} has room for {}. {}", who, rank->memory.describe(),
                           hardware.name, format_bytes(room), ways_to_fit(rank->shape, rank->memory, room)));
    const auto first = std::ranges::find_if_not(problems, &std::string::empty);
    problem = first != problems.end() ? *first : "";
    return problem.empty();
  };
  if (sizes != nullptr && *sizes && fits_all(**sizes)) return rank;
  if (!sizer.choose(mesh, fits_all)) reject_input("the run does not fit: {}", problem);
  return rank;
}

}  // namespace sheaf
