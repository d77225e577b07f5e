// What a thread block works on both forward and backward: one block of keys, and a share of the
// rows that chose it, which it gathers a step at a time.
#pragma once

#include "kernels/cuda/attention/per_query/lists.h"
#include "kernels/cuda/attention/weights.h"
#include "kernels/cuda/primitives/products.h"

namespace blocksparse::cuda::per_query {

// A warp multiplies a *slice* of gathered rows with a *slab* of keys.
constexpr int kSliceRows = 16, kSlabKeys = 16;
using Scores = Sums<16>;

// The position past the last key that causality leaves to a query.
BS_DEVICE int end_of_keys(const Sequence& sequence, int query) {
  if (!sequence.op().selection.is_causal) return sequence.keys.end();
  return query + sequence.q_shift - sequence.k_shift + 1;
}

// Whether a position has a key that key_mask leaves, and that some query may see. What any other
// holds is never read.
BS_DEVICE bool is_open_key(const Sequence& sequence, int position) {
  return position < end_of_keys(sequence, sequence.queries.end() - 1) &&
         sequence.real_keys(position, 1);
}

// The scale and the soft cap, which need no positions.
template <class T>
BS_DEVICE Score<float> score_of(const ScoreRule& rule, float dot) {
  return rule.score<DeviceMath<T>>(dot, 0, 0);
}

// Which share a task of grid_of_shares has.
struct Assignment {
  bool exists, is_later;
  uint32_t number;  // among the later shares, or of its list
  Share share;

  BS_DEVICE Assignment(const Chunk& chunk, const Lists& lists, HeadTask task) {
    const uint32_t later_tasks = Lists::most_later_shares(chunk);
    is_later = task.part < later_tasks;
    number = is_later ? task.part : task.part - later_tasks;
    exists = !is_later || number < load_global<uint32_t>(&lists.counters->later_shares);
    share = is_later && exists ? load_global<Share>(lists.later_shares + number) : Share{number, 0};
  }
};

struct alignas(8) Gathered {
  uint32_t row;  // within its key head; kSpare past the end of the share
  uint32_t term;

  BS_DEVICE bool exists() const { return row != kSpare; }
};

// Shared memory has two stages of kStageBytes, the tiles of k and v, and the share's rows.
template <class Variant, int kStepRows, int kStageBytes>
class Gathering {
 public:
  using T = typename Variant::T;
  using Operand = Tile<Variant::kRowBytes>;
  static constexpr int kThreads = 128, kWarps = kThreads / 32;
  static constexpr int kKeyTileBytes = kMostBlockSize * Variant::kRowBytes;
  static constexpr int kRowsOffset = 2 * kStageBytes + 2 * kKeyTileBytes;
  static constexpr int kBytes = kRowsOffset + kShareRows * sizeof(Gathered);

  const int head;  // the key head, within the chunk
  const Sequence sequence;
  const int first_key;

  BS_DEVICE Gathering(const Attention& op, const Chunk& chunk, const Lists& lists, Share share)
      : head(share.list / op.keys.blocks),
        sequence(chunk.sequence(op, head)),
        first_key(share.list % op.keys.blocks * op.keys.block_size),
        chunk_(chunk),
        first_row_(share.first_row) {
    const List list = load_global<List>(lists.lists + share.list);
    entries_ = lists.entries + list.first_entry;
    rows_ = list.rows - first_row_ < kShareRows ? list.rows - first_row_ : kShareRows;
  }

  static BS_DEVICE Operand stage(int step) { return {shared_address(step % 2 * kStageBytes)}; }
  static BS_DEVICE Operand keys() { return {shared_address(2 * kStageBytes)}; }
  static BS_DEVICE Operand values() { return {shared_address(2 * kStageBytes + kKeyTileBytes)}; }
  static BS_DEVICE Gathered gathered(int step, int row) {
    return load_shared<Gathered>(address_of(step * kStepRows + row));
  }

  BS_DEVICE bool is_empty() const { return rows_ == 0; }
  BS_DEVICE int block_size() const { return sequence.op().keys.block_size; }
  BS_DEVICE int slabs() const { return (block_size() + kSlabKeys - 1) / kSlabKeys; }
  BS_DEVICE int slices(int step) const {
    const int left = rows_ - step * kStepRows;
    return ((left < kStepRows ? left : kStepRows) + kSliceRows - 1) / kSliceRows;
  }

  // Reads the list, and brings the keys and values, with zeros for those that are not open. Returns
  // a bit for each that is. start(step) starts a step's copies into its stage.
  template <class Start>
  BS_DEVICE uint64_t begin(Start start) const {
    const auto open_from = [&](int first) -> uint64_t {
      const int key = first + lane_index();
      return ballot(key < block_size() && is_open_key(sequence, first_key + key));
    };
    const uint64_t open = open_from(0) | open_from(32) << 32;
    const Attention& op = sequence.op();
    for (int key = thread_index() / 4; key < slabs() * kSlabKeys; key += kThreads / 4) {
      const int row = sequence.keys.row_of(first_key + key);
      copy_row(keys(), key, sequence.key_rows(op.k).at(row), open >> key & 1 ? op.k.size : 0);
      copy_row(values(), key, sequence.key_rows(op.v).at(row), open >> key & 1 ? op.v.size : 0);
    }
    read_list();
    sync_threads();
    start(0);
    wait_for_copies();
    sync_threads();
    return open;
  }

  // After `begin`, calls compute(step) for each step. At the end, no thread uses the tiles any
  // more.
  template <class Start, class Compute>
  BS_DEVICE void run(Start start, Compute compute) const {
    BS_NO_UNROLL
    for (int step = 0; step * kStepRows < rows_; ++step) {
      if ((step + 1) * kStepRows < rows_) start(step + 1);
      sync_warp();  // lanes part ways in it
      compute(step);
      // One barrier serves both ways: the next stage has arrived, and this one is no longer read.
      wait_for_copies();
      sync_threads();
    }
  }

  // Calls visit(its place in the step, Gathered) for the rows that this thread's quad copies.
  template <class Visit>
  static BS_DEVICE void for_each_copied_row(int step, Visit visit) {
    BS_UNROLL
    for (int first = 0; first < kStepRows; first += kThreads / 4) {
      const int place = first + opaque(thread_index()) / 4;
      visit(place, gathered(step, place));
    }
  }

  // From a tensor that has a row for each query.
  BS_DEVICE void copy_query(Operand tile, int place, const Dense& dense, Gathered from) const {
    const Elements first = sequence.query_rows(dense).first.plus_bytes(
        chunk_.head_step_of(from.row) * dense.head_bytes);
    const void* row = advance(first.data, chunk_.query_of(from.row), dense.row_bytes);
    copy_row(tile, place, {const_cast<void*>(row), first.dtype}, from.exists() ? dense.size : 0);
  }

 private:
  static BS_DEVICE int address_of(int row) {
    return shared_address(kRowsOffset + row * sizeof(Gathered));
  }

  // A quad copies `size` elements, and fills the rest of the variant's with zeros.
  static BS_DEVICE void copy_row(Operand tile, int row, Elements from, int size) {
    constexpr int kElementBytes = sizeof(T);
    const int own_byte = index_in_quad() * kChunkBytes;
    const auto place = tile.place(row, own_byte);
    BS_UNROLL
    for (int byte = 0; byte < Variant::kSize * kElementBytes; byte += 4 * kChunkBytes) {
      copy_async<kChunkBytes>(place.moved(0, byte), from.plus_bytes(own_byte + byte).data,
                              own_byte + byte < size * kElementBytes);
    }
  }

  // All loads come first, so that they overlap.
  BS_DEVICE void read_list() const {
    constexpr int kPerThread = kShareRows / kThreads;
    const Divisor& sharers = chunk_.sharers;
    uint32_t entries[kPerThread];
    BS_UNROLL
    for (int n = 0; n < kPerThread; ++n) {
      const int row = n * kThreads + thread_index();
      entries[n] =
          row < rows_ ? load_global<uint32_t>(entries_ + sharers.quotient(first_row_ + row)) : 0;
    }
    const uint32_t first_term = head * chunk_.rows() * chunk_.count.value();
    BS_UNROLL
    for (int n = 0; n < kPerThread; ++n) {
      const int row = n * kThreads + thread_index();
      const uint32_t sharer = sharers.remainder(first_row_ + row);
      const uint32_t in_head = chunk_.count.quotient(entries[n]) * sharers.value() + sharer;
      store_shared(address_of(row), Gathered{row < rows_ ? in_head : kSpare,
                                             first_term + entries[n] * sharers.value() + sharer});
    }
  }

  const Chunk& chunk_;
  const uint32_t* entries_;
  uint32_t first_row_;
  int rows_;
};

// 16 rows of a tile as the left factor of products. If kHolds, they are read once.
template <class Variant, bool kHolds>
class LeftRows {
 public:
  using T = typename Variant::T;
  using Operand = Tile<Variant::kRowBytes>;

  BS_DEVICE explicit LeftRows(Operand tile) : tile_(tile) {
    if constexpr (kHolds) {
      BS_UNROLL
      for (int k = 0; k < kSize; k += kDepth<T>) held_[k / kDepth<T>] = load(k);
    }
  }

  // Their dot products with the first 16 rows of `other`.
  BS_DEVICE Scores dots(Operand other) const {
    Scores sums;
    add_product<T, kSize>(
        sums, kSize, AllUnits{},
        [&](int k) {
          if constexpr (kHolds)
            return held_[k / kDepth<T>];
          else
            return load(k);
        },
        [&](int row, int k) { return load_rights<T, Depth::kAlongRows>(other, row, k); });
    return sums;
  }

 private:
  static constexpr int kSize = Variant::kSize;

  BS_DEVICE Left<T> load(int k) const { return load_left<T, Depth::kAlongRows>(tile_, 0, k); }

  Operand tile_;
  Left<T> held_[kHolds ? kSize / kDepth<T> : 1];
};

// sums += weights times the rows of a slab, of which a block of 8 keys has only the first unit.
template <class T, int kColumns, class Operand>
BS_DEVICE void add_weighted_keys(Sums<kColumns>& sums, const Scores& weights, Operand slab,
                                 int block_size) {
  if (block_size >= kSlabKeys)
    return add_weighted_rows<T>(sums, weights, slab, AllUnits{}, kColumns);
  add_weighted_rows<T>(sums, weights, slab, [](int unit) { return unit == 0; }, kColumns);
}

}  // namespace blocksparse::cuda::per_query
