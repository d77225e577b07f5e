// The tables that the kernels walk: a layout's, a selection's or those of all blocks, narrowed by
// what the mask and the bias hide.
#pragma once

#include "kernels/common/attention/attention.h"
#include "kernels/cpu/runtime/executor.h"

namespace blocksparse::cpu {

// Turns a mask that is the same for all queries and heads into `key_mask`, which needs no tables.
void fold_mask_of_keys(Attention& op, Executor& executor);

// Gives `op` the `rows` and `masks` to walk, and `row_groups` if wanted and of use. They last as
// long as the executor. `op` need not have been checked.
void make_tables(Attention& op, bool wants_groups, Executor& executor);

}  // namespace blocksparse::cpu
