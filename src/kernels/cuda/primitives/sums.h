// A warp's results of the tensor cores: 16 rows of float32, and operations on whole rows.
#pragma once

#include "kernels/cuda/primitives/lanes.h"

namespace blocksparse::cuda {

// One of a lane's values: in row 8 * half + quad_index(), and column 8 * unit + column_in_unit().
struct Cell {
  int unit, half, odd;

  BS_DEVICE int column_in_unit() const { return 2 * index_in_quad() + odd; }
  // Its place in a mask of cells, which has four bits for each unit.
  BS_DEVICE int bit() const { return 4 * unit + 2 * half + odd; }
};

// A number for each of a lane's two rows.
struct PerRow {
  float at[2];

  BS_DEVICE float& operator[](int half) { return at[half]; }
  BS_DEVICE float operator[](int half) const { return at[half]; }
  BS_DEVICE void operator+=(PerRow other) { *this = {{at[0] + other[0], at[1] + other[1]}}; }
};

template <int kColumns>
struct Sums {
  static constexpr int kUnits = kColumns / 8;

  float at[kUnits][4] = {};

  BS_DEVICE float& operator[](Cell cell) { return at[cell.unit][2 * cell.half + cell.odd]; }
  BS_DEVICE float operator[](Cell cell) const { return at[cell.unit][2 * cell.half + cell.odd]; }

  template <class Visit>
  static BS_DEVICE void for_each_cell(Visit visit) {
    BS_UNROLL
    for (int bit = 0; bit < 4 * kUnits; ++bit) visit(Cell{bit / 4, bit / 2 % 2, bit % 2});
  }

  // Replaces each value x by change(x, its row's half).
  template <class Change>
  BS_DEVICE void map(Change change) {
    for_each_cell([&](Cell cell) { (*this)[cell] = change((*this)[cell], cell.half); });
  }

  BS_DEVICE void scale_rows(PerRow factors) {
    map([&](float x, int half) { return x * factors[half]; });
  }

  // Puts `others` in place of the cells that are not in the mask.
  BS_DEVICE void keep(uint32_t mask, float others) {
    for_each_cell([&](Cell cell) {
      if (!(mask >> cell.bit() & 1)) (*this)[cell] = others;
    });
  }

  // These two cover this lane's cells alone. The maximum ignores NaN.
  BS_DEVICE PerRow row_maxima() const {
    return reduce_rows([](float a, float b) { return fmaxf(a, b); });
  }
  BS_DEVICE PerRow row_sums() const {
    return reduce_rows([](float a, float b) { return a + b; });
  }

 private:
  template <class Combine>
  BS_DEVICE PerRow reduce_rows(Combine combine) const {
    float chains[4] = {at[0][0], at[0][1], at[0][2], at[0][3]};  // that do not wait for each other
    BS_UNROLL
    for (int bit = 4; bit < 4 * kUnits; ++bit)
      chains[bit % 4] = combine(chains[bit % 4], at[bit / 4][bit % 4]);
    return {{combine(chains[0], chains[1]), combine(chains[2], chains[3])}};
  }
};

}  // namespace blocksparse::cuda
