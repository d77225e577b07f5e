// The checks of offsets, bounds and pages. The CPU kernels run them on every call, and Python on
// the values that it can read, for which a GPU could only answer with NaN.
#pragma once

#include "kernels/common/attention/placement.h"

namespace blocksparse {

struct SideRules {
  bool has_keys;  // and not queries
  bool has_layout;
  bool allows_negative_offsets;
};

// Each throws at the first fault.
void check_side(const Side& side, int64_t sequences, const SideRules& rules);
// For `lengths` that have passed check_side.
void check_pages(const Pages& pages, const int64_t* lengths, int64_t samples);

}  // namespace blocksparse
