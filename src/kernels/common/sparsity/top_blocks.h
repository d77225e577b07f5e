// The op that chooses the key blocks whose mean is most like the queries'.
#pragma once

#include "kernels/common/attention/packing.h"
#include "kernels/common/attention/sequence.h"

namespace blocksparse {

// Each block of a sample's keys has a *bin* for its mean and its score. Bins count the blocks of
// the shifted positions. Each packed sequence has its own, starting at a multiple of this.
constexpr int kBinAlignment = 4;

struct TopBlocks {
  // Has q, k, and what hides or places them. Its selection has the result's shape, but no ids.
  Attention op;
  uint32_t* ids;  // ascending, and then kSpare
  // Each query chooses within its Document, and the first block of that takes block 0's part.
  bool has_documents;

  BS_INLINE int bins() const {
    return op.is_packed() ? first_bin(op.sequences, op.k_side.rows) : op.keys.blocks;
  }
  BS_INLINE int first_bin(const Sequence& sequence) const {
    return op.is_packed() ? first_bin(sequence.index, -sequence.keys.origin) : 0;
  }
  // `op.sequences` for a bin past the last sequence's.
  BS_INLINE int64_t sequence_of_bin(int64_t sample, int bin) const {
    if (!op.is_packed()) return sample;
    return first_sequence(
        op, [&](int64_t n) { return bin < first_bin(n + 1, op.k_side.bounds[n + 1]); });
  }

 private:
  BS_INLINE int64_t first_bin(int64_t sequence, int64_t first_row) const {
    return (first_row / (kBinAlignment * op.block_size()) + sequence) * kBinAlignment;
  }
};

// What one row of ids chooses from. Blocks are counted by their bins.
class Candidates {
 public:
  Extent queries;  // of the row, without padding
  int first, end;

  BS_INLINE Candidates(const Sequence& sequence, int row, int first_bin = 0)
      : queries(sequence.queries.within(row * sequence.op().selection.queries_per_row,
                                        sequence.op().selection.queries_per_row)) {
    const int size = sequence.op().block_size();
    dropped_ = sequence.k_shift / size - first_bin;
    first = first_bin + sequence.keys.first / size;
    end = queries.count == 0 || sequence.keys.count == 0
              ? first
              : first_bin + (sequence.keys.end() - 1) / size + 1;
    if (!sequence.op().selection.is_causal || queries.count == 0) return;
    first_own_ = (queries.first + sequence.q_shift) / size;
    const int past_own = (queries.end() - 1 + sequence.q_shift) / size + 1 - dropped_;
    if (past_own < end) end = past_own < first ? first : past_own;
  }

  // For the first block of the query's document. Where the keys before it have been dropped, that
  // need not be the document's start.
  BS_INLINE void start_at(int block) {
    if (block > first) start_ = block + dropped_;
  }

  // Whether the block is taken whatever its score.
  BS_INLINE bool comes_first(int block) const {
    const int id = block + dropped_;
    return first_own_ >= 0 && (id == start_ || id >= first_own_);
  }

  // Greater for a better block, and different for each. A NaN beats any number, so that it shows.
  BS_INLINE uint64_t merit(int block, float score) const {
    const int id = block + dropped_;
    score += 0.f;  // -0 ties with 0
    uint32_t bits;
    __builtin_memcpy(&bits, &score, sizeof bits);
    const uint32_t ordered = bits >> 31 ? ~bits : bits | 1u << 31;
    const uint32_t rank = comes_first(block) ? ~0u : score != score ? ~0u - 1 : ordered;
    return uint64_t{rank} << 32 | ~static_cast<uint32_t>(id);
  }
  static BS_INLINE uint32_t id_of(uint64_t merit) { return ~static_cast<uint32_t>(merit); }

 private:
  int dropped_;         // what to add to a bin for its id
  int start_ = 0;       // the id that comes first for every causal query
  int first_own_ = -1;  // the id of the first query's block, if causal
};

// The greatest merits so far, in a heap whose root is the least of them.
class BestBlocks {
 public:
  // `memory` has room for `capacity` entries, `stride` apart.
  BS_INLINE BestBlocks(uint64_t* memory, int64_t stride, int capacity)
      : memory_(memory), stride_(stride), capacity_(capacity) {
    for (int n = 0; n < capacity; ++n) at(n) = kNone;
  }

  BS_INLINE void offer(uint64_t merit) {
    if (merit <= least_) return;
    sink(merit, 0, capacity_);
    least_ = at(0);
  }

  // Writes `count` ids, at least the capacity, and ends the heap's use.
  BS_INLINE void write(uint32_t* ids, int64_t count) {
    for (int n = capacity_ - 1; n >= 0; --n) sink(Candidates::id_of(at(n)), n, capacity_);
    for (int left = capacity_; left > 0; --left) {
      *ids++ = at(0);
      sink(at(left - 1), 0, left - 1);
    }
    for (int64_t n = capacity_; n < count; ++n) *ids++ = kSpare;
  }

 private:
  static constexpr uint64_t kNone = 0;  // whose id is kSpare

  BS_INLINE uint64_t& at(int n) { return memory_[n * stride_]; }

  // Puts `value` in place of an entry whose children are heaps.
  BS_INLINE void sink(uint64_t value, int n, int size) {
    for (int child = 2 * n + 1; child < size; n = child, child = 2 * n + 1) {
      child += child + 1 < size && at(child + 1) < at(child);
      if (at(child) >= value) break;
      at(n) = at(child);
    }
    at(n) = value;
  }

  uint64_t* memory_;
  int64_t stride_;
  int capacity_;
  uint64_t least_ = kNone;
};

}  // namespace blocksparse
