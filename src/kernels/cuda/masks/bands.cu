#include "kernels/cuda/masks/bands.h"

#include <algorithm>

#include "kernels/cuda/launch.h"

namespace blocksparse::cuda {
namespace {

struct FoldingKernel {
  static constexpr int kThreads = 128, kResident = 8;

  DenseBias mask;
  const uint8_t* key_mask;  // may be null
  uint8_t* folded;

  BS_DEVICE void operator()(HeadTask task) const {
    const int64_t key = task.part * kThreads + thread_index(),
                  at = task.sample * mask.columns + key;
    if (key >= mask.columns) return;
    const bool is_real = !key_mask || load_global<uint8_t>(key_mask + at);
    store_global<uint8_t>(
        folded + at, is_real && load_global<uint8_t>((mask.row(task.sample, 0, 0) + key).data));
  }
};

// The host cannot know how long packed sequences are, so their tables get room for the worst case.
// That is in proportion only to a mask, or to a bias that has a row for each query.
bool needs_tables(const Attention& op) {
  const bool is_too_large =
      op.is_packed() && !op.mask.is_given() && op.scores.biases.dense.row_stride == 0;
  return op.selection.is_all || (op.may_hide_blocks() && !is_too_large);
}

// The most blocks in which the rows of one sample lie.
int64_t blocks_in_use(const Attention& op, const Axis& axis, const Side& side) {
  return std::min<int64_t>(axis.blocks,
                           side.rows / axis.block_size + (op.rows_are_positions ? 1 : 2));
}

uint32_t in_32_bits(int64_t count, const char* what) {
  require(count < kSpare, "the mask is too large for a GPU: it needs ", count, " ", what);
  return count;
}

}  // namespace

void fold_mask_of_keys(Attention& op, const Stream& stream) {
  if (!op.mask.goes_by_keys_alone()) return;
  const int64_t keys = op.mask.columns;
  if (!op.key_mask && (op.batch == 1 || op.mask.sample_stride == keys)) {
    op.key_mask = static_cast<const uint8_t*>(op.mask.elements.data);
  } else {
    const FoldingKernel kernel{op.mask, op.key_mask, stream.workspace<uint8_t>(op.batch * keys)};
    launch(kernel, {op.batch, 1, ceil_div(keys, kernel.kThreads)}, 0, stream);
    op.key_mask = kernel.folded;
  }
  op.mask = {};
}

Bands::Bands(const Attention& op, Owner owner, bool decodes, const Stream& stream,
             const Bands* earlier)
    : stream_(stream), decodes_(decodes), is_needed_(needs_tables(op)) {
  Narrowing& plan = plan_;
  plan.op = op;
  if (!is_needed_) return;
  plan.owner = owner;
  plan.sharing = op.narrowed_sharing();
  // Dropping padding takes tables for each sample, and each would repeat a shared mask's bits.
  const bool shares_bits =
      op.mask.is_given() && op.sequences > 1 && !plan.sharing.varies_by_sequence;
  // A few queries take so little time that a second launch would not pay.
  plan.drops_padding =
      op.selection.is_all && op.key_mask && !decodes && !op.is_paged() && !shares_bits;
  if (decodes && op.mask.head_stride == 0 && plan.sharing.heads > op.sharing.heads) {
    // The heads of a key head can fill one tile only if they keep sharing their table.
    plan.sharing.heads = std::max(op.sharing.heads, op.k.heads);
    plan.sharing.sharers = op.q.heads / plan.sharing.heads;
  }
  plan.sharing.varies_by_sequence =
      !op.is_packed() && (plan.sharing.varies_by_sequence || plan.drops_padding);
  plan.table.heads = plan.sharing.tables(op.sequences);
  plan.has_old() ? plan_old_blocks() : plan_all_blocks();

  GroupTable& table = plan.table;
  const int64_t rooms = plan.has_old() ? 1 : plan.jobs;  // of each table
  table.records = in_32_bits(table.groups + rooms * plan.entry_room, "records");
  table.words = stream.workspace<uint32_t>(table.heads * table.records * (2 + table.members));
  if (op.is_packed()) plan.sequence_of_group = stream.workspace<int>(table.groups);
  if (plan.has_old() && !op.mask.is_given()) return;
  const int size = op.keys.block_size;
  const int64_t masks =
      in_32_bits(table.heads * (plan.common_masks + rooms * plan.mask_room), "element masks");
  const bool fits = earlier && earlier->plan_.masks.bytes && masks <= earlier->plan_.masks.count;
  plan.masks = {
      fits ? earlier->plan_.masks.bytes : stream.workspace<uint8_t>(masks * size * size / 8), masks,
      size};
}

void Bands::plan_all_blocks() {
  Narrowing& plan = plan_;
  const Attention& op = plan.op;
  const int members = plan.table.members = decodes_ ? 1 : kGroupPositions / op.block_size();
  groups_ = op.is_packed() ? plan.first_packed_group(op.sequences, plan.own_side().rows)
                           : ceil_div(plan.own_axis().blocks, members);
  plan.table.groups = plan.jobs = std::min(groups_, kGroupsPerBand);
  plan.entry_room = plan.crossed_axis().blocks;
  const int on_diagonal = op.selection.is_causal ? members + 1 : 0;
  // With few queries there is little to share, and it would cost a launch.
  if (op.mask.is_given() && op.mask.row_stride == 0 && op.q_side.rows > kGroupPositions) {
    plan.common_masks =
        in_32_bits(op.is_packed() ? plan.first_common_mask(op.sequences, op.k_side.rows)
                                  : blocks_in_use(op, op.keys, op.k_side),
                   "element masks");
  }
  plan.mask_room =
      members * (op.mask.is_given() && !plan.common_masks ? plan.entry_room : on_diagonal);
}

void Bands::plan_old_blocks() {
  Narrowing& plan = plan_;
  const Attention& op = plan.op;
  plan.old = plan.owns_keys() ? op.column_groups : decodes_ ? op.rows : op.row_groups;
  plan.old_groups = op.is_packed() ? prepare_launch(op, plan.owner, {}, {}, stream_)
                                   : Schedule{nullptr, plan.old.groups};
  plan.table.groups = plan.old_groups.items;
  plan.table.members = plan.old.members;

  const int64_t copies = op.is_packed() ? op.sequences : 1;  // of one old group, at most
  const int64_t lines = op.is_packed()
                            ? plan.own_side().rows / plan.own_axis().block_size + 2 * copies
                            : blocks_in_use(op, plan.own_axis(), plan.own_side());
  const int64_t crosses =
      blocks_in_use(op, plan.crossed_axis(), plan.owns_keys() ? op.q_side : op.k_side);
  plan.jobs = std::min<int64_t>(plan.table.groups, lines);
  plan.entry_room =
      in_32_bits(std::min(copies * plan.old.entries(), plan.jobs * crosses), "entries");
  if (op.mask.is_given())
    plan.mask_room = in_32_bits(
        std::min(int64_t{plan.entry_room} * plan.table.members, lines * crosses), "element masks");
  plan.counters = stream_.workspace<Narrowing::Counters>(plan.table.heads);
  plan.listed = stream_.workspace<Job::Listed>(plan.table.heads * plan.jobs);
}

void Bands::make(int64_t first_group) {
  Narrowing plan = plan_;
  plan.first_group = made_from_ = first_group;
  if (!plan.has_old())
    plan.table.groups = plan.jobs = std::min(groups_ - first_group, kGroupsPerBand);
  const Grid tables{plan.table.heads / plan.sharing.heads, plan.sharing.heads, 1};
  if (plan.has_old()) list_jobs(plan, tables, stream_);
  if (plan.common_masks) write_common_masks(plan, tables, stream_);
  judge_blocks(plan, tables, stream_);
  if (plan.may_drop()) close_gaps(plan, tables, stream_);

  band_ = plan.op;
  (plan.owns_keys() ? band_.column_groups : band_.row_groups) = plan.table;
  if (decodes_) band_.rows = plan.table;
  if (plan.masks.bytes) band_.masks = plan.masks;
  band_.sharing = plan.sharing;
  band_.narrowed = {plan.sequence_of_group, plan.old.entries()};
}

}  // namespace blocksparse::cuda
