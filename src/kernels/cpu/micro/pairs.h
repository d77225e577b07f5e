// Operands for bfloat16 dot products, in which a word holds two neighbours along the depth.
#pragma once

#include "kernels/cpu/micro/tiles.h"
#include "kernels/cpu/micro/weights.h"

namespace blocksparse::cpu {
namespace {

// An instruction set that has them defines these. `a` then `b`, rounded, in one vector:
BS_INLINE Floats pair_neighbors(Floats a, Floats b);
// Lane i holds lane i of `a` in its low half and of `b` in its high half:
BS_INLINE Floats pair_lanes(Floats a, Floats b);

// The words that start at an even `column` of a row.
template <class T>
BS_INLINE Floats load_pairs(const T* row, int64_t column, int64_t columns) {
  if (std::is_same_v<T, BFloat16> && columns - column >= 2 * kLanes)
    return read<Floats>(row + column);
  const int64_t second = column + kLanes;
  return pair_neighbors(load_up_to(row + column, columns - column),
                        second < columns ? load_up_to(row + second, columns - second) : Floats{});
}

void load_pairs_along(const Patch& from, Tile to) {
  if (from.elements.dtype == DType::kBFloat16 && (from.columns | from.stride) % 2 == 0) {
    // Its rows hold the words already.
    return load_tile({{from.elements.data, DType::kFloat32},
                      from.stride / 2,
                      from.rows,
                      from.columns / 2,
                      from.numbers,
                      from.present},
                     to);
  }
  with_rows(from, [to](const auto rows) {
    const int64_t columns = rows.columns;
    for (int64_t r = 0; r < rows.patch.rows; ++r) {
      const auto* row = rows.take(r);
      for (int64_t c = 0; c < columns; c += 2 * kLanes)
        store(to.data + r * to.stride + c / 2, row ? load_pairs(row, c, columns) : Floats{});
    }
  });
}

void load_pairs_across(const Patch& from, Tile to) {
  with_rows(from, [to](const auto rows) {
    const int64_t columns = rows.columns;
    for (int64_t r = 0; r < rows.patch.rows; r += 2) {
      const auto *even = rows.take(r), *odd = rows.take(r + 1);
      for (int64_t c = 0; c < columns; c += kLanes) {
        const auto part = [=](auto* row) {
          return row ? load_up_to(row + c, columns - c) : Floats{};
        };
        store(to.data + r / 2 * to.stride + c, pair_lanes(part(even), part(odd)));
      }
    }
  });
}

void load_pairs_transposed(const Patch& from, Tile to) {
  with_type(from.elements, [=](const auto* source) {
    store_transposed(from.rows, ceil_div(from.columns, 2), to, [=](int64_t r, int64_t word) {
      return load_pairs(source + r * from.stride, 2 * word, from.columns);
    });
  });
}

// In the form of load_pairs_across. They fill the first half of the panel, whose scores have been
// read by then.
template <>
struct Weights<BFloat16> {
  static BS_INLINE void put(float* panel, int, int lane, int64_t at, Floats a, Floats b) {
    store(panel + ((at + lane) >> 1), pair_lanes(a, b));
  }
};

}  // namespace
}  // namespace blocksparse::cpu
