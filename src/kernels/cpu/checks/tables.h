// Checks of whole tables, for the ops whose own work dwarfs them. Each throws at the first fault.
#pragma once

#include "kernels/common/sparsity/mask.h"

namespace blocksparse::cpu {

// nt_lut: each block is spare or lies inside the layout.
void check_coordinates(const Layout& layout);
// nn_lut and tn_lut: spans follow each other, and each line ascends. Rows number the blocks in
// order.
void check_rows(const Layout& layout);
void check_columns(const Layout& layout);
void check_mask_ids(const Layout& layout, const Masks& masks);

}  // namespace blocksparse::cpu
