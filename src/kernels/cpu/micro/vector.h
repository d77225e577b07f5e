// The vector type over which every microkernel is written.
//
// A file under isa/ defines BS_VECTOR_BYTES and BS_VECTOR_REGISTERS, includes micro/all.h, and
// defines the five functions declared here. All of micro/ has internal linkage.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels/common/core/types.h"
#include "kernels/cpu/runtime/prefetch.h"

#define BS_UNROLL _Pragma("GCC unroll 16")
#define BS_INLINE_LAMBDA __attribute__((always_inline))

namespace blocksparse::cpu {
namespace {

constexpr int kLanes = BS_VECTOR_BYTES / 4;
constexpr int kRegisters = BS_VECTOR_REGISTERS;

using Floats = float __attribute__((vector_size(BS_VECTOR_BYTES)));
using Words = uint32_t __attribute__((vector_size(BS_VECTOR_BYTES)));
using Integers = int32_t __attribute__((vector_size(BS_VECTOR_BYTES)));
using HalfWords = uint16_t __attribute__((vector_size(BS_VECTOR_BYTES / 2)));
using Lanes = std::make_integer_sequence<int, kLanes>;

// Rounding is to nearest, ties to even; NaN stays NaN. Without an intrinsic, g++ 12 widens each
// half of a vector apart.
BS_INLINE Floats from_float16(HalfWords x);
BS_INLINE Floats from_bfloat16(HalfWords x);
BS_INLINE HalfWords to_float16(Floats x);
BS_INLINE HalfWords to_bfloat16(Floats x);
// A bit for each lane of a comparison's result.
BS_INLINE uint32_t bits_of(Integers x);

template <class To, class From>
BS_INLINE To bit_cast(From x) {
  static_assert(sizeof(To) == sizeof(From));
  return reinterpret_cast<To>(x);
}

// x - 0 is x for every x, -0 too, so this compiles to a plain broadcast.
BS_INLINE Floats splat(float x) { return x - Floats{}; }

template <int... kLane>
BS_INLINE Words lane_numbers(std::integer_sequence<int, kLane...>) {
  return Words{kLane...};
}

// With a NaN on either side the result is `b`, on every instruction set.
BS_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
BS_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

// The coefficients start with the constant one.
template <class... Higher>
BS_INLINE Floats polynomial(Floats x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(lowest);
  } else {
    return polynomial(x, higher...) * x + lowest;
  }
}

// Keeps the compiler from loading `x` anew for each use, and from seeing a constant in it: g++ 12
// takes two instructions for the `max` with one.
BS_INLINE Floats in_register(Floats x) {
#ifdef __AVX__
  asm("" : "+v"(x));
#endif
  return x;
}

// `to_bfloat16` for processors with no instruction for it.
BS_INLINE HalfWords round_to_bfloat16(Floats x) {
  const Words bits = bit_cast<Words>(x);
  const Words rounded = bits + 0x7fff + ((bits >> 16) & 1);
  return __builtin_convertvector((x == x ? rounded : bits | 0x400000) >> 16, HalfWords);
}

template <class Vector>
BS_INLINE Vector read(const void* from) {
  Vector x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <class Vector>
BS_INLINE void write(void* to, Vector x) {
  std::memcpy(to, &x, sizeof x);
}

// No load or store needs alignment.
BS_INLINE Floats load(const float* from) { return read<Floats>(from); }
BS_INLINE Floats load(const Float16* from) { return from_float16(read<HalfWords>(from)); }
BS_INLINE Floats load(const BFloat16* from) { return from_bfloat16(read<HalfWords>(from)); }
BS_INLINE void store(float* to, Floats x) { write(to, x); }
BS_INLINE void store(Float16* to, Floats x) { write(to, to_float16(x)); }
BS_INLINE void store(BFloat16* to, Floats x) { write(to, to_bfloat16(x)); }

// Touches at most `count` elements. The other lanes are 0.
template <class T>
BS_INLINE Floats load_up_to(const T* from, int64_t count) {
  if (count >= kLanes) return load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <class T>
BS_INLINE void store_up_to(T* to, Floats x, int64_t count) {
  if (count >= kLanes) return store(to, x);
  T padded[kLanes];
  store(padded, x);
  std::memcpy(to, padded, count * sizeof(T));
}

// Calls visit(first column, count) for each vector of a row. For the whole ones, the compiler sees
// the count.
template <class Visit>
BS_INLINE void for_each_vector(int64_t columns, Visit visit) {
  int64_t c = 0;
  _Pragma("GCC unroll 8") for (; c + kLanes <= columns; c += kLanes)
      visit(c, std::integral_constant<int, kLanes>{});
  if (c < columns) visit(c, columns - c);
}

// Calls `body` with a pointer of the elements' own type.
template <class Body>
BS_INLINE void with_type(Elements elements, Body body) {
  if (elements.dtype == DType::kFloat32) return body(static_cast<float*>(elements.data));
  if (elements.dtype == DType::kBFloat16) return body(static_cast<BFloat16*>(elements.data));
  return body(static_cast<Float16*>(elements.data));
}

// Lane i is lane kIndex[i] of `a` followed by `b`.
template <int... kIndex>
BS_INLINE Floats shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kIndex...);
#else
  return __builtin_shuffle(a, b, Words{kIndex...});
#endif
}

// Interleaves the first (kHalf = 0) or second halves of `a` and `b`.
template <int kHalf, int... kLane>
BS_INLINE Floats zip(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return shuffle<(kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...>(a, b);
}

// As zip, for runs of kRun lanes within each stretch of kStretch.
template <int kHalf, int kRun, int kStretch, int... kLane>
BS_INLINE Floats zip_runs(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLane / kStretch * kStretch + kHalf * kStretch / 2 +
                  kLane % kStretch / (2 * kRun) * kRun + kLane % kRun +
                  kLane / kRun % 2 * kLanes)...>(a, b);
}

// Transposes each square of kStretch rows and lanes, by moving whole runs.
template <int kRun, int kStretch>
BS_INLINE void transpose_runs(Floats (&rows)[kLanes]) {
  BS_UNROLL
  for (int done = kRun; done < kStretch; done *= 2) {
    Floats zipped[kLanes];
    BS_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const int source = i / kStretch * kStretch + i % kStretch / (2 * kRun) * kRun + i % kRun;
      const Floats a = rows[source], b = rows[(source + kStretch / 2) % kLanes];
      zipped[i] = i / kRun % 2 ? zip_runs<1, kRun, kStretch>(a, b, Lanes{})
                               : zip_runs<0, kRun, kStretch>(a, b, Lanes{});
    }
    BS_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

// First within 128 bits, where shuffles are cheap.
BS_INLINE void transpose(Floats (&rows)[kLanes]) {
  transpose_runs<1, 4>(rows);
  if constexpr (kLanes > 4) transpose_runs<4, kLanes>(rows);
}

// Combines all the lanes, and leaves the result in each.
template <class Combine>
BS_INLINE Floats across_lanes(Floats x, Combine combine) {
  BS_UNROLL
  for (int done = 1; done < kLanes; done *= 2) {
    x = combine(zip<0>(x, x, Lanes{}), zip<1>(x, x, Lanes{}));
  }
  return x;
}

BS_INLINE Floats largest_lane(Floats x) {
  return across_lanes(x, [](Floats a, Floats b) { return max(a, b); });
}
BS_INLINE Floats sum_of_lanes(Floats x) {
  return across_lanes(x, [](Floats a, Floats b) { return a + b; });
}

// Lane i is that of `x` if bit i is set, else `otherwise`.
template <int... kLane>
BS_INLINE Floats where_bits(uint32_t bits, Floats x, float otherwise,
                            std::integer_sequence<int, kLane...>) {
  return (Words{(1u << kLane)...} & bits) != 0 ? x : splat(otherwise);
}

}  // namespace
}  // namespace blocksparse::cpu
