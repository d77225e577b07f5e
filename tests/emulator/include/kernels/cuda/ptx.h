// Takes the place of src/kernels/cuda/ptx.h, which says what each function does.
#pragma once

#include <cuda_runtime.h>

#include <cstring>

#include "emulator/instructions.h"
#include "emulator/numbers.h"

#define BS_DEVICE inline
#define BS_UNROLL
#define BS_UNROLL_BY(count)
#define BS_NO_UNROLL

namespace blocksparse::cuda {

using emulator::block_index;
using emulator::Site;
using emulator::sync_threads;
using emulator::thread_index;

using emulator::ballot;
using emulator::shuffle_xor;
inline void sync_warp(Site site = {}) { ballot(false, site); }

template <class T>
T load_global(const void* from) {
  T x;
  std::memcpy(&x, emulator::global_bytes(from, sizeof x, false), sizeof x);
  return x;
}
template <class T>
void store_global(void* to, T x) {
  std::memcpy(emulator::global_bytes(to, sizeof x, true), &x, sizeof x);
}

template <class T>
T load_shared(int offset) {
  T x;
  std::memcpy(&x, emulator::shared_bytes(offset, sizeof x), sizeof x);
  return x;
}
template <class T>
void store_shared(int offset, T x) {
  std::memcpy(emulator::shared_bytes(offset, sizeof x), &x, sizeof x);
}

using emulator::copy_async;
using emulator::wait_for_copies;

template <bool kTransposed>
void load_matrices(uint32_t (&m)[4], int offset, Site site = {}) {
  emulator::load_matrices(m, offset, kTransposed, site);
}

template <class T>
void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], Site site = {}) {
  emulator::mma(kDTypeOf<T>, c, a, b, site);
}

template <class T>
uint32_t pack(float low, float high) {
  const auto convert =
      kDTypeOf<T> == DType::kFloat16 ? emulator::to_float16 : emulator::to_bfloat16;
  return convert(low) | convert(high) << 16;
}

using emulator::bits_of_float;
using emulator::float_of_bits;
using emulator::from_float16;
using emulator::to_tf32;

inline int count_bits(uint32_t x) { return __builtin_popcount(x); }
inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

}  // namespace blocksparse::cuda
