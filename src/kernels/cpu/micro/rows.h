// Arithmetic on the rows of a tensor, read where they lie.
#pragma once

#include "kernels/cpu/micro/vector.h"
#include "kernels/cpu/microkernels.h"

namespace blocksparse::cpu {
namespace {

// The hardware does not follow short rows that lie far apart.
template <class T>
BS_INLINE void prefetch_later_row(const T* row, const Patch& patch) {
  constexpr int kRowsAhead = 16;
  for (int64_t c = 0; c < patch.columns; c += kCacheLine / sizeof(T)) {
    prefetch(row, (kRowsAhead * patch.stride + c) * sizeof(T));
  }
}

// Lane i is the sum of the lanes of x[i].
BS_INLINE Floats sums_of_lanes(Floats (&x)[kLanes]) {
  BS_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) {
    BS_UNROLL
    for (int i = 0; i < half; ++i)
      x[i] = zip<0>(x[i], x[i + half], Lanes{}) + zip<1>(x[i], x[i + half], Lanes{});
  }
  return x[0];
}

void row_dots(const Patch& a_rows, const Patch& b_rows, float* dots) {
  const Patch a = a_rows, b = b_rows;  // copies, which no store can alias
  with_type(a.elements, [=](const auto* left) {
    with_type(b.elements, [=](const auto* right) {
      for (int64_t first = 0; first < a.rows; first += kLanes) {
        Floats sums[kLanes] = {};
        for (int64_t r = first; r < first + kLanes && r < a.rows; ++r) {
          prefetch_later_row(left + r * a.stride, a);
          Floats sum{};
          for_each_vector(a.columns, [&](int64_t c, auto count) {
            sum += load_up_to(left + r * a.stride + c, count) *
                   load_up_to(right + r * b.stride + c, count);
          });
          sums[r - first] = sum;
        }
        store_up_to(dots + first, sums_of_lanes(sums), a.rows - first);
      }
    });
  });
}

}  // namespace
}  // namespace blocksparse::cpu
