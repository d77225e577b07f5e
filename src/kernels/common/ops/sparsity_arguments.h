// Checks what says which keys a query sees: a layout's tables and order, or a selection.
#pragma once

#include "kernels/common/attention/attention.h"
#include "kernels/common/ops/op.h"

namespace blocksparse {

// Each completes an `op` that has its tensors and sequences.
void read_layout(const Call& call, Attention& op);
void read_selection(const Call& call, Attention& op);
// For a call that has neither.
void select_all(const Call& call, Attention& op);
// For the op that makes a selection.
void read_wanted_selection(const Call& call, Attention& op);

}  // namespace blocksparse
