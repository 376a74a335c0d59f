#include "kernels/delta_backward.hpp"
#include "kernels/delta_forward.hpp"
#include "kernels/dilated_conv.hpp"
#include "kernels/reduce.hpp"
#include "kernels/unused_rows.hpp"

namespace sheaf {
namespace {

enum class Stage : std::uint8_t { begin, carry, finish, all };

/// The memory of the tiles that link the stages, for each key head of each chunk. It grows with the rows,
/// since most of a table's slots may be empty.
struct Links {
  Index per_row = 0;
  Index per_chunk = 0;
  Index per_full_chunk = 0;
  Index heads = 1;
  Matrix of_all;   ///< one row
  Matrix of_full;  ///< a row for each head of each `chunk_rows` rows

  void take(Arena& scratch, Index rows, Index chunks) {
    of_all = scratch.matrix(DType::f32, 1, heads * (rows * per_row + chunks * per_chunk));
    of_full = scratch.matrix(DType::f32, heads * ceil_div(rows, chunk_rows), per_full_chunk);
  }

  SHEAF_INLINE delta::Tiles tiles(const delta::Call& call, TileArena own, Index first_row, Index rows,
                                  Index slot, Index head) const {
    const Index floats = rows * per_row + per_chunk;
    TileArena links(
        segment(of_all, 0, heads * (first_row * per_row + slot * per_chunk) + head * floats, floats));
    TileArena full_links(segment(of_full, first_row / chunk_rows * heads + head, 0, per_full_chunk));
    return {links, full_links, own, call.shape, call.operands, rows};
  }
};

/// A GPU runs each stage on all chunks before the next, since its teams outnumber a pack's documents and
/// heads. A host runs all stages on one chunk before the next, so that their links stay in its cache.
template <class Pass, Stage stage>
struct RunStage {
  static constexpr bool is_in_order = stage == Stage::carry || stage == Stage::all;

  typename Pass::Arguments call;
  TableView table;
  Links links;

  SHEAF_INLINE Index heads() const {
    return stage == Stage::carry ? call.shape.value_heads : call.shape.key_heads;
  }
  Index tasks() const { return (is_in_order ? table.slots() : rows_of(table.chunks)) * heads(); }

  KOKKOS_FUNCTION void operator()(const TileTeam& team, int task) const {
    const auto group = static_cast<int>(delta::group_of(call.shape));
    const int head = task % static_cast<int>(heads());
    const int unit = task / static_cast<int>(heads());
    const int key_head = stage == Stage::carry ? head / group : head;
    const int first = is_in_order ? table.first_chunk(unit) : unit;
    const int count = is_in_order ? table.first_chunk(unit + 1) - first : table.chunks(unit).length > 0;
    for (int step = 0; step < count; ++step) {
      const int slot = first + (Pass::is_reversed ? count - 1 - step : step);
      const Chunk chunk = table.chunks(slot);
      const bool is_last = slot + 1 == (is_in_order ? first + count : table.first_chunk(chunk.piece + 1));
      const delta::Tiles& tiles = team.share([&] {
        const Index own = team.member().league_rank();
        return stage == Stage::all
                   ? links.tiles(call, team.tiles(), own * chunk_rows, chunk.length, own, 0)
                   : links.tiles(call, team.tiles(), chunk.first_row, chunk.length, slot, key_head);
      });
      const Pass pass(call, tiles, {chunk, slot, is_last, key_head});
      if constexpr (stage == Stage::begin || stage == Stage::all) pass.begin(team);
      if constexpr (stage == Stage::carry) pass.carry(team, head % group);
      if constexpr (stage == Stage::all) {
        for (int member = 0; member < group; ++member) pass.carry(team, member);
      }
      if constexpr (stage == Stage::finish || stage == Stage::all) pass.finish(team);
    }
  }
};

class TiledDeltaMixer final : public DeltaMixer {
 public:
  TiledDeltaMixer(const Device& device, const TileMath& math, const DeltaShape& shape)
      : shape_(shape), pool_(device, math) {
    Arena saved;
    Arena scratch;
    const auto count_links = [&](Index rows) {
      TileArena links;
      TileArena full_links;
      TileArena own;
      [[maybe_unused]] const delta::Tiles counted(links, full_links, own, shape_, pool_.operand_type(), rows);
      pool_.reserve(own);
      links_.per_full_chunk = full_links.used();
      return links.used();
    };
    links_.per_chunk = count_links(0);
    links_.per_row = count_links(1) - links_.per_chunk;
    links_.heads = pool_.is_on_gpu() ? shape.key_heads : 1;
    bind({}, saved, scratch);
    take_rest(scratch);
    saved_bytes_ = saved.used();
    scratch_bytes_ = scratch.used();
  }

  std::string name() const override { return pool_.name(); }
  Index saved_bytes() const override { return saved_bytes_; }
  Index scratch_bytes() const override { return scratch_bytes_; }

  void forward(const DeltaArgs& args) override {
    Arena saved(args.workspace.saved);
    Arena scratch(args.workspace.scratch);
    const delta::Call call = bind(args, saved, scratch);
    const Rest rest = take_rest(scratch);
    convolve(pool_.device(), convolution(args, rest.conv), call.convolved);
    run<delta::ForwardPass>(call, args.table, rest);
    clear_unused_rows(pool_.device(), args.table, args.out);
  }

  void backward(const DeltaArgs& args, const DeltaGrads& grads) override {
    const Device& device = pool_.device();
    Arena saved(args.workspace.saved);
    Arena scratch(args.workspace.scratch);
    const delta::Call call = bind(args, saved, scratch);
    const Rest rest = take_rest(scratch);
    const delta::Partials& partials = rest.partials;
    const auto sums = {std::pair{partials.a_log, grads.parameters.a_log},
                       {partials.dt_bias, grads.parameters.dt_bias},
                       {partials.norm, grads.parameters.norm}};
    for (const auto& [terms, out] : sums)
      device.fill(terms.data, 0, terms.rows * terms.stride * size_of(terms.type));

    const DilatedConv conv = convolution(args, rest.conv);
    convolve(device, conv, call.convolved);
    run<delta::BackwardPass>({call, grads, partials}, args.table, rest);
    convolve_backward(device, conv, call.convolved, grads.projected.col_range(0, shape_.conv_channels()),
                      grads.parameters.conv, grads.accumulate);
    clear_unused_rows(device, args.table, grads.projected);
    for (const auto& [terms, out] : sums) {
      if (out != nullptr) sum_rows(device, terms, out, grads.accumulate);
    }
  }

 private:
  /// Of the scratch memory.
  struct Rest {
    TeamPool::Memory tiles;
    Links links;
    delta::Partials partials;
    float* conv;
  };

  template <class Pass>
  void run(const typename Pass::Arguments& call, const PieceTable& table, const Rest& rest) const {
    const auto run_stage = [&]<Stage stage>(const char* label) {
      const RunStage<Pass, stage> work{call, TableView(table), rest.links};
      pool_.run(label, work.tasks(), rest.tiles, work);
    };
    if constexpr (exec_is_host) {
      run_stage.template operator()<Stage::all>("Sheaf::Delta::pass");
    } else {
      run_stage.template operator()<Stage::begin>("Sheaf::Delta::begin");
      run_stage.template operator()<Stage::carry>("Sheaf::Delta::carry");
      run_stage.template operator()<Stage::finish>("Sheaf::Delta::finish");
    }
  }

  DilatedConv convolution(const DeltaArgs& args, float* scratch) const {
    return {.table = args.table,
            .x = args.projected.col_range(0, shape_.conv_channels()),
            .taps = args.parameters.conv,
            .width = shape_.conv_width,
            .activates = false,
            .scratch = scratch};
  }

  delta::Call bind(const DeltaArgs& args, Arena& saved, Arena& scratch) const {
    const auto per_head = [&](DType type, Index rows) {
      return saved.matrix(type, shape_.value_heads * rows, shape_.value_size);
    };
    const DeltaParameters& p = args.parameters;
    return {shape_,
            pool_.operand_type(),
            args.projected,
            scratch.matrix(DType::f32, shape_.rows, shape_.conv_channels()).row_range(0, args.projected.rows),
            row_of<const float>(p.a_log, shape_.value_heads),
            row_of<const float>(p.dt_bias, shape_.value_heads),
            row_of<const float>(p.norm, shape_.value_size),
            args.out,
            {per_head(pool_.operand_type(), ceil_div(shape_.rows, chunk_rows) * shape_.key_size),
             per_head(DType::f32, shape_.rows), per_head(DType::f32, shape_.rows)}};
  }

  Rest take_rest(Arena& scratch) const {
    const Index chunks = PieceTable{.slots = shape_.slots, .rows = shape_.rows}.chunk_slots();
    const auto floats = [&](Index rows, Index cols) { return scratch.matrix(DType::f32, rows, cols); };
    Links links = links_;
    // A host has one chunk for each team.
    pool_.is_on_gpu() ? links.take(scratch, shape_.rows, chunks)
                      : links.take(scratch, pool_.teams() * chunk_rows, pool_.teams());
    return {pool_.take_tiles(scratch),
            links,
            {floats(chunks, shape_.value_heads), floats(chunks, shape_.value_heads),
             floats(chunks * shape_.key_heads, shape_.value_size)},
            scratch.take<float>(
                DilatedConv::scratch_floats(shape_.rows, shape_.conv_channels(), shape_.conv_width))};
  }

  DeltaShape shape_;
  TeamPool pool_;
  Links links_;  ///< without their memory
  Index saved_bytes_ = 0;
  Index scratch_bytes_ = 0;
};

}  // namespace

std::unique_ptr<DeltaMixer> make_tiled_delta_mixer(const Device& device, const TileMath& math,
                                                   const DeltaShape& shape) {
  // Heads that do not fill a block of the matrix cores gain little there, so their state is not rounded.
  TileMath chosen = math;
  chosen.rounds = math.rounds && std::min(shape.key_size, shape.value_size) >= 16;
  return std::make_unique<TiledDeltaMixer>(device, chosen, shape);
}

}  // namespace sheaf
