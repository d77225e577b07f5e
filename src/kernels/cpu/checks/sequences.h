// Checks what a call of the fused op holds in its offsets, bounds, pages and rows of the layout.
#pragma once

#include "kernels/common/attention/attention.h"

namespace blocksparse::cpu {

// Throws at the first fault. Of the tables it checks only what the call reads, since decoding must
// not pay for the rest. Returns how many live blocks the rows of all heads hold.
double check_sequences(const Attention& op);

// The part of that which needs no tables: the offsets, bounds and pages.
void check_places(const Attention& op);

// Throws unless a record of `rows` or `row_groups` has sound entries. Returns their number.
int64_t check_record(const Attention& op, const GroupTable& of_all_heads, const char* name,
                     int64_t head, int64_t record);

}  // namespace blocksparse::cpu
