// Key blocks that are chosen at run time, in place of a layout. A call with neither selects all.
//
// A row of ids serves one row of q, or a block of them. So the kernels count the queries' positions
// by their rows, and the keys' from a multiple of 64 near their first; Placement has the shifts.
#pragma once

#include "kernels/common/core/types.h"

namespace blocksparse {

struct Selection {
  bool is_given, is_causal, is_per_query;
  bool is_all;  // it has every block, and no ids
  // [samples, rows, heads, count], in any order. One that names no block of keys is ignored.
  const uint32_t* ids;
  int64_t samples, rows, heads, count;
  int queries_per_row;
  int64_t sharers;  // adjacent query heads that have the same ids
  // For the CPU's tables under per_query. By mask id, a bit for each query that chose the block.
  const uint64_t* choosers;

  BS_INLINE int64_t index(int64_t sample, int64_t row, int64_t own_head) const {
    return (((samples == 1 ? 0 : sample) * rows + row) * heads + own_head) * count;
  }
};

}  // namespace blocksparse
