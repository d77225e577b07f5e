#include "emulator/instructions.h"

#include "emulator/device.h"
#include "emulator/lane_maps.h"
#include "emulator/numbers.h"

namespace emulator {
namespace {

using blocksparse::DType;

// Gives each lane's operands their type.
template <class Operands>
struct Warp {
  void* const* operands;
  Operands& operator[](int lane) const { return *static_cast<Operands*>(operands[lane]); }
};

template <class Operands, void (*kInstruction)(Warp<Operands>)>
Operands execute(Operands operands, Site site) {
  run_with_warp([](void* const* all) { kInstruction({all}); }, &operands, site);
  return operands;
}

struct Shuffle {
  float x;
  int lanes;
  float result;
};

void shuffle(Warp<Shuffle> warp) {
  for (int lane = 0; lane < kWarp; ++lane) warp[lane].result = warp[lane ^ warp[lane].lanes].x;
}

void count_votes(Warp<uint32_t> warp) {
  uint32_t votes = 0;
  for (int lane = 0; lane < kWarp; ++lane) votes |= warp[lane] << lane;
  for (int lane = 0; lane < kWarp; ++lane) warp[lane] = votes;
}

struct Load {
  uint32_t* matrices;
  int offset;
};

template <bool kTransposed>
void load(Warp<Load> warp) {
  uint16_t rows[kWarp][8];
  for (int lane = 0; lane < kWarp; ++lane) {
    std::memcpy(rows[lane], shared_bytes(warp[lane].offset, 16, lane), 16);
  }
  count_bank_conflicts();
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int m = 0; m < 4; ++m) {
      const Element low = loaded_element(lane, 2 * m, kTransposed);
      const Element high = loaded_element(lane, 2 * m + 1, kTransposed);
      warp[lane].matrices[m] = rows[low.row][low.column] | uint32_t{rows[high.row][high.column]}
                                                               << 16;
    }
  }
}

struct Product {
  float* c;
  const uint32_t *a, *b;
};

template <DType kType>
void multiply(Warp<Product> warp) {
  constexpr int kPacked = kType == DType::kFloat32 ? 1 : 2, kDepth = 8 * kPacked;
  const auto value_of = [](const uint32_t* words, int value) {
    if (kType == DType::kFloat32) return float_of_bits(words[value] & kTf32Bits);
    const uint32_t bits = words[value / 2] >> value % 2 * 16;
    return kType == DType::kFloat16 ? from_float16(bits) : float_of_bits(bits << 16);
  };
  double a[16][kDepth], b[kDepth][8], c[16][8] = {};
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int value = 0; value < 4 * kPacked; ++value) {
      const Element at = left_element(lane, value, kPacked);
      a[at.row][at.column] = value_of(warp[lane].a, value);
    }
    for (int value = 0; value < 2 * kPacked; ++value) {
      const Element at = right_element(lane, value, kPacked);
      b[at.row][at.column] = value_of(warp[lane].b, value);
    }
  }
  for (int i = 0; i < 16; ++i) {
    for (int k = 0; k < kDepth; ++k) {
      for (int j = 0; j < 8; ++j) c[i][j] += a[i][k] * b[k][j];
    }
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int value = 0; value < 4; ++value) {
      const Element at = sum_element(lane, value);
      warp[lane].c[value] = truncated(warp[lane].c[value] + c[at.row][at.column]);
    }
  }
  ++counters().matrix_instructions;
  counters().matrix_flops += 2 * 16 * 8 * kDepth;
}

}  // namespace

float shuffle_xor(float x, int lanes, Site site) {
  return execute<Shuffle, shuffle>({x, lanes, 0}, site).result;
}

uint32_t ballot(bool vote, Site site) { return execute<uint32_t, count_votes>(vote, site); }

void load_matrices(uint32_t* matrices, int offset, bool transposed, Site site) {
  (transposed ? execute<Load, load<true>> : execute<Load, load<false>>)({matrices, offset}, site);
}

void mma(DType dtype, float* c, const uint32_t* a, const uint32_t* b, Site site) {
  (dtype == DType::kFloat32    ? execute<Product, multiply<DType::kFloat32>>
   : dtype == DType::kBFloat16 ? execute<Product, multiply<DType::kBFloat16>>
                               : execute<Product, multiply<DType::kFloat16>>)({c, a, b}, site);
}

}  // namespace emulator
