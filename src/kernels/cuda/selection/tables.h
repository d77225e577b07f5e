// Turns a selection into the tables and masks of a layout, on the device, so that the same kernels
// serve both.
#pragma once

#include "kernels/common/attention/attention.h"
#include "kernels/cuda/run.h"

namespace blocksparse::cuda {

// How the queries are cut into the members of groups. The keys keep their blocks.
struct QueryGroups {
  int per_member;  // the block size; or with a row of ids for each query, 1 or 8
  int members;
};

// Gives `op` its query axis and masks, and one table for both `rows` and `row_groups`.
void add_row_table(Attention& op, QueryGroups groups, const Stream& stream);
// After that.
void add_column_table(Attention& op, const Stream& stream);

}  // namespace blocksparse::cuda
