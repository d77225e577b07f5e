// The operands of the tensor cores, alike for all types, and their loads from tiles.
//
// A left operand is 16 rows by 32 bytes of depth, and a right one 32 bytes of depth by 8 columns.
#pragma once

#include <type_traits>

#include "kernels/cuda/primitives/tile.h"

namespace blocksparse::cuda {

// A float32 that is rounded to TF32 for a product. A plain float keeps its accuracy.
struct Tf32 {
  float value;
};

// The tensor cores truncate to TF32. This factor first adds 0.35 to 0.7 of its last place, and so
// rounds without bias and almost to nearest, in one instruction where `to_tf32` takes three.
constexpr float kTf32Nudge = 1 + kLn2 * 0x1p-11f;

// The elements along the depth of one operand.
template <class T>
constexpr int kDepth = 32 / sizeof(T);

template <class T, int kWords>
struct Operand {
  uint32_t words[kWords];
  uint32_t low[kWords];  // a float is the sum of two TF32 values, which keep 21 of its bits

  // From kWords registers of elements.
  static BS_DEVICE Operand of(const uint32_t* elements) {
    Operand operand{};
    BS_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const float x = float_of_bits(elements[i]);
      if constexpr (std::is_same_v<T, float>) {
        operand.words[i] = to_tf32(x);
        operand.low[i] = to_tf32(x - float_of_bits(operand.words[i]));
      } else {
        operand.words[i] = sizeof(T) == 2 ? elements[i] : bits_of_float(x * kTf32Nudge);
      }
    }
    return operand;
  }
};

template <class T>
using Left = Operand<T, 4>;
template <class T>
using Right = Operand<T, 2>;

// Two right operands that follow each other along the depth, which one load can bring.
template <class T>
struct RightPair {
  Right<T> at[2];
};

// c [16, 8] += left right. In 16 bits, both may also be half as deep.
template <class T, int kWords>
BS_DEVICE void multiply(float (&c)[4], const Operand<T, 2 * kWords>& left,
                        const Operand<T, kWords>& right) {
  if constexpr (std::is_same_v<T, float>) {
    // The tensor cores truncate their sums, which over a long row drifts past float32 accuracy. So
    // they sum only this short part.
    float part[4] = {};
    mma<T>(part, left.low, right.words);
    mma<T>(part, left.words, right.low);
    mma<T>(part, left.words, right.words);
    BS_UNROLL
    for (int i = 0; i < 4; ++i) c[i] += part[i];
  } else {
    mma<T>(c, left.words, right.words);
  }
}

// Four 8 x 8 matrices of 16 bits, or 8 x 4 of 32 bits: a register of each.
struct Matrices {
  uint32_t at[4];
};

// From (row, byte) on: kUnits units, by as many chunks as make four matrices. Down first.
template <int kUnits, bool kTransposed, class From>
BS_DEVICE Matrices load_matrices_at(From tile, int row, int byte) {
  constexpr uint32_t kRows = kUnits * kUnitRows;
  const uint32_t lane = lane_index();
  Matrices matrices;
  load_matrices<kTransposed>(matrices.at,
                             tile.place(lane % kRows, lane / kRows * kChunkBytes).moved(row, byte));
  return matrices;
}

// Along which axis of a tile the depth of a product runs.
enum class Depth { kAlongRows, kDownColumns };

// `outer` is a multiple of 16 that may differ between warps, and `depth` a constant.
template <class T, Depth kWay, class From>
BS_DEVICE Left<T> load_left(From tile, int outer, int depth) {
  constexpr int kBytes = sizeof(T);
  Matrices m;
  if constexpr (kWay == Depth::kAlongRows) {
    m = load_matrices_at<2, false>(tile.from(outer), 0, depth * kBytes);
  } else if constexpr (kBytes == 2) {
    const uint32_t lane = lane_index();
    const auto place = tile.place(lane / 16 * 8 + lane % 8, (outer + (lane & 8)) * kBytes);
    load_matrices<true>(m.at, place.moved(depth, 0));
  } else {
    const auto place = tile.place(index_in_quad(), (outer + quad_index()) * kBytes);
    BS_UNROLL
    for (int i = 0; i < 4; ++i)
      m.at[i] = load_shared<uint32_t>(place.moved(depth + i / 2 * 4, i % 2 * 8 * kBytes));
  }
  return Left<T>::of(m.at);
}

// `outer` is a constant multiple of 8.
template <class T, Depth kWay, class From>
BS_DEVICE RightPair<T> load_rights(From tile, int outer, int depth) {
  constexpr int kBytes = sizeof(T);
  Matrices m;
  if constexpr (kWay == Depth::kAlongRows) {
    m = load_matrices_at<1, false>(tile, outer, depth * kBytes);
  } else if constexpr (kBytes == 2) {
    m = load_matrices_at<4, true>(tile, depth, outer * kBytes);
  } else {
    const auto place = tile.place(index_in_quad(), quad_index() * kBytes);
    BS_UNROLL
    for (int i = 0; i < 4; ++i)
      m.at[i] = load_shared<uint32_t>(place.moved(depth + 4 * i, outer * kBytes));
  }
  return {{Right<T>::of(m.at), Right<T>::of(m.at + 2)}};
}

}  // namespace blocksparse::cuda
