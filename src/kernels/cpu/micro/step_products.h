// The products of decoding for very few queries. Those would not fill the lanes, so a head's
// columns lie there, and the cache is read in place.
#pragma once

#include "kernels/cpu/attention/decode/microkernels.h"
#include "kernels/cpu/micro/vector.h"

namespace blocksparse::cpu {
namespace {

// 2 * kLanes adjacent columns. For bfloat16 these are the even and the odd ones, which take one
// instruction each.
struct Unpacked {
  Floats first, second;
};
constexpr int kUnpackedColumns = 2 * kLanes;

template <class T>
BS_INLINE Unpacked unpack(const T* from) {
  return {load(from), load(from + kLanes)};
}
BS_INLINE Unpacked unpack(const BFloat16* from) {
  const Words pairs = read<Words>(from);
  return {bit_cast<Floats>(pairs << 16), bit_cast<Floats>(pairs & 0xffff0000)};
}

// Within each stretch of kStretch lanes: the even (kOdd = 0) or odd runs of kRun lanes of `a`, and
// then those of `b`.
template <int kOdd, int kRun, int kStretch, int... kLane>
BS_INLINE Floats unzip(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  constexpr int kHalf = kStretch / 2;
  return shuffle<(kLane % kStretch / kHalf * kLanes + kLane / kStretch * kStretch +
                  (kLane % kHalf / kRun * 2 + kOdd) * kRun + kLane % kRun)...>(a, b);
}

template <bool kToNatural>
void reorder_columns(DType dtype, float* data, int64_t size) {
  if (dtype != DType::kBFloat16) return;
  for (float* at = data; at < data + size; at += kUnpackedColumns) {
    const Floats a = load(at), b = load(at + kLanes);
    store(at, kToNatural ? zip<0>(a, b, Lanes{}) : unzip<0, 1, kLanes>(a, b, Lanes{}));
    store(at + kLanes, kToNatural ? zip<1>(a, b, Lanes{}) : unzip<1, 1, kLanes>(a, b, Lanes{}));
  }
}

// Lane i combines the lanes of x[i], for kCount = kLanes. It first does so within 128 bits, where
// shuffles are cheap.
template <int kCount = kLanes, class Combine>
BS_INLINE Floats across_each(const Floats* x, Combine combine) {
  if constexpr (kCount == 1) {
    return *x;
  } else {
    constexpr int kRun = kCount <= 4 ? 1 : 4, kStretch = kCount <= 4 ? 4 : kLanes;
    const Floats a = across_each<kCount / 2>(x, combine);
    const Floats b = across_each<kCount / 2>(x + kCount / 2, combine);
    return combine(unzip<0, kRun, kStretch>(a, b, Lanes{}),
                   unzip<1, kRun, kStretch>(a, b, Lanes{}));
  }
}

BS_INLINE Floats lane_totals(const Floats* x) {
  return across_each(x, [](Floats a, Floats b) { return a + b; });
}

// Covers `first` to `end` with visit(start, width), by constant widths that halve from kWidth.
template <int kWidth, class Visit>
BS_INLINE void in_halving_pieces(int64_t first, int64_t end, Visit visit) {
  for (; first + kWidth <= end; first += kWidth)
    visit(first, std::integral_constant<int, kWidth>{});
  if constexpr (kWidth > 1) in_halving_pieces<kWidth / 2>(first, end, visit);
}

constexpr int kTileQueries = 4, kTileSums = kRegisters / 2;

template <class T>
BS_INLINE const T* row_in(RowList list, int64_t n) {
  return reinterpret_cast<const T*>(list.starts[n] + list.shift);
}

template <int kQueries, class T>
void dots_of_tile(const CacheStep& step, const float* queries, float* dots) {
  constexpr int kKeys = kTileSums / kQueries < 4 ? kTileSums / kQueries : 4;
  const int64_t columns = step.columns;
  Floats by_lane[kQueries][kStepKeys];
  for (int key = 0; key < kStepKeys; key += kKeys) {
    const T* rows[kKeys];
    const char* upcoming[kKeys];
    BS_UNROLL
    for (int n = 0; n < kKeys; ++n) {
      rows[n] = row_in<T>(step.rows, key + n);
      upcoming[n] = step.upcoming[key + n];
    }
    Floats sums[kQueries][kKeys] = {};
    for (int64_t c = 0; c < columns; c += kUnpackedColumns) {
      Unpacked keys[kKeys];
      BS_UNROLL
      for (int n = 0; n < kKeys; ++n) {
        keys[n] = unpack(rows[n] + c);
        BS_UNROLL
        for (size_t at = 0; at < kUnpackedColumns * sizeof(T); at += kCacheLine) {
          prefetch<Cache::kL1>(upcoming[n], c * sizeof(T) + at);
        }
      }
      BS_UNROLL
      for (const int half : {0, 1}) {
        BS_UNROLL
        for (int r = 0; r < kQueries; ++r) {
          const Floats query = in_register(load(queries + r * columns + c + half * kLanes));
          BS_UNROLL
          for (int n = 0; n < kKeys; ++n)
            sums[r][n] += query * (half ? keys[n].second : keys[n].first);
        }
      }
    }
    BS_UNROLL
    for (int r = 0; r < kQueries; ++r) {
      BS_UNROLL
      for (int n = 0; n < kKeys; ++n) by_lane[r][key + n] = sums[r][n];
    }
  }
  for (int r = 0; r < kQueries; ++r) {
    for (int key = 0; key < kStepKeys; key += kLanes) {
      store(dots + r * kSpanKeys + key, lane_totals(by_lane[r] + key));
    }
  }
}

// From `column` on, kPieces * kUnpackedColumns at a time, and then what is left by halves. A step
// is summed apart, so that a long row loses fewer bits.
template <int kQueries, class T, int kPieces = kTileSums / kQueries / 2>
void add_values_of_tile(const CacheStep& step, const float* weights, float* totals,
                        int64_t column = 0) {
  constexpr int kWidth = kPieces * kUnpackedColumns, kBytes = kWidth * sizeof(T);
  const RowList rows = step.rows;
  const int64_t count = step.count, columns = step.columns;
  const char* const* upcoming = step.upcoming;
  for (; column + kWidth <= columns; column += kWidth) {
    Unpacked sums[kQueries][kPieces] = {};
    const RowList pieces{rows.starts, rows.shift + column * int{sizeof(T)}};
    for (int64_t n = 0; n < count; ++n) {
      BS_UNROLL
      for (int at = 0; at < kBytes; at += kCacheLine) {
        prefetch<Cache::kL1>(upcoming[n], column * sizeof(T) + at);
      }
      BS_UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        const Unpacked value = unpack(row_in<T>(pieces, n) + piece * kUnpackedColumns);
        BS_UNROLL
        for (int r = 0; r < kQueries; ++r) {
          sums[r][piece].first += value.first * weights[r * kSpanKeys + n];
          sums[r][piece].second += value.second * weights[r * kSpanKeys + n];
        }
      }
    }
    BS_UNROLL
    for (int r = 0; r < kQueries; ++r) {
      BS_UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        float* at = totals + r * columns + column + piece * kUnpackedColumns;
        store(at, load(at) + sums[r][piece].first);
        store(at + kLanes, load(at + kLanes) + sums[r][piece].second);
      }
    }
  }
  if constexpr (kPieces > 1) {
    if (column < columns)
      add_values_of_tile<kQueries, T, kPieces / 2>(step, weights, totals, column);
  }
}

// Calls visit(first query, constant number of queries, an element of the step's type).
template <class Visit>
BS_INLINE void for_each_query_tile(const CacheStep& step, int count, Visit visit) {
  with_type({nullptr, step.dtype}, [&](auto* type) {
    in_halving_pieces<kTileQueries>(0, count, [&](int64_t first, auto queries) {
      visit(first, queries, std::remove_pointer_t<decltype(type)>{});
    });
  });
}

void step_dots(const CacheStep& keys, const float* queries, int count, float* dots) {
  for_each_query_tile(keys, count, [&](int64_t first, auto tile, auto element) {
    dots_of_tile<decltype(tile)::value, decltype(element)>(keys, queries + first * keys.columns,
                                                           dots + first * kSpanKeys);
  });
}

void add_step_values(const CacheStep& values, const float* weights, int count, float* sums) {
  for_each_query_tile(values, count, [&](int64_t first, auto tile, auto element) {
    add_values_of_tile<decltype(tile)::value, decltype(element)>(
        values, weights + first * kSpanKeys, sums + first * values.columns);
  });
}

}  // namespace
}  // namespace blocksparse::cpu
