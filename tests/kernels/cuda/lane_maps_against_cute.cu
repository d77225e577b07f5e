// Counts where the emulator's lane maps differ from NVIDIA's. It runs on the host.
#include <cstdio>
#include <cute/tensor.hpp>

#include "emulator/lane_maps.h"

namespace {

using emulator::Element;

int compared = 0, different = 0;

void expect(int got, int want) {
  ++compared;
  different += got != want;
}

// CuTe indexes a as (m, k), b as (n, k) and c as (m, n), with the first running fastest.
template <class Instruction>
void compare_mma(int packed, int right_words = 2) {
  using Traits = cute::MMA_Traits<Instruction>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < 2 * right_words * packed; ++value) {
      const Element at = emulator::left_element(lane, value, packed);
      expect(at.row + 16 * at.column, typename Traits::ALayout{}(lane, value));
    }
    for (int value = 0; value < right_words * packed; ++value) {
      const Element at = emulator::right_element(lane, value, packed);
      expect(at.column + 8 * at.row, typename Traits::BLayout{}(lane, value));
    }
    for (int value = 0; value < 4; ++value) {
      const Element at = emulator::sum_element(lane, value);
      expect(at.row + 16 * at.column, typename Traits::CLayout{}(lane, value));
    }
  }
}

// Each warp of a group holds its 16 rows of a as for mma.
template <int kColumns>
void compare_wgmma() {
  for (int thread = 0; thread < 128; ++thread) {
    for (int value = 0; value < 8; ++value) {
      const Element at = emulator::left_element(thread % 32, value, 2);
      expect(thread / 32 * 16 + at.row + 64 * at.column,
             cute::GMMA::ALayout_64x16{}(thread, value));
    }
    for (int value = 0; value < kColumns / 2; ++value) {
      const Element at = emulator::group_sum_element(thread, value);
      expect(at.row + 64 * at.column, cute::GMMA::CLayout_64xN<kColumns>{}(thread, value));
    }
  }
}

// CuTe maps (lane, bit) on both sides to a common bit index.
template <class Instruction>
void compare_ldmatrix(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const Element at = emulator::loaded_element(lane, value, transposed);
      expect(typename Traits::SrcLayout{}(at.row, 16 * at.column),
             typename Traits::DstLayout{}(lane, 16 * value));
    }
  }
}

}  // namespace

int main() {
  compare_mma<cute::SM80_16x8x16_F32F16F16F32_TN>(2);
  compare_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>(2);
  compare_mma<cute::SM80_16x8x8_F32F16F16F32_TN>(2, 1);
  compare_mma<cute::SM80_16x8x8_F32BF16BF16F32_TN>(2, 1);
  compare_mma<cute::SM80_16x8x8_F32TF32TF32F32_TN>(1);
  compare_ldmatrix<cute::SM75_U32x4_LDSM_N>(false);
  compare_ldmatrix<cute::SM75_U16x8_LDSM_T>(true);
  compare_wgmma<32>();
  compare_wgmma<64>();
  compare_wgmma<96>();
  compare_wgmma<128>();
  std::printf("%d compared, %d different\n", compared, different);
}
