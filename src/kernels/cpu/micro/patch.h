// The rows of a Patch.
#pragma once

#include "kernels/cpu/micro/microkernels.h"
#include "kernels/cpu/micro/vector.h"

namespace blocksparse::cpu {
namespace {

// Prefetches as it goes, since the hardware does not follow short rows that lie far apart.
template <class T>
struct PatchRows {
  T* first;
  const Patch patch;  // a copy, which no store can alias
  const int64_t columns = patch.columns;
  const bool fetches;

  BS_INLINE PatchRows(T* first, const Patch& patch)
      : first(first),
        patch(patch),
        fetches(!patch.is_streamed && (patch.numbers || patch.stride != patch.columns)) {
    for (int r = 1; r < kRowsAhead; ++r) fetch(r);
  }

  // Null for a row that is not there. Rows are to be taken in order.
  BS_INLINE T* take(int64_t r) const {
    fetch(r + kRowsAhead);
    return at(r);
  }

  // Calls visit(address, row, column) for each vector of the first rows, and returns how many rows
  // those were: all but the last few, or none if they are picked or not whole vectors. It takes
  // several rows together, since the loop over a short one costs more than its work.
  template <class Visit>
  BS_INLINE int64_t take_plain_rows(Visit visit) const {
    if (patch.numbers || patch.is_streamed || columns % kLanes != 0) return 0;
    int64_t r = 0;
    for (; r + kRowsAhead <= patch.rows; r += kRowsAhead) {
      const int64_t ahead = r + kRowsAhead < patch.rows ? kRowsAhead * patch.stride : 0;
      for (int64_t c = 0; c < columns; c += kLanes) {
        BS_UNROLL
        for (int n = 0; n < kRowsAhead; ++n) {
          T* vector = first + (r + n) * patch.stride + c;
          prefetch<Cache::kL1>(vector, ahead * sizeof(T));
          visit(vector, r + n, c);
        }
      }
    }
    return r;
  }

 private:
  BS_INLINE T* at(int64_t r) const {
    if (r >= patch.rows) return nullptr;
    if (!patch.numbers) return first + r * patch.stride;
    return patch.present >> r & 1 ? first + patch.numbers[r] * patch.stride : nullptr;
  }

  BS_INLINE void fetch(int64_t r) const {
    if (!fetches) return;
    if (const T* row = at(r)) prefetch_row<Cache::kL1>(row, 0, columns * sizeof(T));
  }
};

// Calls `body` with the PatchRows of the elements' own type.
template <class Body>
BS_INLINE void with_rows(const Patch& patch, Body body) {
  with_type(patch.elements, [&](auto* first) { body(PatchRows(first, patch)); });
}

}  // namespace
}  // namespace blocksparse::cpu
