// A tensor [batch, axis.length, heads, size], whose last two axes may also be one.
#pragma once

#include "kernels/common/sparsity/layout.h"

namespace blocksparse {

// The rows of one head of one sample.
struct Rows {
  Elements first;
  int64_t stride_bytes, size;

  BS_INLINE Elements at(int64_t row) const { return first.plus_bytes(row * stride_bytes); }
  BS_INLINE int64_t stride() const { return stride_bytes >> log2_size_of(first.dtype); }
};

struct Dense {
  Elements elements;
  Axis axis;
  int64_t heads, size;
  int64_t sample_bytes, row_bytes, head_bytes;  // the strides

  // Row-major. Unsigned, since a shape that is only being checked need not fit any memory.
  static Dense contiguous(Elements elements, Axis axis, int64_t heads, int64_t size) {
    const uint64_t head = uint64_t{1} * size * size_of(elements.dtype), row = head * heads;
    const auto stride = [](uint64_t bytes) { return static_cast<int64_t>(bytes); };
    return {elements, axis, heads, size, stride(row * axis.length), stride(row), stride(head)};
  }

  // The same shape, row-major in other memory.
  Dense in(Elements other) const { return contiguous(other, axis, heads, size); }

  BS_INLINE Rows rows(int64_t sample, int64_t head) const {
    return {elements.plus_bytes(sample * sample_bytes + head * head_bytes), row_bytes, size};
  }
};

}  // namespace blocksparse
