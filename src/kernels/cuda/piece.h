// A thread's unit of global memory traffic: up to 8 adjacent elements, of any float type.
#pragma once

#include "kernels/cuda/ptx.h"

namespace blocksparse::cuda {

struct Eight {
  float at[8];
};

struct Piece {
  Elements elements;
  int count;  // how many exist: none if 0 or less, all if 8 or more

  BS_DEVICE bool is_wide() const { return count >= 8 && is_aligned(elements.data); }
};

BS_DEVICE float from_16_bits(uint32_t bits, DType dtype) {
  return dtype == DType::kFloat16 ? from_float16(bits & 0xffff) : float_of_bits(bits << 16);
}

BS_DEVICE uint32_t to_16_bits(float low, float high, DType dtype) {
  return dtype == DType::kFloat16 ? pack<Float16>(low, high) : pack<BFloat16>(low, high);
}

// The 16 bytes that hold `x`, from its element `first` on.
BS_DEVICE uint4 encode(const Eight& x, int first, DType dtype) {
  const float* at = x.at + first;
  if (dtype == DType::kFloat32) {
    return {bits_of_float(at[0]), bits_of_float(at[1]), bits_of_float(at[2]), bits_of_float(at[3])};
  }
  return {to_16_bits(at[0], at[1], dtype), to_16_bits(at[2], at[3], dtype),
          to_16_bits(at[4], at[5], dtype), to_16_bits(at[6], at[7], dtype)};
}

BS_DEVICE Eight decode_floats(uint4 a, uint4 b) {
  return {{float_of_bits(a.x), float_of_bits(a.y), float_of_bits(a.z), float_of_bits(a.w),
           float_of_bits(b.x), float_of_bits(b.y), float_of_bits(b.z), float_of_bits(b.w)}};
}

// Elements that do not exist are 0.
BS_DEVICE Eight load(Piece from) {
  const Elements first = from.elements;
  Eight x;
  if (!from.is_wide()) {
    BS_UNROLL
    for (int i = 0; i < 8; ++i) {
      const void* at = (first + i).data;
      x.at[i] = i >= from.count ? 0
                : first.dtype == DType::kFloat32
                    ? load_global<float>(at)
                    : from_16_bits(load_global<uint16_t>(at), first.dtype);
    }
  } else if (first.dtype == DType::kFloat32) {
    x = decode_floats(load_global<uint4>(first.data), load_global<uint4>((first + 4).data));
  } else {
    const uint4 bytes = load_global<uint4>(first.data);
    const uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
    BS_UNROLL
    for (int i = 0; i < 8; ++i) x.at[i] = from_16_bits(words[i / 2] >> (i % 2 * 16), first.dtype);
  }
  return x;
}

BS_DEVICE void store(Piece to, const Eight& x) {
  const Elements first = to.elements;
  if (!to.is_wide()) {
    BS_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (i >= to.count) break;
      if (first.dtype == DType::kFloat32) {
        store_global((first + i).data, x.at[i]);
      } else {
        store_global<uint16_t>((first + i).data, to_16_bits(x.at[i], 0, first.dtype));
      }
    }
  } else {
    store_global(first.data, encode(x, 0, first.dtype));
    if (first.dtype == DType::kFloat32)
      store_global((first + 4).data, encode(x, 4, DType::kFloat32));
  }
}

}  // namespace blocksparse::cuda
