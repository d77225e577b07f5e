// One worker's float32 copies of blocks of a dense tensor.
//
// The rows of a head lie heads * size apart, often a power of two, and so compete for a few cache
// sets when they are read in place. A copy is contiguous, converted, and transposed if need be.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/common/chain.h"
#include "kernels/cpu/executor.h"
#include "kernels/cpu/microkernels.h"

namespace blocksparse::cpu {

// The stride of a tile. Long rows get one more cache line, which spreads a column over the sets.
inline int64_t tile_stride(int64_t columns, int lanes) {
  const int64_t whole = round_up(columns, lanes);
  return whole % 128 == 0 ? whole + 16 : whole;
}

inline Patch block_patch(const Dense& dense, int64_t sample, int64_t head, int64_t block) {
  return {dense.elements + dense.offset(sample, head, block * dense.axis.block_size),
          dense.row_stride(), dense.axis.extent(block), dense.size};
}

class TileCache {
 public:
  static constexpr int64_t kOneTile = 0, kManyTiles = 4 << 20;  // budgets, in bytes

  TileCache(const Dense& source, bool transposed, int64_t budget, const Microkernels& kernels,
            Executor& executor)
      : source_(source),
        load_(transposed ? kernels.load_transposed : kernels.load),
        stride_(tile_stride(transposed ? source.axis.block_size : source.size, kernels.lanes)),
        area_(stride_ * (transposed ? source.size : source.axis.block_size)),
        held_(clamp(budget / (4 * area_), 1, source.axis.blocks), -1),
        tiles_(executor.scratch<float>(slots() * area_)) {}

  int64_t stride() const { return stride_; }
  // Tiles of one head whose blocks are less than this far apart never displace each other.
  int64_t slots() const { return held_.size(); }

  // Positions past the tensor's length hold anything.
  const float* tile(int64_t sample, int64_t head, uint32_t block) {
    const uint32_t slot = block % static_cast<uint32_t>(slots());
    const int64_t identity = (sample * source_.heads + head) * source_.axis.blocks + block;
    float* tile = tiles_ + slot * area_;
    if (held_[slot] != identity) load_(block_patch(source_, sample, head, block), {tile, stride_});
    held_[slot] = identity;
    return tile;
  }

 private:
  const Dense& source_;
  decltype(Microkernels::load) load_;
  int64_t stride_, area_;
  std::vector<int64_t> held_;
  float* tiles_;
};

}  // namespace blocksparse::cpu
