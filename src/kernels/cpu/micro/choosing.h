// The arithmetic of `top_blocks`: means of rows, thresholds for scores, and products of digits.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "kernels/cpu/micro/microkernels.h"
#include "kernels/cpu/micro/register_tile.h"
#include "kernels/cpu/selection/microkernels.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {
namespace {

// ---- Means

// Adds kRows rows of each patch, from `first` on.
template <int kPatches, int kRows, class T>
BS_INLINE void add_some_rows(const Patch* patches, int64_t first, Tile sums) {
  const int64_t stride = patches->stride, columns = patches->columns;
  const T* rows[kPatches];
  BS_UNROLL
  for (int n = 0; n < kPatches; ++n) {
    rows[n] = static_cast<const T*>(patches[n].elements.data) + first * stride;
    // The hardware does not follow rows that lie apart.
    for (int r = 0; stride != columns && r < kRows; ++r)
      prefetch_row(rows[n], (r + kRowsAhead) * stride * sizeof(T), columns * sizeof(T));
  }
  const auto add = [&](int64_t c, int64_t count) __attribute__((always_inline)) {
    BS_UNROLL
    for (int n = 0; n < kPatches; ++n) {
      if (stride == columns) {
        BS_UNROLL
        for (size_t at = 0; at < kRows * kLanes * sizeof(T); at += kCacheLine)
          prefetch<Cache::kL1>(rows[n], kRows * c * sizeof(T) + kSummedBytesAhead + at);
      }
      Floats sum = load(sums.data + n * sums.stride + c);
      BS_UNROLL
      for (int r = 0; r < kRows; ++r) sum += load_up_to(rows[n] + r * stride + c, count);
      store(sums.data + n * sums.stride + c, sum);
    }
  };
  int64_t c = 0;
  for (; c + kLanes <= columns; c += kLanes) add(c, kLanes);
  if (c < columns) add(c, columns - c);
}

template <int kPatches, class T>
BS_INLINE void add_rows_of(const Patch* patches, Tile sums) {
  int64_t r = 0;
  for (; r + kSummedRows <= patches->rows; r += kSummedRows)
    add_some_rows<kPatches, kSummedRows, T>(patches, r, sums);
  for (; r < patches->rows; ++r) add_some_rows<kPatches, 1, T>(patches, r, sums);
}

void add_rows(const Patch* patches, int count, Tile sums) {
  with_type(patches->elements, [=](auto* first) {
    using T = std::remove_pointer_t<decltype(first)>;
    count == 1 ? add_rows_of<1, T>(patches, sums) : add_rows_of<kSummedStreams, T>(patches, sums);
  });
}

void take_mean(float* sums, int64_t columns, float count, float* mean) {
  for (int64_t c = 0; c < columns; c += kLanes) {
    store(mean + c, load(sums + c) / count);
    store(sums + c, Floats{});
  }
}

// ---- Thresholds

constexpr int kMarginVectors = kScoreMargin / kLanes;

BS_INLINE void fill_margin(float* scores, int count) {
  BS_UNROLL
  for (int v = 0; v < kMarginVectors; ++v) store(scores + count + v * kLanes, splat(-kInfinity));
}

// A bit for each score of a vector.
BS_INLINE uint32_t passing_bits(const float* scores, float threshold) {
#ifdef __AVX512F__
  return _mm512_cmp_ps_mask(load(scores), splat(threshold), _CMP_NLT_UQ);
#else
  return bits_of(load(scores) < threshold) ^ ((1u << kLanes) - 1);
#endif
}

#ifdef __AVX512F__
// The numbers of the lanes that have a bit, and then anything.
BS_INLINE Words lanes_with(uint32_t bits) {
  const __m512i all = bit_cast<__m512i>(lane_numbers(Lanes{}));
  return bit_cast<Words>(_mm512_mask_compress_epi32(all, bits, all));
}
BS_INLINE int count_of(uint32_t bits) { return __builtin_popcount(bits); }
#else
struct LaneLists {
  uint32_t lanes[1 << kLanes][kLanes] = {};
  uint8_t counts[1 << kLanes] = {};

  constexpr LaneLists() {
    for (int bits = 0; bits < 1 << kLanes; ++bits) {
      for (int lane = 0; lane < kLanes; ++lane) {
        if (bits >> lane & 1) lanes[bits][counts[bits]++] = lane;
      }
    }
  }
};
alignas(kCacheLine) constexpr LaneLists kLaneLists;

BS_INLINE Words lanes_with(uint32_t bits) { return read<Words>(kLaneLists.lanes[bits]); }
BS_INLINE int count_of(uint32_t bits) { return kLaneLists.counts[bits]; }
#endif

void group_maxima(float* scores, int count, int groups, float* maxima) {
  fill_margin(scores, count);
  for (int group = 0; group < groups; group += kScoreMargin) {
    Floats highs[kMarginVectors];
    BS_UNROLL
    for (int v = 0; v < kMarginVectors; ++v) highs[v] = splat(-kInfinity);
    for (int first = group; first < count; first += groups) {
      BS_UNROLL
      for (int v = 0; v < kMarginVectors; ++v)
        highs[v] = max(load(scores + first + v * kLanes), highs[v]);
    }
    BS_UNROLL
    for (int v = 0; v < kMarginVectors; ++v) store(maxima + group + v * kLanes, highs[v]);
  }
}

// Bisects between the least and the greatest number above -inf.
Cut cut_scores(float* scores, int count, int least, int most) {
  constexpr int kMostHalvings = 24;
  fill_margin(scores, count);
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
    for (int first = 0; first < count; first += 2 * kLanes) {
      passing += count_of(passing_bits(scores + first, threshold)) +
                 count_of(passing_bits(scores + first + kLanes, threshold));
    }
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
  Words firsts{};
  const auto list = [&](uint32_t bits) {
    write(end, firsts + lanes_with(bits));
    end += count_of(bits), firsts += kLanes;
  };
  int first = 0;
  _Pragma("GCC unroll 4") for (; first + kLanes <= count; first += kLanes)
      list(passing_bits(scores + first, threshold));
  list(passing_bits(scores + first, threshold) & ((1u << (count - first)) - 1));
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
