// One thread adds up each mean and each score, in one order. So a row's scores have the same bits
// whether it is alone or among thousands.
#include "kernels/cuda/top_blocks/scores.h"

#include "kernels/cuda/lanes.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/piece.h"

namespace blocksparse::cuda::top_blocks {
namespace {

BS_DEVICE void add(Eight& sum, const Dense& dense, Elements row, int column) {
  const Eight x = load({row + column, static_cast<int>(dense.size - column)});
  BS_UNROLL
  for (int n = 0; n < 8; ++n) sum.at[n] += x.at[n];
}

// A thread takes 8 columns of one block.
struct MeanKernel {
  static constexpr int kThreads = 128, kResident = 4;

  Attention op;
  KeyMeans means;

  BS_INLINE int pieces() const { return means.size / 8; }

  BS_DEVICE void operator()(HeadTask task) const {
    const int at = task.part * kThreads + thread_index(), size = op.block_size();
    const int block = at / pieces(), column = at % pieces() * 8;
    if (block >= means.blocks) return;
    const Sequence sequence(op, task.sample, task.head * op.heads_per_key_head, false);
    const uint64_t real = sequence.real_keys(block * size, size);
    Eight sum{};
    int count = 0;
    for (int n = 0; n < size; ++n) {
      if (!(real >> n & 1)) continue;
      add(sum, op.k, sequence.key_rows(op.k).at(sequence.keys.row_of(block * size + n)), column);
      ++count;
    }
    BS_UNROLL
    for (int n = 0; n < 8; ++n)
      store_global(means.at(sequence, column + n, block), count == 0 ? 0.f : sum.at[n] / count);
    if (task.head == 0 && column == 0)
      store_global<uint8_t>(means.has_keys + task.sample * means.blocks + block, count > 0);
  }
};

// A warp scores a *tile* of 16 rows by 64 blocks at a time, and a lane 8 rows by a run. With many
// rows, each warp has its own, and all read the same means. With few, each has its own tiles.
struct ScoreKernel {
  static constexpr int kThreads = 128, kResident = 3, kWarps = kThreads / 32;
  static constexpr int kLaneRows = 8, kTileRows = 16, kTileBlocks = 16 * kRunBlocks;

  TopBlocks top;
  KeyMeans means;
  Scores scores;
  int row_warps;  // 1 or kWarps
  int splits;     // thread blocks that have the same rows, and take their tiles in turn

  BS_INLINE int rows() const { return row_warps * kTileRows; }
  BS_INLINE int pieces() const { return means.size / 8; }
  int shared_bytes() const { return rows() * means.size * sizeof(float); }

  // The halves of the pieces lie apart, so that adjacent threads store adjacent bytes.
  BS_DEVICE int query_means(int row, int piece, int half) const {
    return shared_address(((half * rows() + row) * pieces() + piece) * sizeof(Four));
  }

  BS_DEVICE void average_queries(const Sequence& sequence, int first_row) const {
    const Attention& op = top.op;
    for (int at = thread_index(); at < rows() * pieces(); at += kThreads) {
      const int row = at / pieces(), piece = at % pieces();
      const Extent queries = Candidates(sequence, first_row + row).queries;
      Eight mean{};
      for (int position = queries.first; position < queries.end(); ++position) {
        for (int64_t step = 0; step < op.selection.sharers; ++step) {
          add(mean, op.q, sequence.sharer(step).query_rows(op.q).at(queries.row_of(position)),
              8 * piece);
        }
      }
      const float count = static_cast<float>(queries.count) * op.selection.sharers;
      if (count > 1) {
        for (float& x : mean.at) x /= count;
      }
      BS_UNROLL
      for (int half = 0; half < 2; ++half)
        store_shared(query_means(row, piece, half), encode(mean, 4 * half, DType::kFloat32));
    }
  }

  // Of kLaneRows rows from `row` on, which is counted within the thread block.
  BS_DEVICE void multiply(Four (&sums)[kLaneRows], int row, const float* key_means) const {
    for (int piece = 0; piece < pieces(); ++piece) {
      Four keys[8];
      BS_UNROLL
      for (int n = 0; n < 8; ++n)
        keys[n] =
            load_global<Four>(advance(key_means, 8 * piece + n, means.blocks * sizeof(float)));
      BS_UNROLL
      for (int n = 0; n < 2 * kLaneRows; ++n) {
        const int half = n / kLaneRows, own = n % kLaneRows;
        const Four query = load_shared<Four>(query_means(row + own, piece, half));
        BS_UNROLL
        for (int i = 0; i < 4 * kRunBlocks; ++i) {
          const int column = i / kRunBlocks, block = i % kRunBlocks;
          sums[own].at[block] += query.at[column] * keys[4 * half + column].at[block];
        }
      }
    }
  }

  BS_DEVICE void operator()(HeadTask task) const {
    const Selection& wanted = top.op.selection;
    const Sequence sequence(top.op, task.sample, task.head * wanted.sharers, false);
    const int part = task.part, first_row = scores.first_row + part / splits * rows();
    // A later row has no fewer candidates.
    const auto end_of_blocks = [&](int end_row) {
      return Candidates(sequence, (end_row < scores.end_row() ? end_row : scores.end_row()) - 1)
          .end;
    };
    const int tile_warps = kWarps / row_warps, first_tile = part % splits * tile_warps;
    if (first_tile * kTileBlocks >= end_of_blocks(first_row + rows())) return;
    average_queries(sequence, first_row);
    sync_threads();

    const int row = warp_index() % row_warps * kTileRows + lane_index() / 16 * kLaneRows;
    if (first_row + row >= scores.end_row()) return;
    const int end = end_of_blocks(first_row + row + kLaneRows);
    const int tile = first_tile + warp_index() / row_warps;
    for (int block = tile * kTileBlocks + lane_index() % 16 * kRunBlocks; block < end;
         block += splits * tile_warps * kTileBlocks) {
      Four sums[kLaneRows] = {};
      multiply(sums, row, means.at(sequence, 0, block));
      BS_UNROLL
      for (int n = 0; n < kLaneRows; ++n) {
        if (first_row + row + n < scores.end_row())
          store_global(scores.of(wanted, task, first_row + row + n) + block, sums[n]);
      }
    }
  }
};

}  // namespace

KeyMeans average_keys(const TopBlocks& top, const Stream& stream) {
  const Attention& op = top.op;
  const int size = round_up(op.k.size, 8), blocks = round_up(top.key_blocks(), 8);
  const KeyMeans means{stream.workspace<float>(op.batch * op.k.heads * size * blocks),
                       stream.workspace<uint8_t>(op.batch * blocks), size, blocks};
  const MeanKernel kernel{op, means};
  launch(kernel, {op.batch, op.k.heads, ceil_div(blocks * kernel.pieces(), kernel.kThreads)}, 0,
         stream);
  return means;
}

void find_scores(const TopBlocks& top, const KeyMeans& means, const Scores& scores,
                 const Stream& stream) {
  using Kernel = ScoreKernel;
  const int64_t heads = top.op.batch * top.op.selection.heads;
  const int64_t enough = Kernel::kResident * multiprocessors();  // thread blocks
  // Each split averages the queries anew, which takes this many blocks to pay for.
  constexpr int kBlocksPerSplit = 512;
  const int64_t full_groups = heads * (scores.rows / (Kernel::kWarps * Kernel::kTileRows));
  const bool has_many_rows = full_groups * ceil_div(scores.blocks, kBlocksPerSplit) >= enough;
  Kernel kernel{top, means, scores, has_many_rows ? Kernel::kWarps : 1, 1};
  const int64_t groups = ceil_div(scores.rows, kernel.rows());
  const int blocks_at_once = Kernel::kWarps / kernel.row_warps * Kernel::kTileBlocks;
  kernel.splits =
      std::min(ceil_div(enough, heads * groups), ceil_div(scores.blocks, blocks_at_once));
  launch(kernel, {top.op.batch, top.op.selection.heads, groups * kernel.splits},
         kernel.shared_bytes(), stream);
}

}  // namespace blocksparse::cuda::top_blocks
