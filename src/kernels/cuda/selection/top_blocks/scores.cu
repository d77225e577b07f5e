// One thread adds up each mean and each score, in one order. So a row's scores have the same bits
// whether it is alone or among thousands.
#include "kernels/cuda/selection/top_blocks/scores.h"

#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/lanes.h"
#include "kernels/cuda/selection/top_blocks/means.h"

namespace blocksparse::cuda::top_blocks {
namespace {

// A thread takes 8 columns of one block.
template <bool kHasDocuments>
struct MeanKernel {
  static constexpr int kThreads = 128, kResident = 4;

  TopBlocks top;
  KeyMeans means;

  BS_INLINE int pieces() const { return means.size / 8; }

  BS_DEVICE void operator()(HeadTask task) const {
    const Attention& op = top.op;
    const int at = task.part * kThreads + thread_index(), size = op.block_size();
    const int bin = at / pieces(), column = at % pieces() * 8;
    if (bin >= means.blocks) return;
    const int64_t index = kHasDocuments ? top.sequence_of_bin(task.sample, bin) : task.sample;
    const bool describes = task.head == 0 && column == 0;
    Eight mean{};
    uint64_t real = 0;
    if (!kHasDocuments || index < op.sequences) {
      const Sequence sequence(op, index, task.head * op.heads_per_key_head, false);
      const int block = bin - (kHasDocuments ? top.first_bin(sequence) : 0);
      real = sequence.real_keys(block * size, size);
      mean = mean_of_keys(sequence, block, real, column);
      if (kHasDocuments && describes && means.segments)
        store_global(means.segments + task.sample * means.blocks + bin,
                     SegmentRange::of(sequence, block));
    }
    BS_UNROLL
    for (int n = 0; n < 8; ++n)
      store_global(means.at(task.sample * op.k.heads + task.head, column + n, bin), mean.at[n]);
    if (describes)
      store_global<uint8_t>(means.has_keys + task.sample * means.blocks + bin, real != 0);
  }
};

// A warp scores a *tile* of 16 rows by 64 blocks at a time, and a lane 8 rows by a run. With many
// rows, each warp has its own, and all read the same means. With few, each has its own tiles.
// Rows of several packed sequences score all their blocks.
template <bool kIsPacked>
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
      const Extent queries = kIsPacked ? Extent{0, op.q_side.rows, 0}.within(first_row + row, 1)
                                       : Candidates(sequence, first_row + row).queries;
      const Eight mean = mean_of_queries(sequence, queries, 8 * piece);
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

  // Where the candidates of the rows before `end_row` end. A later row's end no sooner.
  BS_DEVICE int end_of_blocks(const Sequence& first, int end_row) const {
    const Attention& op = top.op;
    const int row = (end_row < scores.end_row() ? end_row : scores.end_row()) - 1;
    if constexpr (!kIsPacked) return Candidates(first, row).end;
    const int64_t index = sequence_of_query(op, 0, row);
    if (index == op.sequences) return means.blocks;
    const Sequence last(op, index, 0, false);
    return Candidates(last, row, top.first_bin(last)).end;
  }

  BS_DEVICE void operator()(HeadTask task) const {
    const Selection& wanted = top.op.selection;
    const int part = task.part, first_row = scores.first_row + part / splits * rows();
    const int64_t index = kIsPacked ? sequence_of_query(top.op, 0, first_row) : task.sample;
    if (kIsPacked && index == top.op.sequences) return;
    const Sequence sequence(top.op, index, task.head * wanted.sharers, false);
    const int first_bin = kIsPacked ? top.first_bin(sequence) : 0;
    const int tile_warps = kWarps / row_warps, first_tile = part % splits * tile_warps;
    if (first_bin + first_tile * kTileBlocks >= end_of_blocks(sequence, first_row + rows())) return;
    average_queries(sequence, first_row);
    sync_threads();

    const int row = warp_index() % row_warps * kTileRows + lane_index() / 16 * kLaneRows;
    if (first_row + row >= scores.end_row()) return;
    const int end = end_of_blocks(sequence, first_row + row + kLaneRows);
    const int tile = first_tile + warp_index() / row_warps;
    for (int block = first_bin + tile * kTileBlocks + lane_index() % 16 * kRunBlocks; block < end;
         block += splits * tile_warps * kTileBlocks) {
      Four sums[kLaneRows] = {};
      multiply(sums, row, means.at(task.sample * top.op.k.heads + sequence.key_head, 0, block));
      BS_UNROLL
      for (int n = 0; n < kLaneRows; ++n) {
        if (first_row + row + n < scores.end_row())
          store_global(scores.of(wanted, task, first_row + row + n) + block, sums[n]);
      }
    }
  }
};

template <class Kernel>
void launch_means(const TopBlocks& top, const KeyMeans& means, const Stream& stream) {
  const Kernel kernel{top, means};
  launch(kernel,
         {top.op.batch, top.op.k.heads, ceil_div(means.blocks * kernel.pieces(), kernel.kThreads)},
         0, stream);
}

template <class Kernel>
void launch_scores(const TopBlocks& top, const KeyMeans& means, const Scores& scores,
                   const Stream& stream) {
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

}  // namespace

KeyMeans average_keys(const TopBlocks& top, const Stream& stream) {
  const Attention& op = top.op;
  const int size = round_up(op.k.size, 8), blocks = round_up(top.bins(), 8);
  const KeyMeans means{stream.workspace<float>(op.batch * op.k.heads * size * blocks),
                       stream.workspace<uint8_t>(op.batch * blocks),
                       op.k_segments ? stream.workspace<SegmentRange>(op.batch * blocks) : nullptr,
                       size, blocks};
  (top.has_documents ? launch_means<MeanKernel<true>> : launch_means<MeanKernel<false>>)(top, means,
                                                                                         stream);
  return means;
}

void find_scores(const TopBlocks& top, const KeyMeans& means, const Scores& scores,
                 const Stream& stream) {
  (top.op.is_packed() ? launch_scores<ScoreKernel<true>>
                      : launch_scores<ScoreKernel<false>>)(top, means, scores, stream);
}

}  // namespace blocksparse::cuda::top_blocks
