// Takes the place of src/kernels/cuda/primitives/ptx.h, which says what each function does.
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

using emulator::Site;
using emulator::sync_threads;

inline uint32_t thread_index() { return emulator::thread_index(); }
inline uint32_t block_index() { return emulator::block_index(); }

using emulator::ballot;
using emulator::shuffle;
inline uint32_t shuffle_xor(uint32_t x, int lanes, Site site = {}) {
  return shuffle(x, (thread_index() % emulator::kWarp) ^ lanes, site);
}
inline bool any_lane(bool vote, Site site = {}) { return ballot(vote, site); }
inline void sync_warp(Site site = {}) { ballot(false, site); }

inline uint32_t opaque(uint32_t x) { return x; }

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

inline void add_global(float* to, float x) { store_global(to, load_global<float>(to) + x); }
inline void or_global(uint32_t* to, uint32_t bits) {
  store_global(to, load_global<uint32_t>(to) | bits);
}
inline uint32_t count_global(uint32_t* counter) {
  const uint32_t before = load_global<uint32_t>(counter);
  store_global(counter, before + 1);
  return before;
}

inline void fence_global() { ++emulator::counters().fences; }

inline void* advance(const void* address, int index, int stride) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) + int64_t{index} * stride);
}

inline int shared_address(int offset) { return emulator::kSharedStart + offset; }

template <class T>
T load_shared(int address) {
  T x;
  std::memcpy(&x, emulator::shared_bytes(address, sizeof x), sizeof x);
  return x;
}
template <class T>
void store_shared(int address, T x) {
  std::memcpy(emulator::writable_shared_bytes(address, sizeof x), &x, sizeof x);
}

inline void or_shared(int address, uint32_t bits) {
  store_shared(address, load_shared<uint32_t>(address) | bits);
}

template <int kBytes>
void copy_async(int address, const void* from, uint32_t exists) {
  emulator::copy_async(address, kBytes, from, exists ? kBytes : 0);
}
inline void copy_part_async(int address, const void* from, int bytes) {
  emulator::copy_async(address, 16, from, bytes);
}
using emulator::wait_for_copies;

template <bool kTransposed>
void load_matrices(uint32_t (&m)[4], int address, Site site = {}) {
  emulator::load_matrices(m, address, kTransposed, site);
}

template <class T, int kWords>
void mma(float (&c)[4], const uint32_t (&a)[2 * kWords], const uint32_t (&b)[kWords],
         Site site = {}) {
  static_assert(kWords == 2 || (kWords == 1 && sizeof(T) == 2));
  emulator::mma(kDTypeOf<T>, kWords, c, a, b, site);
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
inline float rounded_product(float x, float y) {
  const volatile float product = x * y;
  return product;
}
inline float fast_quotient(float x, float y) { return x / y; }
// With half the error that the instruction may have.
inline float coarse_tanh(float x) {
  return std::isnan(x) ? x : float_of_bits((bits_of_float(std::tanh(x)) + 0x800) & ~0xfff);
}
inline float fast_log2(float x) { return std::log2(x); }
inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

inline uint32_t fetch_add_global(uint32_t* to, uint32_t x) {
  const uint32_t before = load_global<uint32_t>(to);
  store_global(to, before + x);
  return before;
}
inline uint32_t fetch_or_global(uint32_t* to, uint32_t bits) {
  const uint32_t before = load_global<uint32_t>(to);
  store_global(to, before | bits);
  return before;
}

inline uint32_t sum_of_warp(uint32_t x, Site site = {}) {
  for (int lanes = 1; lanes < emulator::kWarp; lanes *= 2) x += shuffle_xor(x, lanes, site);
  return x;
}
inline uint32_t max_of_warp(uint32_t x, Site site = {}) {
  for (int lanes = 1; lanes < emulator::kWarp; lanes *= 2) {
    const uint32_t other = shuffle_xor(x, lanes, site);
    x = other > x ? other : x;
  }
  return x;
}

}  // namespace blocksparse::cuda
