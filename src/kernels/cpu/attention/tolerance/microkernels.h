// The part of microkernels.h that serves `tolerance`: the screen, and attention to the kept runs.
#pragma once

#include "kernels/common/sparsity/group_table.h"
#include "kernels/common/sparsity/mask.h"
#include "kernels/cpu/micro/microkernels.h"

namespace blocksparse::cpu {

// A query keeps or drops a run of this many keys as a whole. A run never spans two blocks, so under
// blocks of 8 it has only 8.
constexpr int kRunKeys = 16;

// A score that a bias has taken down to this many bits, as -inf and -10,000 do, counts as hidden
// when a query chooses what to leave out.
constexpr float kMaskedScore = -10000;

// A run's place in the panel that a tile's walk has reached.
struct RunInPanel {
  const ScorePanel* panel;
  int first_key, keys;  // as in KeyRun
  const float* biases;  // null, or those of the whole panel
  int first_row;        // in `biases`, which lack the keys that no query sees
};

// Float32 rows in the unit of bits, each as `step * digits` plus a small error.
struct RoundedQueries {
  // [words, kGroupPositions]. The fine digits are those of what the first ones leave over.
  float *digits, *fine_digits;
  // What a sum of products starts from, to make up for the offset of the keys' digits.
  float start[kGroupPositions], fine_start[kGroupPositions];
  float step[kGroupPositions];
  float size[kGroupPositions], error[kGroupPositions];  // at least |query| and |its error|
};

// Each key is `center_step * the center's digits + step * its own digits` plus a small error.
struct RoundedRun {
  float step, center_step;
  // At least |step * digits| and |error| of each key. NaN if a key or a value is not finite.
  float size, error;
  // The digits follow: a row for each of kRunKeys keys, and one for the center.
};
constexpr int kRoundedRunWords = sizeof(RoundedRun) / sizeof(float);

// For each query, its softmax sum is at least `2^top * sum`.
struct LowerBounds {
  float top[kGroupPositions], sum[kGroupPositions];
  float runs[kGroupPositions];  // that the screen has judged
};

struct ScreenKernels {
  int lanes, packing;  // the latter is the number of digits in a word

  // Of a row of digits.
  BS_INLINE int64_t words(int64_t columns) const { return round_up(columns, lanes) / packing; }

  // Rounds `factor * transposed`, which is [columns in whole vectors, kGroupPositions].
  void (*round_queries)(const float* transposed, int64_t columns, float factor, RoundedQueries& to);
  // Both tiles have `count` rows. It changes the keys, and needs room for one more of them.
  void (*round_run)(Tile keys, Tile values, int count, int64_t key_columns, int64_t value_columns,
                    RoundedRun* to);
  // For the `wanted` lanes, whose queries see the whole run: writes the log2 of an upper bound of
  // its weight, and adds a lower bound to `lower`. Returns the lanes for which that worked; all
  // others get +inf. `rule` is for dot products in bits.
  uint64_t (*judge)(const RoundedQueries& queries, const RoundedRun* keys, int64_t columns,
                    const RunInPanel& run, const ScoreRule& rule, uint64_t wanted, float* upper,
                    LowerBounds& lower);
  // From the `upper` bounds [runs, kGroupPositions], which it overwrites, finds for each run the
  // lanes that drop it. A query drops nothing unless it has `least_runs` that were judged and have
  // some weight, and can drop `least_share` of them.
  void (*choose)(float* upper, int64_t runs, const LowerBounds& lower, float tolerance,
                 float least_runs, float least_share, uint64_t* dropping);
};

extern const ScreenKernels kVnniScreen, kSdotScreen;

// For each lane of a tile: a score, and relative to it the sum of the weights, as a vector of
// partial sums, and the weighted sum of the values.
struct KeptTotals {
  float *top, *weights;
  Tile values;
};

// One run of keys, and the queries of a tile that keep it.
struct KeptRun {
  RunInPanel place;
  uint64_t lanes;
  const uint16_t* visible;       // for each lane, a bit for each key; null if they see all
  Tile queries;                  // a row for each lane
  const float* keys;             // transposed: [depth, kRunKeys]
  Tile values;                   // as Arithmetic::load_across makes them
  int64_t depth, value_columns;  // the first in words, a multiple of 4; the second in whole vectors
  // To prefetch: the keys and the values of the next run, which need not exist.
  const float *upcoming_keys, *upcoming_values;
};

}  // namespace blocksparse::cpu
