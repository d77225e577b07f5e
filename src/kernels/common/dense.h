// A tensor [batch, axis.length, heads, size], whose last two axes may also be one.
#pragma once

#include "kernels/common/layout.h"

namespace blocksparse {

struct Dense {
  Elements elements;
  Axis axis;
  int64_t heads, size;

  BS_INLINE int64_t row_stride() const { return heads * size; }
  // In a tensor [batch, axis.length, heads] that has a number for each row of this one.
  BS_INLINE int64_t row(int64_t sample, int64_t head, int64_t position) const {
    return (sample * axis.length + position) * heads + head;
  }
  BS_INLINE int64_t offset(int64_t sample, int64_t head, int64_t position) const {
    return row(sample, head, position) * size;
  }
};

}  // namespace blocksparse
