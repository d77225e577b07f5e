#include "kernels/cuda/column_splits.h"

#include "kernels/cuda/piece.h"

namespace blocksparse::cuda {
namespace {

// The tasks of a group's splits share out its elements.
struct ColumnSumKernel {
  static constexpr int kThreads = 256, kResident = 2;

  AttentionGrad grad;
  ColumnSplits splits;

  BS_DEVICE void operator()(HeadTask task) const {
    const Attention& op = grad.forward;
    const Share share = splits.share(op, {}, task.sample, task.head, task.part);
    if (share.item.sequence < 0) return;
    const Sequence sequence(op, share.item.sequence, task.head * op.heads_per_key_head,
                            /*may_be_paged=*/false);
    const GroupTable table = sequence.table(op.column_groups);
    const int pieces = splits.width(op) / 8, size = op.keys.block_size;
    for (int n = share.split * kThreads + thread_index(); n < kGroupPositions * pieces;
         n += share.splits * kThreads) {
      const int key = n / pieces, column = n % pieces * 8;
      const int position =
          start_of_line(table.line(share.item.group, key / size), size) + key % size;
      if (!sequence.keys.contains(position)) continue;
      const Elements first =
          splits.sums_of(op, task.sample, task.head, task.part - share.split, key);
      Eight sum{};
      BS_UNROLL_BY(4)
      for (int64_t split = 0; split < share.splits; ++split) {
        const Eight x = load_wide(first + split * kGroupPositions * splits.width(op) + column);
        BS_UNROLL
        for (int i = 0; i < 8; ++i) sum.at[i] += x.at[i];
      }
      const bool is_of_dv = column >= splits.dv_column(op);
      const Rows rows = sequence.key_rows(is_of_dv ? grad.dv : grad.dk);
      const int at = is_of_dv ? column - splits.dv_column(op) : column;
      store({rows.at(sequence.keys.row_of(position)) + at, static_cast<int>(rows.size - at)}, sum);
    }
  }
};

}  // namespace

ColumnSplits ColumnSplits::plan(const Attention& op) {
  // A slot stands for a third of what each resident thread block has to do, so the workspace is at
  // most 50 MB for heads of 128. With fewer steps, a split would cost more than it saves.
  constexpr int kResident = 2, kSlotsEach = 3, kLeastSteps = 32, kLeastStepsOfHead = 4;
  const int64_t entries = op.column_groups.entries(), per_step = kGroupPositions / op.block_size();
  const int64_t least =
      per_step * std::max<int64_t>(ceil_div(kLeastSteps, op.heads_per_key_head), kLeastStepsOfHead);
  if (op.query_blocks() < 2 * least) return {};
  const double work = 1.0 * op.sequences * op.k.heads * entries;
  const double per_slot =
      std::max<double>(least, work / (kSlotsEach * kResident * multiprocessors()) + 1);
  if (std::min<int64_t>(op.queries.blocks, entries) < 2 * per_slot) return {};
  const uint32_t entries_per_slot = per_slot;
  return {entries_per_slot, static_cast<int>(entries / entries_per_slot)};
}

ColumnSplits begin_column_splits(const Attention& op, const Stream& stream) {
  ColumnSplits splits = ColumnSplits::plan(op);
  const int64_t slots = op.sequences * op.k.heads * splits.slots;
  if (slots > 0) splits.sums = stream.workspace<float>(slots * kGroupPositions * splits.width(op));
  return splits;
}

void finish_column_splits(const ColumnSplits& splits, const AttentionGrad& grad,
                          const Stream& stream) {
  const Attention& op = grad.forward;
  launch(ColumnSumKernel{grad, splits}, {op.batch, op.k.heads, splits.tasks(op)}, 0, stream);
}

}  // namespace blocksparse::cuda
