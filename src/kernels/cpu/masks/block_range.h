#pragma once

#include "kernels/common/attention/placement.h"

namespace blocksparse::cpu {

// The blocks of the layout in which an extent has positions.
struct BlockRange {
  int first, end;

  BlockRange(const Extent& extent, int block_size)
      : first(extent.first / block_size),
        end(extent.count == 0 ? first : ceil_div(extent.end(), block_size)) {}
  int count() const { return end - first; }
  bool contains(int64_t block) const { return first <= block && block < end; }
};

}  // namespace blocksparse::cpu
