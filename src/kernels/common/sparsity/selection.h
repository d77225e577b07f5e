// Key blocks that are chosen at run time, in place of a layout.
//
// A row of ids serves one row of q, or a block of them. So the kernels count the queries' positions
// by their rows, and the keys' from a multiple of 64 near their first; Placement has the shifts.
#pragma once

#include "kernels/common/core/types.h"

namespace blocksparse {

struct Selection {
  bool is_given, is_causal, is_per_query;
  // [samples, rows, heads, count], in any order. One that names no block of keys is ignored.
  const uint32_t* ids;
  int64_t samples, rows, heads, count;
  int queries_per_row;
  int64_t sharers;        // adjacent query heads that have the same ids
  bool varies_by_sample;  // in its ids, or in where the sequences lie

  BS_INLINE int64_t index(int64_t sample, int64_t row, int64_t own_head) const {
    return (((samples == 1 ? 0 : sample) * rows + row) * heads + own_head) * count;
  }

  // A device makes tables of it, as of a layout whose "heads" have these numbers.
  BS_INLINE int64_t tables(int64_t batch) const { return (varies_by_sample ? batch : 1) * heads; }
  BS_INLINE int64_t table_number(int64_t sample, int64_t query_head) const {
    return (varies_by_sample ? sample : 0) * heads +
           static_cast<uint32_t>(query_head) / static_cast<uint32_t>(sharers);
  }
};

}  // namespace blocksparse
