// A tile's queries, or their output gradients, as the right operand of dot products with keys.
#pragma once

#include <cstring>

#include "kernels/cpu/attention/tiled/query_operand.h"

namespace blocksparse::cpu {

// Each query is a column, or in a narrow tile several adjacent ones; see NarrowDots.
class QueryColumns {
 public:
  QueryColumns(const Attention& op, const Dense& source, const Microkernels& kernels,
               Executor& executor)
      : kernels_(kernels),
        words_(round_up(kernels.arithmetic_for(op.q.elements.dtype).words(source.size),
                        kernels.lanes)),
        tile_{executor.scratch<float>(words_ * round_up(most_lanes(op), kernels.lanes)), 0} {}

  // `rows` has the tile's queries in the form kAlong.
  void load(const QueryTile& tile, Tile rows) {
    const int count = round_up(tile.lane_count, kUnit);
    spread_ = tile.is_narrow() && count > 0 ? std::max(1, 2 * kernels_.lanes / count) : 1;
    tile_.stride = round_up(count * spread_, kernels_.lanes);
    if (spread_ > 1) return spread_ == 2 ? spread_out<2>(rows) : spread_out<4>(rows);
    // Transposing moves whole words, whatever they hold.
    kernels_.floats.load_transposed({{rows.data, DType::kFloat32}, rows.stride, count, words_},
                                    tile_);
  }

  Tile tile() const { return tile_; }
  int spread() const { return spread_; }

 private:
  template <int kSpread>
  void spread_out(Tile from) const {
    const int64_t words = words_, width = tile_.stride;
    float* to = tile_.data;
    for (int64_t word = 0; word < words; word += kSpread) {
      for (int64_t first = 0; first < width / kSpread; first += kUnit) {
        _Pragma("GCC unroll 8") for (int r = 0; r < kUnit; ++r, to += kSpread)
            std::memcpy(to, from.data + (first + r) * from.stride + word, kSpread * sizeof(float));
      }
    }
  }

  const Microkernels& kernels_;
  int spread_ = 1;
  int64_t words_;  // of a query, in whole vectors
  Tile tile_;
};

}  // namespace blocksparse::cpu
