// Dense tensors as the source and the target of tiles.
#pragma once

#include "kernels/common/dense.h"
#include "kernels/cuda/tile.h"

namespace blocksparse::cuda {

BS_DEVICE Source source_of(const Dense& dense) {
  return {dense.elements, dense.row_stride(), dense.size};
}

BS_DEVICE Strip strip_of(const Dense& dense, int64_t sample, int64_t head, int position,
                         uint32_t rows, int64_t column) {
  return {dense.offset(sample, head, position) + column, rows,
          static_cast<int>(clamp(dense.size - column, 0, 8))};
}

}  // namespace blocksparse::cuda
