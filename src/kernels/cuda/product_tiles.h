// The shared memory of the three matmuls.
//
// Each computes the transpose of its result, with the thread block's own layout block along the
// tensor cores' narrow axis, which is 8 wide. Live blocks are gathered along another, 64 at a time.
// So small blocks fill whole instructions, and one kernel serves every block size.
#pragma once

#include "kernels/common/chain.h"
#include "kernels/cuda/dense.h"
#include "kernels/cuda/fragment.h"

namespace blocksparse::cuda {

constexpr int kPanel = 64;  // gathered positions, or columns of a head, in one step

template <class T>
struct ProductTiles {
  static constexpr int kThreads = 32 * kPanel / 16, kResident = sizeof(T) == 2 ? 3 : 2;
  using Operand = Tile<T, kPanel>;
  using Result = Tile<float, kPanel>;

  int block_size;

  // A fragment has 16 rows; at block size 8 it ignores the second half.
  BS_INLINE int stage_bytes() const {
    return (kPanel + (block_size < 16 ? 16 : block_size)) * Operand::kRowBytes;
  }
  BS_INLINE int bytes() const { return 2 * stage_bytes() + block_size * Result::kRowBytes; }

  // [kPanel, kPanel] of the dense tensor whose rows are gathered.
  BS_DEVICE Operand gathered(int stage) const { return {stage * stage_bytes()}; }
  // [block_size, kPanel] of the other operand.
  BS_DEVICE Operand own(int stage) const {
    return {stage * stage_bytes() + kPanel * Operand::kRowBytes};
  }

  // Transposes the warps' sums, and writes value(row, column, sum) to locate(row, column).
  template <class Value, class Locate>
  BS_DEVICE void write(Sums<kPanel>& sums, Elements target, Value value, Locate locate) const {
    const Result result{2 * stage_bytes()};
    sums.for_each(block_size, [&](int row, int column, float sum) {
      row += 16 * warp_index();
      store_shared(result.offset(column, row), value(column, row, sum));
    });
    sync_threads();
    drain<kThreads>(result, block_size, target, locate);
  }
};

}  // namespace blocksparse::cuda
