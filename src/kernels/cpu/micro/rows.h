// Arithmetic on the rows of a tensor, read where they lie.
#pragma once

#include "kernels/cpu/micro/exp.h"
#include "kernels/cpu/micro/patch.h"

namespace blocksparse::cpu {
namespace {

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

void row_dots(const Patch& a, const Patch& b_rows, float* dots) {
  const Patch b = b_rows;  // a copy, which no store can alias
  with_rows(a, [=](const auto rows) {
    with_type(b.elements, [=](const auto* right) {
      const int64_t end = rows.patch.rows;
      for (int64_t first = 0; first < end; first += kLanes) {
        Floats sums[kLanes] = {};
        for (int64_t r = first; r < first + kLanes && r < end; ++r) {
          const auto* left = rows.take(r);
          if (!left) continue;
          Floats sum{};
          for_each_vector(rows.columns, [&](int64_t c, auto count) {
            sum += load_up_to(left + c, count) * load_up_to(right + r * b.stride + c, count);
          });
          sums[r - first] = sum;
        }
        store_up_to(dots + first, sums_of_lanes(sums), end - first);
      }
    });
  });
}

void weighted_sum(const Patch& a, const float* of_a, const Patch& b, const float* of_b,
                  const Patch& to) {
  with_type(to.elements, [&, stride = to.stride](auto* sums) {
    const auto left = static_cast<decltype(sums)>(a.elements.data);
    const auto right = static_cast<decltype(sums)>(b.elements.data);
    for (int64_t r = 0; r < to.rows; ++r) {
      const float of_left = of_a[r], of_right = right ? of_b[r] : 0;
      for_each_vector(to.columns, [=](int64_t c, auto count) {
        const int64_t at = r * stride + c;
        const Floats term = load_up_to(left + at, count) * of_left;
        store_up_to(sums + at, right ? term + load_up_to(right + at, count) * of_right : term,
                    count);
      });
    }
  });
}

// ln x = 2 (z + z^3 / 3 + z^5 / 5 + ...) with z = (x - 1) / (x + 1). From 1 to 2, the terms that
// are left out add up to 1e-8.
BS_INLINE Floats log_from_1_to_2(Floats x) {
  const Floats z = (x - 1) / (x + 1);
  Floats series{};
  BS_UNROLL
  for (int power = 13; power > 0; power -= 2) series = series * (z * z) + 2.f / power;
  return z * series;
}

void shares(const float* lse_a, const float* lse_b, int64_t rows, float* of_a, float* of_b,
            float* lse) {
  for (int64_t r = 0; r < rows; r += kLanes) {
    const int64_t count = rows - r;
    const Floats a = load_up_to(lse_a + r, count), b = load_up_to(lse_b + r, count);
    const Floats top = max(b, a);
    const auto weight = [=](Floats x) { return x == -kInfinity ? Floats{} : exp(x - top); };
    const Floats weight_a = weight(a), weight_b = weight(b), sum = weight_a + weight_b;
    const Floats normalizer = sum == 0 ? Floats{} : 1 / sum;
    store_up_to(of_a + r, weight_a * normalizer, count);
    store_up_to(of_b + r, weight_b * normalizer, count);
    store_up_to(lse + r, top + log_from_1_to_2(sum), count);
  }
}

}  // namespace
}  // namespace blocksparse::cpu
