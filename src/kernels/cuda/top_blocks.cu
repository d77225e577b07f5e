// Chooses blocks: one kernel takes the means of the key blocks, and another ranks them for each
// row.
#include "kernels/cuda/attention.h"
#include "kernels/cuda/lanes.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/piece.h"

namespace blocksparse::cuda {
namespace {

// Blocks are scored eight at a time, so those lie side by side.
struct KeyMeans {
  float* values;      // [batch, kv_heads, eights of blocks, d, 8]
  uint8_t* has_keys;  // [batch, blocks]
  int blocks;         // a multiple of 8

  BS_DEVICE float* at(const Sequence& sequence, int block, int column) const {
    const Dense& k = sequence.op().k;
    const int64_t eight = ((sequence.sample * k.heads + sequence.key_head) * blocks + block) / 8;
    return values + (eight * k.size + column) * 8 + block % 8;
  }
};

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

  BS_INLINE int pieces() const { return ceil_div(op.k.size, 8); }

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
    for (int n = 0; n < 8; ++n) {
      if (column + n < op.k.size)
        store_global(means.at(sequence, block, column + n), count == 0 ? 0.f : sum.at[n] / count);
    }
    if (task.head == 0 && column == 0)
      store_global<uint8_t>(means.has_keys + task.sample * means.blocks + block, count > 0);
  }
};

// A thread takes one row of ids, so that a warp's lanes read the same means.
struct RankKernel {
  static constexpr int kThreads = 64, kResident = 4;

  TopBlocks top;
  KeyMeans means;
  uint64_t* heaps;  // [batch, heads, capacity, rows]
  int capacity;

  static BS_DEVICE int query_mean(int column) {
    return shared_address((column * kThreads + thread_index()) * sizeof(float));
  }

  BS_DEVICE void store_query_mean(const Sequence& sequence, Extent queries) const {
    const Attention& op = top.op;
    const float count = static_cast<float>(queries.count) * op.selection.sharers;
    for (int column = 0; column < op.q.size; column += 8) {
      Eight sum{};
      for (int position = queries.first; position < queries.end(); ++position) {
        for (int64_t step = 0; step < op.selection.sharers; ++step)
          add(sum, op.q, sequence.sharer(step).query_rows(op.q).at(queries.row_of(position)),
              column);
      }
      BS_UNROLL
      for (int n = 0; n < 8; ++n) store_shared(query_mean(column + n), sum.at[n] / count);
    }
  }

  BS_DEVICE Eight scores_from(const Sequence& sequence, int block) const {
    float* first = means.at(sequence, block, 0);
    Eight scores{};
    BS_UNROLL_BY(4)
    for (int column = 0; column < static_cast<int>(top.op.k.size); ++column) {
      const Eight keys = load_wide({first + 8 * column, DType::kFloat32});
      const float query = load_shared<float>(query_mean(column));
      BS_UNROLL
      for (int n = 0; n < 8; ++n) scores.at[n] += query * keys.at[n];
    }
    return scores;
  }

  BS_DEVICE void operator()(HeadTask task) const {
    const Selection& wanted = top.op.selection;
    const int row = task.part * kThreads + thread_index();
    if (row >= wanted.rows) return;
    const Sequence sequence(top.op, task.sample, task.head * wanted.sharers, false);
    const Candidates candidates(sequence, row);
    BestBlocks best(heaps + (task.sample * wanted.heads + task.head) * capacity * wanted.rows + row,
                    wanted.rows, capacity);
    if (sequence.fits && candidates.first < candidates.end) {
      store_query_mean(sequence, candidates.queries);
      const uint8_t* has_keys = means.has_keys + task.sample * means.blocks;
      for (int first = candidates.first / 8 * 8; first < candidates.end; first += 8) {
        const Eight scores = scores_from(sequence, first);
        BS_UNROLL
        for (int n = 0; n < 8; ++n) {
          if (first + n < candidates.end && load_global<uint8_t>(has_keys + first + n))
            best.offer(candidates.merit(first + n, scores.at[n]));
        }
      }
    }
    best.write(top.ids + wanted.index(task.sample, row, task.head), wanted.count);
  }
};

}  // namespace

void run(const TopBlocks& top, const Stream& stream) {
  const Attention& op = top.op;
  const Selection& wanted = op.selection;
  require(op.k.size <= 256, "on a GPU the head size must be at most 256, got ", op.k.size);
  const int blocks = round_up(top.key_blocks(), 8);
  const KeyMeans means{stream.workspace<float>(op.batch * op.k.heads * blocks * op.k.size),
                       stream.workspace<uint8_t>(op.batch * blocks), blocks};
  const MeanKernel mean{op, means};
  launch(mean, {op.batch, op.k.heads, ceil_div(blocks * mean.pieces(), mean.kThreads)}, 0, stream);

  const int capacity = std::min<int64_t>(wanted.count, top.key_blocks());
  auto* heaps = stream.workspace<uint64_t>(op.batch * wanted.heads * capacity * wanted.rows);
  launch(RankKernel{top, means, heaps, capacity},
         {op.batch, wanted.heads, ceil_div(wanted.rows, RankKernel::kThreads)},
         round_up(op.q.size, 8) * RankKernel::kThreads * sizeof(float), stream);
}

}  // namespace blocksparse::cuda
