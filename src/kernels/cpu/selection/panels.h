// A row of words for each key head and place, stored as the second operand of a product.
#pragma once

#include <algorithm>

#include "kernels/cpu/micro/microkernels.h"
#include "kernels/cpu/runtime/executor.h"
#include "kernels/cpu/runtime/huge_pages.h"
#include "kernels/cpu/selection/places.h"

namespace blocksparse::cpu {

constexpr int kRowsPerProduct = 8;  // or a multiple

// Every float32 score comes from such a product, which adds its terms in order. So its bits do not
// depend on the other rows and columns, or on the way by which it was reached.
inline Product product_of(const Product::Term& term, int64_t a_stride, int rows, int64_t b_stride,
                          int64_t columns, Tile c) {
  Product product;
  product.terms = &term;
  product.rows = round_up(rows, kRowsPerProduct);
  product.columns = columns;
  product.a_stride = a_stride;
  product.b_stride = b_stride;
  product.c = c;
  return product;
}

class Panels {
 public:
  using Multiply = void (*)(const Product& product);

  // Key heads are counted through all samples.
  Panels(int64_t key_heads, int places, int64_t words, Multiply multiply,
         const Microkernels& kernels, Executor& executor)
      : kernels_(kernels),
        multiply_(multiply),
        words_(words),
        width_(clamp(round_up(places, kernels.lanes), kernels.lanes, kPanelPlaces)),
        panels_(ceil_div(places, width_)),
        data_(executor.scratch<float>(key_heads * panels_ * words * width_)) {
    ask_for_huge_pages(data_, key_heads * panels_ * words * width_ * sizeof(float));
  }

  // Takes up to kPlacesPerTask rows, for the places from a multiple of that on.
  void set(int64_t key_head, int first_place, const Patch& rows) const {
    kernels_.floats.load_transposed(rows, {at(key_head, first_place), width_});
  }

  // The products with `rows` queries, in the columns of those places and maybe of their neighbours.
  void score(int64_t key_head, Tile queries, int rows, PlaceRange places, Tile scores) const {
    const int64_t end = places.end;
    for (int64_t first = places.first - places.first % kernels_.lanes; first < end;
         first += width_ - first % width_) {
      const int64_t left = width_ - first % width_;
      const Product::Term term{queries.data, at(key_head, first), words_,
                               at(key_head, first + left < end ? first + left : first)};
      Product product = product_of(term, queries.stride, rows, width_,
                                   std::min(left, round_up(end - first, kernels_.lanes)),
                                   {scores.data + first, scores.stride});
      product.trickle = 1.f * sizeof(float) / product.rows;
      multiply_(product);
    }
  }

 private:
  static_assert(kPanelPlaces % kPlacesPerTask == 0);

  float* at(int64_t key_head, int64_t place) const {
    return data_ + (key_head * panels_ + place / width_) * words_ * width_ + place % width_;
  }

  const Microkernels& kernels_;
  Multiply multiply_;
  int64_t words_, width_, panels_;
  float* data_;  // [key heads, panels, words, width]
};

}  // namespace blocksparse::cpu
