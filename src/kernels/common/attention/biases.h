// The learned biases of the fused op: one by the distance of two tokens, and a dense one.
#pragma once

#include "kernels/common/core/types.h"

namespace blocksparse {

// [heads or 1, 2 * reach + 1]
struct RelativeBias {
  const float* values;  // null if there is none
  int64_t head_stride;  // 0 if all heads share the values
  int reach;

  BS_INLINE int size() const { return values ? 2 * reach + 1 : 0; }
  BS_INLINE const float* of_head(int64_t head) const { return values + head * head_stride; }

  // The entry for a query at position i and a key at position j. `Index` may be a vector.
  template <class Index>
  BS_INLINE Index index(Index i, int j) const {
    const Index distance = j - i, most = Index{} + reach;
    return (distance < -most ? -most : distance > most ? most : distance) + reach;
  }
};

// [batch or 1, heads or 1, q_len or 1, k_len], by the rows of q and k. Also its gradient,
// and the mask.
struct DenseBias {
  Elements elements;  // without data if there is none
  int64_t samples, heads, rows, columns;
  int64_t sample_stride, head_stride, row_stride;  // in elements; 0 along an axis of size 1

  BS_INLINE bool is_given() const { return elements.data; }
  BS_INLINE bool contains(uint32_t row, uint32_t column) const {
    return (rows == 1 || row < static_cast<uint32_t>(rows)) &&
           column < static_cast<uint32_t>(columns);
  }
  BS_INLINE int64_t row_index(int64_t sample, int64_t head, int64_t row) const {
    return sample * sample_stride + head * head_stride + row * row_stride;
  }
  BS_INLINE Elements row(int64_t sample, int64_t head, int64_t row) const {
    return elements + row_index(sample, head, row);
  }
  BS_INLINE bool goes_by_keys_alone() const {
    return is_given() && head_stride == 0 && row_stride == 0;
  }
};

// Whether a bias is -inf, or so near the least float32 that `with_bias` takes it for that. Additive
// masks are made of either. The bits of a 16-bit type come in the upper half, above zeros.
BS_INLINE constexpr bool is_hiding(uint32_t bits, DType dtype) {
  constexpr uint32_t kNearLeast = 0xff400000, kMinusInfinity = 0xff800000;  // -2.55e38 is near
  return dtype == DType::kFloat16 ? bits == 0xfc000000
                                  : bits - kNearLeast <= kMinusInfinity - kNearLeast;
}

struct Biases {
  RelativeBias relative;
  DenseBias dense;

  BS_INLINE bool are_given() const { return relative.values || dense.is_given(); }
};

// A score with its bias, in bits. A bias of -inf hides it, whatever it was.
template <class Real>
BS_INLINE Real with_bias(Real score_bits, Real bias) {
  const Real bits = bias * kLog2E;
  return bits == -kInfinity ? bits : score_bits + bits;
}

}  // namespace blocksparse
