// The tables that the tiled and the decoding kernels walk under a selection, made from its ids.
//
// Each row has room for as many entries as it has ids, so rows are made independently. No element
// mask is stored: an entry that some of its queries have not chosen has its own number among all
// the records for a mask id. BlockMasks applies causality.
#pragma once

#include "kernels/common/attention/sequence.h"
#include "kernels/cpu/runtime/executor.h"

namespace blocksparse::cpu {

// Gives `op` its `rows` and `selection.choosers`, and `row_groups` if wanted and of use. They last
// as long as the executor. `op` need not have been checked.
void make_selection_tables(Attention& op, bool wants_groups, Executor& executor);

}  // namespace blocksparse::cpu
