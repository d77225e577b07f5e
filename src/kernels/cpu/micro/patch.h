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
