// Products in which NVIDIA's CuTe makes the layouts, the descriptors and the register maps.
#include <cute/tensor.hpp>

using namespace cute;
using GMMA::Major;

// c [64, kColumns] = a [64, 64] b [kColumns, 64]^T, all row-major.
template <class T, int kColumns, class Instruction, class LeftAtom, class RightAtom>
__device__ void multiply(const T* a, const T* b, float* c) {
  extern __shared__ __align__(1024) char bytes[];
  const Shape<_64, _64> left_shape;
  const Shape<Int<kColumns>, _64> right_shape;
  T* memory = reinterpret_cast<T*>(bytes);
  Tensor left = make_tensor(make_smem_ptr(memory), tile_to_shape(LeftAtom{}, left_shape));
  Tensor right = make_tensor(make_smem_ptr(memory + 4096), tile_to_shape(RightAtom{}, right_shape));
  for (int n = threadIdx.x; n < 64 * 64; n += 128) left(n / 64, n % 64) = a[n];
  for (int n = threadIdx.x; n < kColumns * 64; n += 128) right(n / 64, n % 64) = b[n];
  asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
  __syncthreads();

  TiledMMA mma = make_tiled_mma(Instruction{});
  ThrMMA own = mma.get_slice(threadIdx.x);
  Tensor results = own.partition_C(make_tensor(c, Shape<_64, Int<kColumns>>{}, LayoutRight{}));
  Tensor sums = own.make_fragment_C(results);
  Tensor operand = own.partition_fragment_A(left);
  if constexpr (std::is_same_v<typename Instruction::ARegisters, uint32_t[4]>) {
    copy(own.partition_A(left), operand);
  }
  clear(sums);
  warpgroup_fence_operand(sums);
  warpgroup_arrive();
  gemm(mma, operand, own.partition_fragment_B(right), sums);
  warpgroup_commit_batch();
  warpgroup_wait<0>();
  warpgroup_fence_operand(sums);
  copy(sums, results);
}

#define PRODUCT(name, T, columns, operands, left, right, swizzle)                         \
  extern "C" __global__ void name(const T* a, const T* b, float* c) {                     \
    multiply<T, columns, SM90_64x##columns##x16_F32##operands<Major::left, Major::right>, \
             GMMA::Layout_##left##_##swizzle##_Atom<T>,                                   \
             GMMA::Layout_##right##_##swizzle##_Atom<T>>(a, b, c);                        \
  }

PRODUCT(bfloat16_64_plain, bfloat16_t, 64, BF16BF16_SS, K, K, SW128)
PRODUCT(bfloat16_128_transposed, bfloat16_t, 128, BF16BF16_SS, MN, MN, SW128)
PRODUCT(bfloat16_128_registers, bfloat16_t, 128, BF16BF16_RS, K, MN, SW128)
PRODUCT(float16_16_registers, half_t, 16, F16F16_RS, K, K, SW128)
PRODUCT(float16_96_swizzle64, half_t, 96, F16F16_SS, K, MN, SW64)
PRODUCT(float16_32_swizzle32, half_t, 32, F16F16_SS, MN, K, SW32)
PRODUCT(float16_32_unswizzled, half_t, 32, F16F16_SS, K, MN, INTER)
