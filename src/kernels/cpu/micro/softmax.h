// The softmax of one row of blocks, and its gradient.
#pragma once

#include "kernels/cpu/micro/exp.h"
#include "kernels/cpu/micro/microkernels.h"

namespace blocksparse::cpu {
namespace {

// Kahan's sum: a plain one drifts past the promised accuracy over a million keys.
struct Sum {
  Floats total{}, excess{};

  BS_INLINE void add(Floats x) {
    const Floats step = x - excess, next = total + step;
    excess = (next - total) - step;
    total = next;
  }
};

// Where a vector of a strip lies.
struct Place {
  int row;         // within the strip
  int column;      // within the block
  int64_t block;   // within the row of blocks
  int64_t packed;  // in the packed tensors
  int64_t strip;   // in the strip's own memory
};

template <class Visit>
BS_INLINE void for_each_vector(const BlockRow& row, int first_row, Visit visit) {
  const int size = row.block_size;
  const int64_t count = row.count;
  for (int64_t block = 0, strip = 0; block < count; ++block) {
    for (int column = 0; column < size; column += kLanes, strip += kStripRows * kLanes) {
      const int64_t packed = (block * size + first_row) * size + column;
      BS_UNROLL
      for (int r = 0; r < kStripRows; ++r) {
        visit(Place{r, column, block, packed + r * size, strip + r * kLanes});
      }
    }
  }
}

// A strip hops from block to block, which the hardware does not foresee. So each strip fetches its
// share of the memory that follows the row, in order.
BS_INLINE void prefetch_next_row(Elements x, const BlockRow& row, int first_row, Place at) {
  const int64_t element = row.count * row.block_size * (row.block_size + first_row) + at.strip;
  prefetch(x.data, element * size_of(x.dtype));
}

void softmax(const BlockRow& row, const uint64_t* const* visible, Elements x, Elements y,
             float* strip) {
  const float scale = row.scale;
  for (int first = 0; first < row.block_size; first += kStripRows) {
    Floats top[kStripRows];
    for (Floats& value : top) value = splat(-kInfinity);
    with_type(x, [&](const auto* scores) {
      for_each_vector(row, first, [&](Place at) {
        Floats score = load(scores + at.packed) * scale;
        if (const uint64_t* words = visible[at.block]) {
          score = where_bits(words[first + at.row] >> at.column, score, -kInfinity, Lanes{});
        }
        store(strip + at.strip, score);
        top[at.row] = max(score, top[at.row]);  // ignores NaN, which then spoils the sum
      });
    });
    for (Floats& value : top) {
      value = across_lanes(value, [](Floats a, Floats b) { return max(a, b); });
      value = value == -kInfinity ? Floats{} : value;
    }

    Sum sums[kStripRows];
    for_each_vector(row, first, [&](Place at) {
      prefetch_next_row(x, row, first, at);
      const Floats weight = exp(load(strip + at.strip) - top[at.row]);
      store(strip + at.strip, weight);
      sums[at.row].add(weight);
    });

    Floats inverse[kStripRows];
    for (int r = 0; r < kStripRows; ++r) inverse[r] = 1.0f / sum_of_lanes(sums[r].total);
    with_type(y, [&](auto* weights) {
      for_each_vector(row, first, [&](Place at) {
        const Floats weight = load(strip + at.strip);
        store(weights + at.packed, weight == 0 ? Floats{} : weight * inverse[at.row]);
      });
    });
  }
}

template <class In, class Out>
void softmax_grad_strip(const BlockRow& row, int first, Elements dy_elements, Elements y_elements,
                        Out* dx) {
  const In* dy = static_cast<const In*>(dy_elements.data);
  const In* y = static_cast<const In*>(y_elements.data);
  const float scale = row.scale;
  Sum sums[kStripRows];
  for_each_vector(row, first, [&](Place at) {
    const Floats weight = load(y + at.packed);
    sums[at.row].add(weight == 0 ? Floats{} : weight * load(dy + at.packed));
  });
  Floats mean[kStripRows];
  for (int r = 0; r < kStripRows; ++r) mean[r] = sum_of_lanes(sums[r].total);
  for_each_vector(row, first, [&](Place at) {
    prefetch_next_row(dy_elements, row, first, at);
    prefetch_next_row(y_elements, row, first, at);
    const Floats weight = load(y + at.packed);
    const Floats slope = scale * weight * (load(dy + at.packed) - mean[at.row]);
    store(dx + at.packed, weight == 0 ? Floats{} : slope);
  });
}

void softmax_grad(const BlockRow& row, Elements dy, Elements y, Elements dx) {
  with_type(y, [&](auto* in) {
    with_type(dx, [&](auto* out) {
      for (int first = 0; first < row.block_size; first += kStripRows) {
        softmax_grad_strip<std::remove_pointer_t<decltype(in)>>(row, first, dy, y, out);
      }
    });
  });
}

}  // namespace
}  // namespace blocksparse::cpu
