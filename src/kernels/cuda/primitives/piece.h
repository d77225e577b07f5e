// A thread's unit of global memory traffic: up to 8 adjacent elements, of any float type.
#pragma once

#include "kernels/cuda/primitives/ptx.h"

namespace blocksparse::cuda {

struct Eight {
  float at[8];

  BS_DEVICE void scale(float factor) {
    for (float& x : at) x *= factor;
  }
  BS_DEVICE float dot(const Eight& other) const {
    float sum = 0;
    BS_UNROLL
    for (int i = 0; i < 8; ++i) sum += at[i] * other.at[i];
    return sum;
  }

  // Puts `others` in place of the elements whose bit is clear.
  BS_DEVICE void keep(uint32_t bits, float others) {
    if (bits == 0xff) return;
    BS_UNROLL
    for (int i = 0; i < 8; ++i) at[i] = bits >> i & 1 ? at[i] : others;
  }
};

struct Piece {
  Elements elements;
  int count;  // how many exist: none if 0 or less, all if 8 or more

  BS_DEVICE bool is_wide() const { return count >= 8 && is_aligned(elements.data); }
};

// Elements that are known to be of type T, so that the compiler drops the code for other types.
template <class T>
BS_DEVICE Elements known_as(Elements elements) {
  return {elements.data, kDTypeOf<T>};
}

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

// These two are for 8 elements on a 16-byte boundary.
BS_DEVICE Eight load_wide(Elements from) {
  const uint4 bytes = load_global<uint4>(from.data);
  if (from.dtype == DType::kFloat32)
    return decode_floats(bytes, load_global<uint4>(from.plus_bytes(sizeof bytes).data));
  const uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
  Eight x;
  BS_UNROLL
  for (int i = 0; i < 8; ++i) x.at[i] = from_16_bits(words[i / 2] >> (i % 2 * 16), from.dtype);
  return x;
}

BS_DEVICE void store_wide(Elements to, const Eight& x) {
  store_global(to.data, encode(x, 0, to.dtype));
  if (to.dtype == DType::kFloat32)
    store_global(to.plus_bytes(sizeof(uint4)).data, encode(x, 4, DType::kFloat32));
}

// Elements that do not exist are 0.
BS_DEVICE Eight load(Piece from) {
  const Elements first = from.elements;
  if (from.is_wide()) return load_wide(first);
  Eight x;
  BS_UNROLL
  for (int i = 0; i < 8; ++i) {
    const void* at = (first + i).data;
    x.at[i] = i >= from.count ? 0
              : first.dtype == DType::kFloat32
                  ? load_global<float>(at)
                  : from_16_bits(load_global<uint16_t>(at), first.dtype);
  }
  return x;
}

BS_DEVICE void store(Piece to, const Eight& x) {
  const Elements first = to.elements;
  if (to.is_wide()) return store_wide(first, x);
  BS_UNROLL
  for (int i = 0; i < 8; ++i) {
    if (i >= to.count) break;
    if (first.dtype == DType::kFloat32) {
      store_global((first + i).data, x.at[i]);
    } else {
      store_global<uint16_t>((first + i).data, to_16_bits(x.at[i], 0, first.dtype));
    }
  }
}

// How a kernel reads and writes the piece at an index, of which `count`, at least 1, exist. This
// one is for launches that have checked that all pieces are wide and of type T.
template <class T>
struct WideAccess {
  static BS_DEVICE Elements typed(Elements elements) { return known_as<T>(elements); }
  static BS_DEVICE Eight load(Elements first, int64_t index, int = 8) {
    return load_wide(typed(first) + index);
  }
  static BS_DEVICE void store(Elements first, int64_t index, const Eight& x, int = 8) {
    store_wide(typed(first) + index, x);
  }
};

struct AnyAccess {
  static BS_DEVICE Elements typed(Elements elements) { return elements; }
  static BS_DEVICE Eight load(Elements first, int64_t index, int count = 8) {
    return cuda::load({first + index, count});
  }
  static BS_DEVICE void store(Elements first, int64_t index, const Eight& x, int count = 8) {
    cuda::store({first + index, count}, x);
  }
};

}  // namespace blocksparse::cuda
