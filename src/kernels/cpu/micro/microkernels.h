// The contract between the portable loops and the code of one instruction set.
//
// Only plain data crosses it. The files under isa/ are compiled with flags that the processor may
// lack, so they must not share an inline function or a template with any other file.
#pragma once

#include "kernels/common/attention/dropout.h"
#include "kernels/common/attention/scores.h"
#include "kernels/cpu/attention/decode/microkernels.h"
#include "kernels/cpu/selection/microkernels.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {

// A rectangle of a tensor, in any float type.
struct Patch {
  Elements elements;
  int64_t stride, rows, columns;
  // Up to 64 rows may be picked: row r is then the tensor's row numbers[r], if its bit is set in
  // `present`. Any other reads as 0, and is not written.
  const uint32_t* numbers = nullptr;
  uint64_t present = 0;
  bool is_streamed = false;  // stores go past the caches; the rows are then whole cache lines
};

// Float32 working memory, `stride` floats a row. The stride is a whole number of vectors.
struct Tile {
  float* data;
  int64_t stride;
};

// Rows that will soon be read or written. A product prefetches some with each of its register
// tiles, so that the wait for memory hides behind the arithmetic.
struct Lookahead {
  struct Rows {
    const void* first;
    int64_t stride, bytes, count, done;
    const uint32_t* numbers = nullptr;  // [count], unless the rows are adjacent
  };

  static constexpr int kCapacity = 64;
  Rows pending[kCapacity];
  int count = 0;
  int pace = 1;       // rows for each register tile
  int64_t tiles = 0;  // the register tiles that have come by
};

// c (+)= the sum over the terms of a b. The operands, their depth and their strides count words.
struct Product {
  struct Term {
    const float* a;  // [rows, depth], or [depth, rows] if `a_transposed`
    const float* b;  // [depth, columns]
    int64_t depth;
    const void* upcoming = nullptr;  // to prefetch meanwhile; may be any address
  };

  const Term* terms = nullptr;
  int term_count = 1;
  int rows = 0;         // may be rounded up as far as a multiple of 8
  int64_t columns = 0;  // a whole number of vectors
  bool a_transposed = false;
  int64_t a_stride = 0, b_stride = 0;
  // How much of each term's `upcoming` to prefetch: in a burst before each register tile, or as a
  // trickle of bytes for each multiply-add. Bursts stall when they have to come from main memory.
  int upcoming_bytes = 0;
  float trickle = 0;
  Tile c{};
  const uint32_t* c_rows = nullptr;  // picks the rows of `c`; only with `accumulate`
  bool accumulate = false;
  const float* rescale = nullptr;  // a factor for each row of what is accumulated to
  Lookahead* lookahead = nullptr;
};

// The fused op leaves out work in units of this many keys by this many of a tile's query lanes.
constexpr int kUnit = 8;
using Units = uint32_t;  // a bit for each unit of lanes

// panel = keys queriesᵀ, for one or two units of queries.
//
// With the queries in one vector or less, each multiply-add would need a load of its own. So they
// are spread over two vectors: each takes `spread` lanes, which hold neighbours along the depth.
struct NarrowDots {
  struct Keys {
    const float *rows, *upcoming;  // [kUnit, depth], and the same to prefetch
  };

  const Keys* units;
  int unit_count;
  int64_t key_stride, depth;
  Tile queries;  // [depth / spread, lanes * spread], which has no gaps
  int spread;
  Tile panel;
  Lookahead* lookahead;
};

// For each unit of a panel's keys, its sums (+)= its rows of the panel times the queries.
struct NarrowSums {
  struct Keys {
    float* sums;            // [kUnit, columns]
    const float* upcoming;  // the same, to prefetch
    int first, depth;       // in words, the queries that see these keys
    bool accumulate;
  };

  const Keys* units;
  int unit_count;
  int64_t sum_stride, columns;
  Tile panel, queries;
  Lookahead* lookahead;
};

// The live blocks of one query block, which lie side by side in a packed tensor.
struct BlockRow {
  int block_size;  // a whole number of vectors
  int64_t count;
  float scale;
};

// In attention/tolerance/microkernels.h.
struct KeptRun;
struct KeptTotals;
struct ScreenKernels;

struct ScorePanel;
struct RunningSoftmax;

// A way to multiply: in float32, or in pairs of bfloat16 that are neighbours along the depth.
struct Arithmetic {
  // Makes an operand, and fills each row's last vector up with zeros.
  using Load = void (*)(const Patch& from, Tile to);
  using AttendToFullPanel = void (*)(const ScorePanel& panel, const Product& dots,
                                     const float* biases, RunningSoftmax running,
                                     const Product& sums);

  int packing;           // values in a word
  Load load_along;       // for a depth that runs along the rows of `from`
  Load load_across;      // for a depth that runs from row to row
  Load load_transposed;  // as load_along, and then transposed; picks no rows
  void (*multiply)(const Product& product);
  void (*narrow_dots)(const NarrowDots& product);
  void (*narrow_sums)(const NarrowSums& product);
  void (*add_kept_run)(const KeptRun& run, const KeptTotals& totals);
  // Turns dot products into weights, after dropout and relative to the running top, and leaves them
  // in place as load_across would make them. `biases` is null or has the panel's shape, with
  // anything for a hidden score or a lane without a query.
  void (*weigh)(const ScorePanel& panel, float* dots, const float* biases, RunningSoftmax running);
  // Multiplies `dots`, weighs them and multiplies `sums`, for 64 queries that see all keys and have
  // no dropout. Each product has a term for each run. Null if the instruction set lacks the
  // registers.
  AttendToFullPanel attend_to_full_panel;

  BS_INLINE int64_t words(int64_t depth) const { return packing == 1 ? depth : (depth + 1) / 2; }
};

// Adjacent keys of one block, in whole units.
struct KeyRun {
  int first_key, keys;
  Units seeing;      // those with a query that sees one of the keys; the others have no scores
  Units masked = 0;  // those for which `visible` decides, if their vector has one of `seeing`
  const uint32_t* visible = nullptr;  // [lanes], with a bit for each key from `first_bit` on
  int first_bit = 0;
};

// The fused op's scores of some runs of keys, for a tile of queries: [keys, width].
struct ScorePanel {
  const KeyRun* runs = nullptr;
  int run_count = 0, keys = 0;
  Units seeing = 0;                    // of all runs together
  int width = 0;                       // lanes, in whole vectors and units
  const int32_t* positions = nullptr;  // [width]; in a reordered layout, the queries' tokens
  // In a reordered layout, the token of each of its key positions: anything for a hidden key.
  const uint32_t* key_tokens = nullptr;
  ScoreRule rule;
  Dropout dropout;
  // Keeps all weights, but rounds them as with `dropout`, which matters at huge scores.
  bool skips_dropout = false;
};

// For each query: its largest score so far, the sum of its weights relative to that, and the factor
// by which the last panel shrank the earlier weights.
struct RunningSoftmax {
  float *top, *sum, *rescale;
};

// What the backward kernel knows of a panel. All arrays have the panel's shape, except the last
// two, which have a number for each lane.
struct BackwardScores {
  float* weights;       // come as dot products, and leave as weights after dropout
  float* d_scores;      // come as the gradients of those, and leave as the scores'
  float* d_capped;      // null, or gets the gradients of the scores after the soft cap
  const float* biases;  // null if there are none
  const float *lse_bits, *means;
};

// The dense bias plus an entry of relative_bias. Where the former hides the score, as `with_bias`
// judges it, the entry does not matter.
template <class Real>
BS_INLINE Real with_entry(Real dense, Real entry) {
  return dense * kLog2E == -kInfinity ? dense : dense + entry;
}

// Sums by a query's position minus a key's. A term below `least` or above `most` lands anywhere
// between that end and kMargin past it, and so counts for the end.
struct LagSums {
  static constexpr int kMargin = 32;

  double* at_least;
  int least, most;
};

struct Microkernels {
  int lanes;
  Arithmetic floats;
  Arithmetic bfloat16;  // the same as `floats` where there is no instruction for it

  BS_INLINE const Arithmetic& arithmetic_for(DType dtype) const {
    return dtype == DType::kBFloat16 ? bfloat16 : floats;
  }

  // Rounds to the nearest value of the patch's type, ties to even. `factors`, if not null, has one
  // for each row; a factor of 0 gives zeros whatever the row holds.
  void (*store)(Tile from, const Patch& to, const float* factors);
  // Transposes the rows `numbers` of `from`, word for word, and also copies them unless `copy` has
  // no data. Both sizes are whole vectors.
  void (*gather_transposed)(Tile from, const uint32_t* numbers, int rows, int64_t words, Tile to,
                            Tile copy);
  // The dot product of each row of `a` with that of `b`, which picks none.
  void (*row_dots)(const Patch& a, const Patch& b, float* dots);
  // Row r of `to` becomes a[r] * of_a[r] + b[r] * of_b[r], or the first term if `b` has no data.
  // The patches differ in their memory alone, and pick no rows.
  void (*weighted_sum)(const Patch& a, const float* of_a, const Patch& b, const float* of_b,
                       const Patch& to);
  // `Shares::of` for `count` rows.
  void (*shares)(const float* lse_a, const float* lse_b, int64_t count, float* of_a, float* of_b,
                 float* lse);

  // visible[n] is null if block n hides nothing, else it has a word for each query. `strip` is room
  // for kStripRows * count * block_size floats.
  void (*softmax)(const BlockRow& row, const uint64_t* const* visible, Elements x, Elements y,
                  float* strip);
  void (*softmax_grad)(const BlockRow& row, Elements dy, Elements y, Elements dx);

  void (*weigh_backward)(const ScorePanel& panel, BackwardScores scores);

  // Looks up each score in one head's relative_bias, and writes or adds that to `biases`.
  void (*look_up_relative)(const ScorePanel& panel, RelativeBias relative, float* biases,
                           bool accumulate);
  // Both take a term for each score, which is 0 if that is hidden or its lane has no query.
  void (*sum_by_lag)(const ScorePanel& panel, const float* terms, LagSums sums);
  double (*sum_times_distance)(const ScorePanel& panel, const float* terms);

  DecodingKernels decoding;
  const ScreenKernels* screen;
  ChoosingKernels choosing;
};

extern const Microkernels kGeneric, kAvx2, kAvx512, kAvx512Bf16, kNeon;

}  // namespace blocksparse::cpu
