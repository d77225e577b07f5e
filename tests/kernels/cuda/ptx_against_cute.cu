// Each of our instructions beside NVIDIA's own wrapper. The test compares their PTX.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cute/tensor.hpp>

#include "kernels/cuda/primitives/ptx.h"

using namespace blocksparse;
using namespace blocksparse::cuda;

// Operands are loaded and stored in a fixed order, so the same wiring gives the same text.
#define KERNEL(name, ...)                                                             \
  extern "C" __global__ void name(volatile uint32_t* words, volatile float* floats) { \
    [[maybe_unused]] uint32_t a[4] = {words[0], words[1], words[2], words[3]};        \
    [[maybe_unused]] const uint32_t b[2] = {words[4], words[5]};                      \
    float c[4] = {floats[0], floats[1], floats[2], floats[3]};                        \
    __VA_ARGS__;                                                                      \
    for (int i = 0; i < 4; ++i) words[i] = a[i], floats[i] = c[i];                    \
  }

#define MMA(name, Type, Theirs)                                                                 \
  KERNEL(ours_##name, mma<Type>(c, a, b))                                                       \
  KERNEL(theirs_##name, cute::Theirs::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b[0], \
                                          b[1], c[0], c[1], c[2], c[3]))

MMA(mma_f16, Float16, SM80_16x8x16_F32F16F16F32_TN)
MMA(mma_bf16, BFloat16, SM80_16x8x16_F32BF16BF16F32_TN)
MMA(mma_tf32, float, SM80_16x8x8_F32TF32TF32F32_TN)

#define SHALLOW_MMA(name, Type, Theirs)                   \
  KERNEL(ours_##name, mma<Type>(c, {a[0], a[1]}, {b[0]})) \
  KERNEL(theirs_##name,                                   \
         cute::Theirs::fma(c[0], c[1], c[2], c[3], a[0], a[1], b[0], c[0], c[1], c[2], c[3]))

SHALLOW_MMA(mma_f16_k8, Float16, SM80_16x8x8_F32F16F16F32_TN)
SHALLOW_MMA(mma_bf16_k8, BFloat16, SM80_16x8x8_F32BF16BF16F32_TN)

KERNEL(our_wait, wait_for_copies())
KERNEL(their_wait, cute::cp_async_wait<0>())

extern __shared__ cute::uint128_t chunks[];
#define SHARED chunks[0]
#define LDMATRIX(name, transposed, Theirs)             \
  KERNEL(ours_##name, load_matrices<transposed>(a, 0)) \
  KERNEL(theirs_##name, cute::Theirs::copy(SHARED, a[0], a[1], a[2], a[3]))

LDMATRIX(ldmatrix, false, SM75_U32x4_LDSM_N)
LDMATRIX(ldmatrix_trans, true, SM75_U16x8_LDSM_T)

#define PACK(name, Type, theirs)                     \
  KERNEL(ours_##name, a[0] = pack<Type>(c[0], c[1])) \
  KERNEL(theirs_##name, auto pair = theirs(c[0], c[1]); a[0] = reinterpret_cast<uint32_t&>(pair))

PACK(cvt_f16, Float16, __floats2half2_rn)
PACK(cvt_bf16, BFloat16, __floats2bfloat162_rn)
