// The arithmetic of `top_blocks`: means of rows, thresholds for scores, and products of digits.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "kernels/cpu/micro/patch.h"
#include "kernels/cpu/micro/register_tile.h"
#include "kernels/cpu/selection/microkernels.h"

namespace blocksparse::cpu {
namespace {

// ---- Means

// TUNING: Rows of up to this many bytes are added four at a time, or each would wait for the sums
// that the last one stored. Longer ones go one by one, since memory is fastest when read in order.
constexpr int kShortRowBytes = 512;

template <int kRows, class Rows>
BS_INLINE void add_some_rows(const Rows& rows, int64_t first, float* sums) {
  decltype(rows.take(0)) starts[kRows];
  BS_UNROLL
  for (int r = 0; r < kRows; ++r) starts[r] = rows.take(first + r);
  for_each_vector(rows.columns, [&](int64_t c, auto count) __attribute__((always_inline)) {
    Floats sum = load(sums + c);
    BS_UNROLL
    for (int r = 0; r < kRows; ++r) sum += load_up_to(starts[r] + c, count);
    store(sums + c, sum);
  });
}

void add_rows(const Patch& patch, float* sums) {
  with_rows(patch, [sums](const auto rows) {
    int64_t r = 0;
    if (rows.columns * sizeof *rows.take(0) <= kShortRowBytes) {
      for (; r + 4 <= rows.patch.rows; r += 4) add_some_rows<4>(rows, r, sums);
    }
    for (; r < rows.patch.rows; ++r) add_some_rows<1>(rows, r, sums);
  });
}

void take_mean(float* sums, int64_t columns, float count, float* mean) {
  for (int64_t c = 0; c < columns; c += kLanes) {
    store(mean + c, load(sums + c) / count);
    store(sums + c, Floats{});
  }
}

// ---- Thresholds

constexpr int kVectorsPerWord = kScoresPerWord / kLanes;

BS_INLINE void fill_last_word(float* scores, int count) {
  BS_UNROLL
  for (int v = 0; v < kVectorsPerWord; ++v) store(scores + count + v * kLanes, splat(-kInfinity));
}

// A bit for each of a word's scores.
BS_INLINE uint64_t passing_bits(const float* scores, float threshold) {
  uint64_t failing = 0;
  BS_UNROLL
  for (int v = 0; v < kVectorsPerWord; ++v)
    failing |= uint64_t{bits_of(load(scores + v * kLanes) < threshold)} << v * kLanes;
  return ~failing;
}

void group_maxima(float* scores, int count, int groups, float* maxima) {
  fill_last_word(scores, count);
  for (int group = 0; group < groups; group += kScoresPerWord) {
    Floats highs[kVectorsPerWord];
    BS_UNROLL
    for (int v = 0; v < kVectorsPerWord; ++v) highs[v] = splat(-kInfinity);
    for (int first = group; first < count; first += groups) {
      BS_UNROLL
      for (int v = 0; v < kVectorsPerWord; ++v)
        highs[v] = max(load(scores + first + v * kLanes), highs[v]);
    }
    BS_UNROLL
    for (int v = 0; v < kVectorsPerWord; ++v) store(maxima + group + v * kLanes, highs[v]);
  }
}

// Bisects between the least and the greatest number above -inf.
Cut cut_scores(float* scores, int count, int least, int most) {
  constexpr int kMostHalvings = 24;
  fill_last_word(scores, count);
  Floats highs = splat(-kInfinity), negated_lows = highs;
  for (int first = 0; first < count; first += kLanes) {
    const Floats x = load(scores + first);
    highs = max(x, highs);
    negated_lows = max(x > -kInfinity ? -x : x, negated_lows);
  }
  const float high = largest_lane(highs)[0], low = -largest_lane(negated_lows)[0];
  Cut best{-kInfinity, count};
  float threshold = low / 2 + high / 2, step = high / 4 - low / 4;
  if (!(step < kInfinity)) return best;
  for (int halving = 0; halving < kMostHalvings && step > 0; ++halving, step /= 2) {
    int passing = 0;
    for (int first = 0; first < count; first += kScoresPerWord)
      passing += __builtin_popcountll(passing_bits(scores + first, threshold));
    // No branch could be predicted here.
    const int surplus = passing - least;
    if (static_cast<uint32_t>(surplus) <= static_cast<uint32_t>(most - least))
      return {threshold, passing};
    const Cut both[] = {{threshold, passing}, best};
    best = both[surplus < 0];
    threshold += __builtin_copysignf(step, surplus);
  }
  return best;
}

int list_passing(const float* scores, int count, float threshold, uint32_t* numbers) {
  uint32_t* end = numbers;
  for (int first = 0; first < count; first += kScoresPerWord) {
    uint64_t bits = passing_bits(scores + first, threshold);
    if (count - first < kScoresPerWord) bits &= (uint64_t{1} << (count - first)) - 1;
    uint32_t* next = end;
    end += __builtin_popcountll(bits);
    // Four at a time, whether or not there are as many, so that most words take the same branches.
    do {
      BS_UNROLL
      for (int n = 0; n < 4; ++n, bits &= bits - 1)
        *next++ = first + __builtin_ctzll(bits | uint64_t{1} << 63);
    } while (bits);
  }
  return end - numbers;
}

// ---- Digits

void round_to_digits(const float* row, int64_t columns, float factor, float* digits) {
  constexpr float kRounder = 0x1.8p23f;  // leaves the nearest whole number in the lowest bits
  for (int64_t c = 0; c < columns; c += kLanes) {
    const Words bits = bit_cast<Words>(load(row + c) * factor + kRounder);
    write(digits + c / 2, __builtin_convertvector(bits, HalfWords));
  }
}

#ifdef __AVX2__
// The sums are integers.
struct DigitPairs {
  static BS_INLINE Floats add(Floats sum, Floats a, Floats b) {
#if defined(__AVX512BF16__)
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // that set has VNNI too
    return sum;
#else
#if defined(__AVX512BW__)
    const auto pairs = _mm512_madd_epi16(bit_cast<__m512i>(a), bit_cast<__m512i>(b));
#else
    const auto pairs = _mm256_madd_epi16(bit_cast<__m256i>(a), bit_cast<__m256i>(b));
#endif
    return in_register(bit_cast<Floats>(bit_cast<Words>(sum) + bit_cast<Words>(pairs)));
#endif
  }
};

template <class Sums>
__attribute__((noinline)) void multiply_digit_band(const Product& product, int64_t column) {
  const Product::Term term = *product.terms;
  const int64_t pace = Sums::kRows * Sums::kVectors * sizeof(Floats) / product.rows;
  int64_t fetched = column * term.depth * sizeof(float);
  for (int row = 0; row < product.rows; row += Sums::kRows) {
    Sums sums;
    sums.template add_product<DigitPairs>(term.a + row * product.a_stride, product.a_stride, 1,
                                          term.b + column, product.b_stride, term.depth,
                                          [&] { prefetch(term.upcoming, fetched += pace); });
    const Tile c{product.c.data + row * product.c.stride + column, product.c.stride};
    sums.for_each([c](int r, int at, Floats sum) {
      store(c.data + r * c.stride + at, __builtin_convertvector(bit_cast<Integers>(sum), Floats));
    });
  }
}

void multiply_digit_pairs(const Product& product) {
  for_each_band(product.columns, [&](auto tile, int64_t column) {
    multiply_digit_band<decltype(tile)>(product, column);
  });
}
#else
constexpr std::nullptr_t multiply_digit_pairs = nullptr;
#endif

constexpr ChoosingKernels kChoosing{add_rows,     take_mean,       group_maxima,        cut_scores,
                                    list_passing, round_to_digits, multiply_digit_pairs};

}  // namespace
}  // namespace blocksparse::cpu
