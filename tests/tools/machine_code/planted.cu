// Small kernels in which the interpreter must find a fault, and their sound forms.
#include <cstdint>

namespace {

enum class Fault {
  kNone,
  kNoProxyFence,
  kEarlyProxyFence,
  kNoCopyWait,
  kNoBarrier,
  kEarlyRefill,
  kLoneRefill,
  kStride
};

__device__ uint64_t descriptor(uint32_t address, uint64_t stride) {
  return address >> 4 | stride >> 4 << 32 | uint64_t{1} << 62;
}

__device__ void proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }

// Rows of 64 halves, in the swizzle of 128 bytes.
__device__ void start_copies(uint32_t tile, const uint4* from, int rows) {
  for (int n = threadIdx.x; n < rows * 8; n += 128) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :
                 : "r"(tile + (n ^ n / 8 % 8) * 16), "l"(from + n)
                 : "memory");
  }
}

#define SUMS(x) \
  "+f"(x[0]), "+f"(x[1]), "+f"(x[2]), "+f"(x[3]), "+f"(x[4]), "+f"(x[5]), "+f"(x[6]), "+f"(x[7])
#define PRODUCT "wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {%0,%1,%2,%3,%4,%5,%6,%7}, "

// c [64, 16] = a [64, 64] b [16, 64]^T. The last 16 columns of `a` come from registers.
template <Fault kFault>
__device__ void multiply(const uint4* a, const uint4* b, float* c) {
  extern __shared__ __align__(1024) char bytes[];
  const uint32_t left = __cvta_generic_to_shared(bytes), right = left + 64 * 128;
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, pair = threadIdx.x % 4;
  const uint32_t* own = reinterpret_cast<const uint32_t*>(a) + row * 32 + 24 + pair;
  const uint32_t held[] = {own[0], own[8 * 32], own[4], own[8 * 32 + 4]};
  start_copies(left, a, 64);
  start_copies(right, b, 16);
  if (kFault == Fault::kEarlyProxyFence) proxy_fence();
  if (kFault != Fault::kNoCopyWait) asm volatile("cp.async.wait_all;" : : : "memory");
  if (kFault != Fault::kNoProxyFence && kFault != Fault::kEarlyProxyFence) proxy_fence();
  if (kFault != Fault::kNoBarrier) __syncthreads();

  const int stride = kFault == Fault::kStride ? 0 : 1024;
  float sums[8] = {};
  asm volatile("wgmma.fence.sync.aligned;" : SUMS(sums) : : "memory");
#pragma unroll
  for (int step = 0; step < 3; ++step) {
    asm volatile(PRODUCT "%8, %9, 1, 1, 1, 0, 0;"
                 : SUMS(sums)
                 : "l"(descriptor(left + 32 * step, 1024)),
                   "l"(descriptor(right + 32 * step, stride)));
  }
  asm volatile(PRODUCT "{%8, %9, %10, %11}, %12, 1, 1, 1, 0;"
               : SUMS(sums)
               : "r"(held[0]), "r"(held[1]), "r"(held[2]), "r"(held[3]),
                 "l"(descriptor(right + 96, stride)));
  asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
  if (kFault == Fault::kEarlyRefill) {
    __syncthreads();
    start_copies(right, a, 16);
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS(sums) : : "memory");
  if (kFault != Fault::kLoneRefill) __syncthreads();
  if (threadIdx.x == 127) *reinterpret_cast<uint4*>(bytes + 64 * 128) = {};
#pragma unroll
  for (int n = 0; n < 8; ++n)
    c[(row + n / 2 % 2 * 8) * 16 + n / 4 * 8 + pair * 2 + n % 2] = sums[n];
}

}  // namespace

#define KERNEL(name, fault)                                                   \
  extern "C" __global__ void name(const uint4* a, const uint4* b, float* c) { \
    multiply<Fault::fault>(a, b, c);                                          \
  }

KERNEL(sound, kNone)
KERNEL(no_proxy_fence, kNoProxyFence)
KERNEL(early_proxy_fence, kEarlyProxyFence)
KERNEL(no_copy_wait, kNoCopyWait)
KERNEL(no_barrier, kNoBarrier)
KERNEL(early_refill, kEarlyRefill)
KERNEL(lone_refill, kLoneRefill)
KERNEL(wrong_stride, kStride)

extern "C" __global__ void read_at(const char* from, const int64_t* offset, float* to) {
  *to = *reinterpret_cast<const float*>(from + *offset);
}

extern "C" __global__ void write_at(const float* from, const int64_t* offset, char* to) {
  *reinterpret_cast<float*>(to + *offset) = *from;
}

extern "C" __global__ void share_at(const float* from, const int64_t* offset, float* to) {
  extern __shared__ __align__(1024) char bytes[];
  volatile float* place = reinterpret_cast<float*>(bytes + *offset);
  *place = *from;
  *to = *place;
}

extern "C" __global__ void divide(const float* x, const float* y, float* quotients) {
  quotients[threadIdx.x] = x[threadIdx.x] / y[threadIdx.x];
}
