// The checks of offsets, bounds and pages, on values that Python holds.
#pragma once

#include <pybind11/numpy.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "kernels/common/attention/place_checks.h"

namespace blocksparse::python {

using Integers = std::vector<int64_t>;

// Offsets of the wrong count are left to the op. No bounds are an empty list.
inline void check_known_side(int64_t rows, int limit, const Integers& offsets,
                             const Integers& bounds, bool has_keys, bool has_layout,
                             bool allows_negative_offsets) {
  const size_t sequences = bounds.empty() ? offsets.size() : bounds.size() - 1;
  const bool varies = offsets.size() == sequences, fits = varies || offsets.size() == 1;
  const Side side{static_cast<int>(std::clamp<int64_t>(rows, 0, INT32_MAX)), limit,
                  PerSequence{fits ? offsets.data() : nullptr, 0, true, varies},
                  bounds.empty() ? nullptr : bounds.data(), nullptr};
  check_side(side, sequences, {has_keys, has_layout, allows_negative_offsets});
}

// A table has a row for each length, and room for `limit` keys in it.
inline void check_known_pages(
    const Integers& lengths, int limit, bool has_layout,
    const std::optional<pybind11::array_t<int64_t, pybind11::array::c_style>>& table, int64_t count,
    int size) {
  check_side({0, limit, {}, nullptr, lengths.data()}, lengths.size(), {true, has_layout, false});
  if (table)
    check_pages({table->data(), table->shape(1), count, size}, lengths.data(), lengths.size());
}

}  // namespace blocksparse::python
