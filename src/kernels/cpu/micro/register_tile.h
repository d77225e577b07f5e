// A part of a matrix product that stays in registers while it is summed.
#pragma once

#ifdef __AVX512F__
#include <immintrin.h>
#endif

#include "kernels/cpu/micro/vector.h"

namespace blocksparse::cpu {
namespace {

struct FusedMultiply {
  static BS_INLINE Floats add(Floats sum, Floats a, Floats b) { return sum + a * b; }
};

// The kCount words at `from`, repeated through a vector.
template <int kCount>
BS_INLINE Floats repeated(const float* from) {
  using Word = std::conditional_t<kCount == 1, uint32_t, uint64_t>;
  typedef Word Vector __attribute__((vector_size(BS_VECTOR_BYTES)));
  static_assert(sizeof(Word) == kCount * sizeof(float));
  return bit_cast<Floats>(Vector{} + read<Word>(from));
}

#ifdef __AVX512F__
template <>
BS_INLINE Floats repeated<4>(const float* from) {
  return _mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(from));
}
#endif

template <int kRowCount, int kVectorCount>
struct RegisterTile {
  static constexpr int kRows = kRowCount, kVectors = kVectorCount;

  Floats sums[kRows][kVectors] = {};

  // sums += a b. Element (r, k) of `a` is a[r * a_row + k * a_step], and is broadcast from there.
  // It has kWords words. Calls meanwhile() for each k.
  template <class Step, int kWords = 1, class Meanwhile>
  BS_INLINE void add_product(const float* a, int64_t a_row, int64_t a_step, const float* b,
                             int64_t b_stride, int64_t depth, Meanwhile meanwhile) {
    // Unrolled by hand, the steps get reordered by GCC, which then runs out of registers.
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; ++k, a += a_step, b += b_stride) {
      meanwhile();
      Floats row[kVectors];
      BS_UNROLL
      for (int v = 0; v < kVectors; ++v) row[v] = load(b + v * kLanes);
      BS_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats factor = repeated<kWords>(a + r * a_row);
        BS_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = Step::add(sums[r][v], factor, row[v]);
      }
    }
  }

  // Calls visit(row, column, sum) for each vector.
  template <class Visit>
  BS_INLINE void for_each(Visit visit) const {
    BS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      BS_UNROLL
      for (int v = 0; v < kVectors; ++v) visit(r, v * kLanes, sums[r][v]);
    }
  }
};

// The most rows, 4 or 8, that leave registers for one row of b and one broadcast.
template <int kVectors>
using TileOfWidth = RegisterTile<9 * kVectors + 1 <= kRegisters ? 8 : 4, kVectors>;

constexpr int kMaxVectors = kRegisters >= 32 ? 4 : 3;

// Cuts `columns`, a whole number of vectors, into bands as wide as a register tile, and calls
// visit(empty tile, first column) for each.
template <class Visit>
BS_INLINE void for_each_band(int64_t columns, Visit visit) {
  for (int64_t column = 0; column < columns;) {
    const int64_t left = (columns - column) / kLanes;
    // A tile one vector wide needs a load for every multiply, so none is left over by choice.
    const int width = left == kMaxVectors + 1 ? kMaxVectors - 1 : clamp(left, 1, kMaxVectors);
    if (width == kMaxVectors) {
      visit(TileOfWidth<kMaxVectors>{}, column);
    } else if (width == 3) {
      visit(TileOfWidth<3>{}, column);
    } else if (width == 2) {
      visit(TileOfWidth<2>{}, column);
    } else {
      visit(TileOfWidth<1>{}, column);
    }
    column += width * kLanes;
  }
}

}  // namespace
}  // namespace blocksparse::cpu
