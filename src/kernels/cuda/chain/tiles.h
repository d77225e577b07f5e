// The shared memory of the three matmuls.
//
// Each computes the transpose of its result, with the thread block's own layout block along the
// tensor cores' narrow axis, which is 8 wide. Live blocks are gathered along another, 64 at a time.
// So small blocks fill whole instructions, and one kernel serves every block size.
#pragma once

#include "kernels/common/chain.h"
#include "kernels/cuda/primitives/copies.h"
#include "kernels/cuda/primitives/pipeline.h"
#include "kernels/cuda/primitives/products.h"

namespace blocksparse::cuda {

constexpr int kPanel = 64;  // gathered positions, or columns of a head, in one step

// A matmul is compiled for each block size in the common case, where kPlain holds: dense tensors in
// 16 bits and packed ones in bfloat16, all of which can be copied. In all others, kBlock is 0.
template <class Launch>
void with_block_size(int size, Launch launch) {
  if (size == 8) return launch(std::integral_constant<int, 8>{});
  if (size == 16) return launch(std::integral_constant<int, 16>{});
  if (size == 32) return launch(std::integral_constant<int, 32>{});
  launch(std::integral_constant<int, 64>{});
}

enum class Product { kNT, kNN, kTN };

template <class T, int kBlock, Product kProduct>
struct ProductTiles {
  static constexpr bool kPlain = kBlock != 0;
  static constexpr int kThreads = 32 * kPanel / 16, kResident = sizeof(T) == 2 ? 4 : 2;
  static constexpr int kUnits = kPanel / kUnitRows, kRowBytes = kPanel * sizeof(T);
  using Operand = Tile<kRowBytes>;
  using Result = Tile<kPanel * sizeof(float)>;
  // With a ring of 1 KB, two of the largest thread blocks still fit the 100 KB of sm_86.
  using Steps = Pipeline<kUnits, 4>;
  using Copier = UnitCopier<T, kPanel, kUnits, kThreads>;

  int any_block_size;

  BS_INLINE int block_size() const { return kPlain ? kBlock : any_block_size; }
  // A stage's second tile has a row for each position of the own block; for tn, each gathered one.
  BS_INLINE int stage_bytes() const {
    return (kPanel + (kProduct == Product::kTN ? kPanel : block_size())) * kRowBytes;
  }
  // Only nt writes while the stages are in use.
  BS_INLINE int result_offset() const {
    return Steps::kBytes + (kProduct == Product::kNT ? 2 * stage_bytes() : 0);
  }
  int bytes() const {
    return std::max<int>(Steps::kBytes + 2 * stage_bytes(),
                         result_offset() + block_size() * kPanel * sizeof(float));
  }

  static BS_DEVICE Steps pipeline() { return Steps(0); }
  // [kPanel, kPanel] of the dense tensor whose rows are gathered.
  BS_DEVICE Operand gathered(int stage) const {
    return {shared_address(Steps::kBytes + stage * stage_bytes())};
  }
  BS_DEVICE Operand second(int stage) const { return gathered(stage).from(kPanel); }

  // Which units of the sums' columns the own block has.
  BS_DEVICE auto own_units() const {
    return [size = block_size()](int unit) { return unit == 0 || kUnitRows * unit < size; };
  }

  // The 8 columns of the result that this thread writes. Lanes are in an order that has no bank
  // conflict, and in which a warp writes whole rows.
  static BS_DEVICE int written_unit() { return index_in_quad() + lane_index() / 8 % 2 * 4; }

  // Transposes the warps' sums, and calls write(row of the own block, its Eight in written_unit()).
  template <class Write>
  BS_DEVICE void write(const Sums<kPanel>& sums, Write write) const {
    constexpr int kBytes = sizeof(float);
    const Result result{shared_address(result_offset())};
    const auto cells =
        result.place(2 * index_in_quad(), (16 * warp_index() + quad_index()) * kBytes);
    BS_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      if (!own_units()(unit)) break;
      BS_UNROLL
      for (int i = 0; i < 4; ++i) {
        store_shared(cells.moved(kUnitRows * unit + i % 2, i / 2 * 8 * kBytes),
                     sums[Cell{unit, i / 2, i % 2}]);
      }
    }
    sync_threads();
    const int first_row = thread_index() / 16 * 2 + quad_index() % 2;
    const auto eights = result.place(first_row, 8 * written_unit() * kBytes);
    BS_UNROLL_BY(kPlain ? 4 : 1)
    for (int rows = 0; rows < block_size(); rows += kThreads / kUnits) {
      if (block_size() == 8 && first_row >= 8) break;
      const int distance = rows * kPanel * kBytes;
      write(first_row + rows,
            decode_floats(load_shared<uint4>(eights.moved(0, 0) + distance),
                          load_shared<uint4>(eights.moved(0, kChunkBytes) + distance)));
    }
  }
};

}  // namespace blocksparse::cuda
