// The products of decoding for many queries of one key head. Both copy a band of the span into the
// L1 cache, the keys transposed, and then multiply any number of queries with it in register tiles.
#pragma once

#include "kernels/cpu/micro/microkernels.h"
#include "kernels/cpu/micro/register_tile.h"
#include "kernels/cpu/micro/step_products.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {
namespace {

// A register tile has up to this many queries, and this many times kUnpackedColumns.
constexpr int kBandQueries = 6, kBandPieces = kRegisters / 16;

// Spreads a span's prefetches evenly over its work, so that memory and arithmetic overlap. The
// work is counted in vectors of the copy: once to make it, and once for each tile of queries.
class Trickle {
 public:
  BS_INLINE Trickle(const CacheSpan& span, int queries, int64_t vectors)
      : next_(span.upcoming),
        bytes_(span.size * (span.dtype == DType::kFloat32 ? 4 : 2)),
        work_(vectors * (ceil_div(queries, kBandQueries) + 1)),
        wait_(work_) {}

  BS_INLINE void advance(int64_t vectors) {
    for (wait_ -= vectors * kSpanKeys; wait_ <= 0; wait_ += work_)
      prefetch_row(*next_++, 0, bytes_);
  }

 private:
  const char* const* next_;
  int64_t bytes_, work_, wait_;
};

// c (+)= a b, where b is the copy of a band.
struct BandProduct {
  const float *a, *b;
  int64_t a_stride, depth;
  Tile c;
  bool accumulate;
};

// For `rows` from `first` on, up to kRows.
template <class Step, int kVectors, int kRows = kBandQueries>
void multiply_rows(const BandProduct& product, int first, int rows, Trickle& trickle) {
  if constexpr (kRows > 1) {
    if (rows < kRows)
      return multiply_rows<Step, kVectors, kRows - 1>(product, first, rows, trickle);
  }
  RegisterTile<kRows, kVectors> tile;
  Trickle own = trickle;  // in registers
  tile.template add_product<Step>(product.a + first * product.a_stride, product.a_stride, 1,
                                  product.b, kVectors * kLanes, product.depth,
                                  [&]() BS_INLINE_LAMBDA { own.advance(kVectors); });
  trickle = own;
  const Tile c{product.c.data + first * product.c.stride, product.c.stride};
  if (product.accumulate) {
    tile.for_each([c](int r, int at, Floats sum) {
      store(c.data + r * c.stride + at, load(c.data + r * c.stride + at) + sum);
    });
  } else {
    tile.for_each([c](int r, int at, Floats sum) { store(c.data + r * c.stride + at, sum); });
  }
}

// In tiles of about the same height, since a low one cannot keep the multipliers busy.
template <class Step, int kVectors>
BS_INLINE void multiply_queries(const BandProduct& product, int queries, Trickle& trickle) {
  const int tiles = ceil_div(queries, kBandQueries), least = queries / tiles;
  for (int tile = 0, first = 0; tile < tiles; ++tile) {
    const int rows = least + (tile < queries - least * tiles);
    multiply_rows<Step, kVectors>(product, first, rows, trickle);
    first += rows;
  }
}

// Calls visit(an element of the type that stands for a word of the copy).
template <int kPacking, class Visit>
BS_INLINE void with_word_type(DType dtype, Visit visit) {
  if constexpr (kPacking == 2) {
    visit(float{});
  } else {
    with_type({nullptr, dtype},
              [&](auto* type) { visit(std::remove_pointer_t<decltype(type)>{}); });
  }
}

// Makes [depth, kVectors * kLanes] of the keys from `first` on.
template <int kVectors, class Word>
void copy_keys(const CacheSpan& keys, int64_t first, int64_t depth, Trickle& trickle) {
  const RowList rows = keys.rows;
  float* const room = keys.room;
  for (int key = 0; key < kVectors * kLanes; key += kLanes) {
    for (int64_t word = 0; word < depth; word += kLanes) {
      trickle.advance(depth - word < kLanes ? depth - word : kLanes);
      Floats square[kLanes];
      BS_UNROLL
      for (int n = 0; n < kLanes; ++n) square[n] = load(row_in<Word>(rows, first + key + n) + word);
      transpose(square);
      BS_UNROLL
      for (int n = 0; n < kLanes; ++n)
        store(room + (word + n) * kVectors * kLanes + key, square[n]);
    }
  }
}

template <class Step, int kPacking>
void span_dots(const CacheSpan& keys, const float* queries, int count, float* dots) {
  const int64_t depth = ceil_div(keys.size, kPacking);
  const int64_t pieces = ceil_div(keys.count, kUnpackedColumns);
  Trickle trickle(keys, count, 2 * pieces * depth);
  in_halving_pieces<kBandPieces>(0, pieces, [&](int64_t piece, auto width) {
    constexpr int kVectors = 2 * decltype(width)::value;
    const int64_t first = piece * kUnpackedColumns;
    with_word_type<kPacking>(keys.dtype, [&](auto word) {
      copy_keys<kVectors, decltype(word)>(keys, first, depth, trickle);
    });
    multiply_queries<Step, kVectors>(
        {queries, keys.room, keys.columns / kPacking, depth, {dots + first, kSpanKeys}, false},
        count, trickle);
  });
}

// Each word gets one column of two rows of bfloat16, in the unpacked order.
BS_INLINE Unpacked pair_rows(Words low, Words high) {
  return {bit_cast<Floats>((low & 0xffff) | high << 16),
          bit_cast<Floats>(low >> 16 | (high & 0xffff0000))};
}

// Makes [words for the keys, kVectors * kLanes] of the columns from `first` on.
template <int kVectors, int kPacking, class T>
void copy_values(const CacheSpan& values, int64_t first, Trickle& shared) {
  const RowList rows{values.rows.starts, values.rows.shift + first * int{sizeof(T)}};
  const int count = values.count;
  float* to = values.room;
  Trickle trickle = shared;  // in registers
  for (int key = 0; key < count; key += kPacking, to += kVectors * kLanes) {
    trickle.advance(kVectors);
    BS_UNROLL
    for (int c = 0; c < kVectors * kLanes; c += kUnpackedColumns) {
      Unpacked piece;
      if constexpr (kPacking == 2) {
        piece = pair_rows(read<Words>(row_in<T>(rows, key) + c),
                          key + 1 < count ? read<Words>(row_in<T>(rows, key + 1) + c) : Words{});
      } else {
        piece = unpack(row_in<T>(rows, key) + c);
      }
      store(to + c, piece.first);
      store(to + c + kLanes, piece.second);
    }
  }
  shared = trickle;
}

template <class Step, int kPacking>
void add_span_values(const CacheSpan& values, const float* weights, float* paired, int count,
                     float* sums) {
  if constexpr (kPacking == 2) {
    auto* rounded = reinterpret_cast<BFloat16*>(paired);
    BS_UNROLL
    for (int at = 0; at < count * kSpanKeys; at += kLanes) store(rounded + at, load(weights + at));
    weights = paired;
  }
  const int64_t depth = ceil_div(values.count, kPacking);
  const int64_t pieces = values.columns / kUnpackedColumns;
  Trickle trickle(values, count, 2 * pieces * depth);
  in_halving_pieces<kBandPieces>(0, pieces, [&](int64_t piece, auto width) {
    constexpr int kVectors = 2 * decltype(width)::value;
    const int64_t first = piece * kUnpackedColumns;
    with_word_type<kPacking>(values.dtype, [&](auto word) {
      using T = std::conditional_t<kPacking == 2, BFloat16, decltype(word)>;
      copy_values<kVectors, kPacking, T>(values, first, trickle);
    });
    multiply_queries<Step, kVectors>(
        {weights, values.room, kSpanKeys / kPacking, depth, {sums + first, values.columns}, true},
        count, trickle);
  });
}

static_assert(kLeastCopyingQueries <= kMostDecodedQueries, "a chunk needs the tiles' order");

constexpr SpanProducts kFloatSpans{1, kLeastCopyingQueries, span_dots<FusedMultiply, 1>,
                                   add_span_values<FusedMultiply, 1>};

// For an instruction set whose Step multiplies pairs of bfloat16.
template <class Step>
constexpr Microkernels decoding_in_pairs(Microkernels kernels) {
  kernels.decoding.bfloat16 = {2, kLeastPairingQueries, span_dots<Step, 2>,
                               add_span_values<Step, 2>};
  return kernels;
}

}  // namespace
}  // namespace blocksparse::cpu
