// Every instruction that the kernels use beyond plain C++, but for those of hopper/ptx.h.
//
// tools/emulator has a header of the same name, with which the kernels run on a CPU.
#pragma once

#include <cuda_runtime.h>

#include "kernels/common/core/types.h"

#define BS_DEVICE __device__ __forceinline__
#define BS_UNROLL _Pragma("unroll")
#define BS_PRAGMA(text) _Pragma(#text)
#define BS_UNROLL_BY(count) BS_PRAGMA(unroll(count))
#define BS_NO_UNROLL _Pragma("unroll 1")

namespace blocksparse::cuda {

BS_DEVICE uint32_t thread_index() { return threadIdx.x; }
BS_DEVICE uint32_t block_index() { return blockIdx.x; }
BS_DEVICE void sync_threads() { __syncthreads(); }

// All 32 lanes take part in these.
BS_DEVICE void sync_warp() { __syncwarp(); }
BS_DEVICE uint32_t shuffle(uint32_t x, int from_lane) { return __shfl_sync(~0u, x, from_lane); }
BS_DEVICE uint32_t shuffle_xor(uint32_t x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }
BS_DEVICE bool any_lane(bool vote) { return __any_sync(~0u, vote); }
BS_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(~0u, vote); }

// The same value, of which the compiler knows nothing. So it cannot lift what is computed from it
// out of a loop, where it would hold registers for a path that is seldom taken.
BS_DEVICE uint32_t opaque(uint32_t x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Each address is a multiple of the size of T.
template <class T>
BS_DEVICE T load_global(const void* from) {
  return *static_cast<const T*>(from);
}
template <class T>
BS_DEVICE void store_global(void* to, T x) {
  *static_cast<T*>(to) = x;
}

// Without waiting for the sum, whose denormals become 0. A thread's additions keep their order,
// and sync_warp orders those of different lanes.
BS_DEVICE void add_global(float* to, float x) { atomicAdd(to, x); }
BS_DEVICE void or_global(uint32_t* to, uint32_t bits) { atomicOr(to, bits); }
// Adds 1, and returns what was there.
BS_DEVICE uint32_t count_global(uint32_t* counter) { return atomicAdd(counter, 1u); }

// Other thread blocks see this thread's earlier accesses before its later ones.
BS_DEVICE void fence_global() { __threadfence(); }

// An address in global memory, plus index * stride bytes. Written in C++, the compiler would take
// the address apart, and multiply and add its parts in 64 bits at every use.
BS_DEVICE void* advance(const void* address, int index, int stride) {
  void* sum;
  asm("{ .reg .b32 low, high; mov.b64 {low, high}, %3; mad.lo.cc.s32 low, %1, %2, low; "
      "madc.hi.s32 high, %1, %2, high; mov.b64 %0, {low, high}; }"
      : "=l"(sum)
      : "r"(index), "r"(stride), "l"(address));
  __builtin_assume(__isGlobal(sum));
  return sum;
}

// Shared memory has addresses of 32 bits. This is that of a byte of the launch's one dynamic
// allocation, which starts at a multiple of 1,024.
BS_DEVICE int shared_address(int offset) {
  extern __shared__ __align__(1024) char bytes[];
  return static_cast<int>(__cvta_generic_to_shared(bytes)) + offset;
}
template <class T>
BS_DEVICE T load_shared(int address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(static_cast<uint32_t>(address)));
}
template <class T>
BS_DEVICE void store_shared(int address, T x) {
  *static_cast<T*>(__cvta_shared_to_generic(static_cast<uint32_t>(address))) = x;
}

BS_DEVICE void or_shared(int address, uint32_t bits) {
  atomicOr(static_cast<uint32_t*>(__cvta_shared_to_generic(static_cast<uint32_t>(address))), bits);
}

#define BS_COPY(instruction)                                                                 \
  asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0; " instruction                \
               " [%0], [%1], %3, absent; }"                                                  \
               :                                                                             \
               : "r"(address), "l"(__cvta_generic_to_global(from)), "r"(exists), "n"(kBytes) \
               : "memory")

// Starts to fill 8 or 16 bytes of shared memory: with zeros if `exists` is 0, and `from` may then
// point anywhere.
template <int kBytes>
BS_DEVICE void copy_async(int address, const void* from, uint32_t exists) {
  if constexpr (kBytes == 16) {
    BS_COPY("cp.async.cg.shared.global");  // past the L1 cache, which is left to the tables
  } else {
    BS_COPY("cp.async.ca.shared.global");
  }
}

// Starts to fill 16 bytes of shared memory: `bytes` of them from `from`, and the rest with zeros.
BS_DEVICE void copy_part_async(int address, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(address), "l"(__cvta_generic_to_global(from)), "r"(bytes)
               : "memory");
}

// Waits for this thread's copies. Other threads see them after a barrier.
BS_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" : : : "memory"); }

// Four 8 x 8 matrices of 16-bit elements. Lane 8 m + r gives the address of row r of matrix m, and
// lane 4 r + t gets elements 2 t and 2 t + 1 of row r of each matrix, or of its transpose.
template <bool kTransposed>
BS_DEVICE void load_matrices(uint32_t (&m)[4], int address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address)
                 : "memory");
  }
}

#define BS_MMA(instruction)                                                                   \
  asm volatile(instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// c [16, 8] += a b, over a depth of 16; or of 8 for float, whose operands are TF32.
template <class T>
BS_DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  if constexpr (kDTypeOf<T> == DType::kFloat16) {
    BS_MMA("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32");
  } else if constexpr (kDTypeOf<T> == DType::kBFloat16) {
    BS_MMA("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32");
  } else {
    BS_MMA("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32");
  }
}

#define BS_SHALLOW_MMA(instruction)                                               \
  asm volatile(instruction " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                   \
               : "r"(a[0]), "r"(a[1]), "r"(b[0]))

// The same over a depth of 8, for the 16-bit types.
template <class T>
BS_DEVICE void mma(float (&c)[4], const uint32_t (&a)[2], const uint32_t (&b)[1]) {
  if constexpr (kDTypeOf<T> == DType::kFloat16) {
    BS_SHALLOW_MMA("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32");
  } else {
    BS_SHALLOW_MMA("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32");
  }
}

// Two 16-bit values in a word, rounded to nearest even. PTX takes the high half first.
template <class T>
BS_DEVICE uint32_t pack(float low, float high) {
  uint32_t word;
  if constexpr (kDTypeOf<T> == DType::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

BS_DEVICE float from_float16(uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// The bits of `x` rounded to 10 bits of mantissa. Without this, the tensor cores would truncate.
BS_DEVICE uint32_t to_tf32(float x) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

BS_DEVICE float float_of_bits(uint32_t bits) { return __uint_as_float(bits); }
BS_DEVICE uint32_t bits_of_float(float x) { return __float_as_uint(x); }
BS_DEVICE int count_bits(uint32_t x) { return __popc(x); }

// x y, which the compiler may not fuse with a later addition.
BS_DEVICE float rounded_product(float x, float y) { return __fmul_rn(x, y); }

// x / y within 2 units in the last place, for y from 2^-126 to 2^126.
BS_DEVICE float fast_quotient(float x, float y) { return __fdividef(x, y); }

// Within 2^-22 for x from 0.5 to 2, and else within 2 units in the last place.
BS_DEVICE float fast_log2(float x) { return __log2f(x); }

// Within a relative error of 2^-11.
BS_DEVICE float coarse_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// 2^x within 2 units in the last place; 0 for -inf and in place of a denormal.
BS_DEVICE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Atomic, and return what was there.
BS_DEVICE uint32_t fetch_add_global(uint32_t* to, uint32_t x) { return atomicAdd(to, x); }
BS_DEVICE uint32_t fetch_or_global(uint32_t* to, uint32_t bits) { return atomicOr(to, bits); }

// All 32 lanes take part, and all get the result.
BS_DEVICE uint32_t sum_of_warp(uint32_t x) { return __reduce_add_sync(~0u, x); }
BS_DEVICE uint32_t max_of_warp(uint32_t x) { return __reduce_max_sync(~0u, x); }

}  // namespace blocksparse::cuda
