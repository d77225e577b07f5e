// The GPU's narrow float types, by their definitions.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace emulator {

inline float float_of_bits(uint32_t bits) {
  float x;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

inline uint32_t bits_of_float(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof x);
  return bits;
}

inline float from_float16(uint16_t bits) {
  const uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size =
      exponent == 0 ? fraction * 0x1p-24f
                    : float_of_bits((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
  return bits >> 15 ? -size : size;
}

inline uint32_t to_float16(float x) {
  if (std::isnan(x)) return 0x7fff;
  const uint32_t sign = std::signbit(x) ? 0x8000 : 0;
  if (std::fabs(x) >= 65520) return sign | 0x7c00;
  const int exponent = std::fabs(x) < 0x1p-14f ? -14 : std::ilogb(x);
  const uint32_t units = std::nearbyint(std::ldexp(std::fabs(x), 10 - exponent));
  return sign | (((exponent + 14) << 10) + units);
}

inline uint32_t to_bfloat16(float x) {
  const uint32_t bits = bits_of_float(x), kept = bits >> 16, rest = bits & 0xffff;
  return std::isnan(x) ? 0x7fff : kept + (rest > 0x8000 || (rest == 0x8000 && kept % 2));
}

constexpr uint32_t kTf32Bits = 0xffffe000;

// Ties go away from zero.
inline uint32_t to_tf32(float x) {
  return (std::isnan(x) ? 0x7fffffff : bits_of_float(x) + 0x1000) & kTf32Bits;
}

// As the tensor cores round their sums.
inline float truncated(double x) {
  const float nearest = x;
  return float_of_bits(bits_of_float(nearest) -
                       (std::fabs(nearest) > std::fabs(x) && std::isfinite(nearest)));
}

}  // namespace emulator
