// The instructions that only sm_90a has. All 128 threads of a warp group take part in its products.
//
// tools/emulator has a header of the same name, with which the kernels run on a CPU.
#pragma once

#include "kernels/cuda/primitives/ptx.h"

namespace blocksparse::cuda::hopper {

// Lets products read what this thread has put into shared memory. Other threads' products see it
// after a barrier.
BS_DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }

// Products run in the background, in batches. Until the wait, nothing else may touch their
// registers, or write to their tiles.
BS_DEVICE void open_batch() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }
BS_DEVICE void close_batch() { asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory"); }
BS_DEVICE void wait_for_batches() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : : : "memory");
}

// Keeps the compiler from moving a use of the register across the instructions above.
BS_DEVICE void pin(float& x) { asm volatile("" : "+f"(x) : : "memory"); }
BS_DEVICE void pin(uint32_t& x) { asm volatile("" : "+r"(x) : : "memory"); }

#define BS_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define BS_NAMES_64 \
  BS_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define BS_NAMES_96 \
  BS_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define BS_NAMES_128 \
  BS_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

#define BS_UNIT(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define BS_UNITS(n) BS_UNIT(n), BS_UNIT(n + 1), BS_UNIT(n + 2), BS_UNIT(n + 3)
#define BS_SUMS_32 BS_UNITS(0)
#define BS_SUMS_64 BS_SUMS_32, BS_UNITS(4)
#define BS_SUMS_96 BS_SUMS_64, BS_UNITS(8)
#define BS_SUMS_128 BS_SUMS_96, BS_UNITS(12)

#define BS_TYPED_WGMMA(n, types, operands, ...)                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." types " {" BS_NAMES_##n \
               "}, " operands ";"                                                        \
               : BS_SUMS_##n                                                             \
               : __VA_ARGS__                                                             \
               : "memory")
#define BS_WGMMA(n, ...)                            \
  if constexpr (8 * kUnits == n) {                  \
    if constexpr (kDTypeOf<T> == DType::kFloat16) { \
      BS_TYPED_WGMMA(n, "f16.f16", __VA_ARGS__);    \
    } else {                                        \
      BS_TYPED_WGMMA(n, "bf16.bf16", __VA_ARGS__);  \
    }                                               \
  }

// Both start c [64, 8 kUnits] += a b, over a depth of 16. Each warp has 16 rows of c, as kUnits
// results of `mma`. Here a and b are descriptors of tiles along whose rows the depth runs. Unless
// kAdds, the product replaces c.
template <class T, bool kAdds, int kUnits>
BS_DEVICE void wgmma(float (&c)[kUnits][4], uint64_t a, uint64_t b) {
  static_assert(kUnits == 4 || kUnits == 8);
  BS_WGMMA(32, "%16, %17, %18, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int{kAdds}))
  BS_WGMMA(64, "%32, %33, %34, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int{kAdds}))
}

// Here each warp holds its rows of a as for `mma`, and the depth runs down the columns of b.
template <class T, int kUnits>
BS_DEVICE void wgmma(float (&c)[kUnits][4], const uint32_t (&a)[4], uint64_t b) {
  static_assert(kUnits == 8 || kUnits == 12 || kUnits == 16);
#define BS_OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
  BS_WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", BS_OPERANDS)
  BS_WGMMA(96, "{%48, %49, %50, %51}, %52, 1, 1, 1, 1", BS_OPERANDS)
  BS_WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", BS_OPERANDS)
}

}  // namespace blocksparse::cuda::hopper
