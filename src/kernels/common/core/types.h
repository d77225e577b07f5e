// Element types and integer helpers, for host and device code alike.
#pragma once

#include <cstddef>
#include <cstdint>

// Always inlined, so that a file compiled for one instruction set never exports its own copy.
#ifdef __CUDACC__
#define BS_INLINE __host__ __device__ __forceinline__
#else
#define BS_INLINE inline __attribute__((always_inline))
#endif

namespace blocksparse {

enum class DType { kFloat32, kBFloat16, kFloat16, kBool, kUInt8, kUInt32, kInt64 };

constexpr float kInfinity = __builtin_huge_valf(), kLowest = -0x1.fffffep127f;
constexpr uint32_t kNanBits = 0x7fffffff;  // as a float32, and in its upper half as 16 bits
constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;

// Storage only: all arithmetic is done in float32.
struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class T>
constexpr DType kDTypeOf = DType::kFloat32;
template <>
inline constexpr DType kDTypeOf<BFloat16> = DType::kBFloat16;
template <>
inline constexpr DType kDTypeOf<Float16> = DType::kFloat16;

BS_INLINE constexpr bool is_float(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kBFloat16 || dtype == DType::kFloat16;
}

// The constant has a digit for each DType, the first one last.
BS_INLINE constexpr int log2_size_of(DType dtype) {
  return 0x3200112 >> 4 * static_cast<int>(dtype) & 3;
}
BS_INLINE constexpr int size_of(DType dtype) { return 1 << log2_size_of(dtype); }

// A pointer to elements whose type is known only at run time.
struct Elements {
  void* data;
  DType dtype;

  BS_INLINE Elements plus_bytes(int64_t bytes) const {
    return {static_cast<char*>(data) + bytes, dtype};
  }
  BS_INLINE Elements operator+(int64_t count) const { return plus_bytes(count * size_of(dtype)); }
};

BS_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
BS_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
// In the widest of the three types: a GPU does 64-bit arithmetic in two steps.
template <class X, class Low, class High>
BS_INLINE constexpr auto clamp(X x, Low low, High high) {
  return x < low ? low : x > high ? high : x;
}

BS_INLINE bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

}  // namespace blocksparse
