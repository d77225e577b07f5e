// The part of micro/microkernels.h that serves `top_blocks`.
#pragma once

#include "kernels/common/core/types.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {

struct Patch;
struct Product;
struct Tile;

// The kernels may read and overwrite this many entries after the end of a list of scores, or of
// their numbers. It is whole vectors on every instruction set.
constexpr int kScoreMargin = 64;

// A score *passes* a threshold unless it is less, so a NaN passes any.
struct Cut {
  float threshold;
  int passing;
};

struct ChoosingKernels {
  // Adds the rows of patch n to row n of `sums`, one after the other. There is one patch, or
  // kSummedStreams that differ in their memory alone. They pick no rows.
  void (*add_rows)(const Patch* patches, int count, Tile sums);
  // Divides the sums by `count` into whole vectors of `mean`, and sets them to 0.
  void (*take_mean)(float* sums, int64_t columns, float count, float* mean);

  // Score n belongs to the group n % groups, a multiple of kScoreMargin. Finds the greatest
  // number in each, or -inf.
  void (*group_maxima)(float* scores, int count, int groups, float* maxima);
  // A threshold that at least `least` scores pass. Where scores tie or are not finite, more than
  // `most` may pass it.
  Cut (*cut)(float* scores, int count, int least, int most);
  // Lists the numbers of the scores that pass, in order, and returns how many they are.
  int (*list_passing)(const float* scores, int count, float threshold, uint32_t* numbers);

  // Rounds `factor * row` to 16-bit integers, which must hold it. Both have whole vectors.
  void (*round_to_digits)(const float* row, int64_t columns, float factor, float* digits);
  // As Arithmetic::multiply, for one term whose words are pairs of such digits. Its sums must fit
  // 32 bits. It writes them as floats, and prefetches a `b` at `upcoming`. Null where the
  // instruction set has no such product.
  void (*multiply_digits)(const Product& product);
};

}  // namespace blocksparse::cpu
