// For each key head and key block of a chunk, the choosers of that block: ascending, and each once.
#pragma once

#include "kernels/cuda/attention/per_query/chunks.h"

namespace blocksparse::cuda::per_query {

// Under causality every query chooses the first block. So a thread block takes only a *share* of a
// list, of at most this many rows.
constexpr int kShareRows = 1024;

struct alignas(16) List {
  uint32_t first_entry, rows;
  uint32_t first_later_share, later_shares;  // beyond its first
};

struct alignas(8) Share {
  uint32_t list, first_row;
};

// Where lists and later shares lie depends on the order in which threads ask for room. What they
// hold does not.
struct Lists {
  struct alignas(16) Counters {
    uint32_t entries, later_shares;
    uint32_t coarse_rows;  // 0, and for the backward kernel to set
  };

  Counters* counters;
  List* lists;  // [heads, blocks]
  Share* later_shares;
  // An entry is chooser * count + the block's place among those that the chooser has, ascending.
  uint32_t* entries;
  uint32_t* block_counts;  // [heads, choosers]: how many it has

  static BS_INLINE int64_t most_later_shares(const Chunk& chunk) {
    return int64_t{chunk.heads} * chunk.rows() * chunk.count.value() / kShareRows;
  }
};

// A task for each share that there may be. Later shares come first, since most of them are whole.
inline Grid grid_of_shares(const Attention& op, const Chunk& chunk) {
  return {1, 1, Lists::most_later_shares(chunk) + int64_t{chunk.heads} * op.keys.blocks};
}

class Listing {
 public:
  static Appetite appetite(const Attention& op);

  Listing(const Attention& op, const Chunk& largest, const Stream& stream);

  // They last until the next call.
  Lists make(const Chunk& chunk) const;

 private:
  const Attention& op_;
  const Stream& stream_;
  Lists lists_;
  uint32_t *marks_before_, *blocks_;
};

}  // namespace blocksparse::cuda::per_query
