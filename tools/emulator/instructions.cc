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
  uint32_t x;
  int from_lane;
  uint32_t result;
};

void pass_around(Warp<Shuffle> warp) {
  for (int lane = 0; lane < kWarp; ++lane) warp[lane].result = warp[warp[lane].from_lane].x;
}

void count_votes(Warp<uint32_t> warp) {
  uint32_t votes = 0;
  for (int lane = 0; lane < kWarp; ++lane) votes |= warp[lane] << lane;
  for (int lane = 0; lane < kWarp; ++lane) warp[lane] = votes;
}

struct Load {
  uint32_t* matrices;
  int address;
};

template <bool kTransposed>
void load(Warp<Load> warp) {
  uint16_t rows[kWarp][8];
  for (int lane = 0; lane < kWarp; ++lane) {
    std::memcpy(rows[lane], shared_bytes(warp[lane].address, 16, lane), 16);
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

template <DType kType, int kWords>
void multiply(Warp<Product> warp) {
  constexpr int kPacked = kType == DType::kFloat32 ? 1 : 2, kDepth = 4 * kWords * kPacked;
  const auto value_of = [](const uint32_t* words, int value) {
    if (kType == DType::kFloat32) return float_of_bits(words[value] & kTf32Bits);
    const uint32_t bits = words[value / 2] >> value % 2 * 16;
    return kType == DType::kFloat16 ? from_float16(bits) : float_of_bits(bits << 16);
  };
  double a[16][kDepth], b[kDepth][8], c[16][8] = {};
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int value = 0; value < 2 * kWords * kPacked; ++value) {
      const Element at = left_element(lane, value, kPacked);
      a[at.row][at.column] = value_of(warp[lane].a, value);
    }
    for (int value = 0; value < kWords * kPacked; ++value) {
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

template <DType kType>
auto product_of_depth(int words) {
  return words == 2 ? execute<Product, multiply<kType, 2>> : execute<Product, multiply<kType, 1>>;
}

}  // namespace

uint32_t shuffle(uint32_t x, int from_lane, Site site) {
  if (from_lane < 0 || from_lane >= kWarp) fault("a shuffle names no lane");
  return execute<Shuffle, pass_around>({x, from_lane, 0}, site).result;
}

uint32_t ballot(bool vote, Site site) { return execute<uint32_t, count_votes>(vote, site); }

void load_matrices(uint32_t* matrices, int address, bool transposed, Site site) {
  (transposed ? execute<Load, load<true>> : execute<Load, load<false>>)({matrices, address}, site);
}

void mma(DType dtype, int words, float* c, const uint32_t* a, const uint32_t* b, Site site) {
  (dtype == DType::kFloat32    ? execute<Product, multiply<DType::kFloat32, 2>>
   : dtype == DType::kBFloat16 ? product_of_depth<DType::kBFloat16>(words)
                               : product_of_depth<DType::kFloat16>(words))({c, a, b}, site);
}

}  // namespace emulator
