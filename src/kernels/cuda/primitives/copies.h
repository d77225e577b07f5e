// Fills tiles from global memory.
#pragma once

#include <algorithm>

#include "kernels/common/core/dense.h"
#include "kernels/cuda/primitives/piece.h"
#include "kernels/cuda/primitives/tile.h"

namespace blocksparse::cuda {

template <class T>
constexpr int kChunkElements = kChunkBytes / sizeof(T);

// Whether rows can be copied as they are, in whole chunks and without waiting for them.
template <class T>
bool is_copyable(const Dense& dense) {
  const int64_t strides = dense.sample_bytes | dense.row_bytes | dense.head_bytes;
  return dense.elements.dtype == kDTypeOf<T> && is_aligned(dense.elements.data) &&
         dense.size % kChunkElements<T> == 0 && strides % kChunkBytes == 0 &&
         dense.row_bytes <= INT32_MAX;
}

template <class T>
bool are_copyable(std::initializer_list<Dense> tensors) {
  return std::all_of(tensors.begin(), tensors.end(), is_copyable<T>);
}

// The slow way to fill a chunk, for any type, alignment and count. What does not exist is 0.
template <class T>
BS_DEVICE void convert_chunk(int address, Elements from, int64_t count) {
  const int wanted = count <= 0 ? 0 : count < kChunkElements<T> ? count : kChunkElements<T>;
  store_shared(address, encode(load({from, wanted}), 0, kDTypeOf<T>));
}

// Copies kUnits units of a tensor's rows, from anywhere in it, into a tile of kColumns.
//
// All that a thread copies lies in one unit, so a step needs one lookup, and then only adds
// strides.
template <class T, int kColumns, int kUnits, int kThreads, class Order = RowOrder>
class UnitCopier {
 public:
  using Target = Tile<kColumns * sizeof(T), Order>;

  BS_DEVICE UnitCopier(Rows rows, bool is_copyable)
      : rows_{{rows.at(own_row()).plus_bytes(own_byte()).data, rows.first.dtype},
              rows.stride_bytes,
              rows.size},
        is_copyable_(is_copyable) {}

  static BS_DEVICE int own_unit(uint32_t thread = thread_index()) {
    return thread / kThreadsPerUnit;
  }

  // Starts this thread's part of its unit, which begins at that row and column of the tensor. Rows
  // without a bit in `existing`, and columns past the tensor's size, become 0.
  BS_DEVICE void start(Target tile, int first_row, uint32_t existing, int first_column = 0) const {
    if (is_copyable_) return copy(tile, first_row, existing, first_column);
    convert(tile, first_row, existing, first_column);
  }

  // The same rows of two tensors that are both copyable or both not. Behind one branch, the two
  // share the work of finding their places.
  BS_DEVICE void start_with(const UnitCopier& other, Target tile, Target others_tile, int first_row,
                            uint32_t existing) const {
    if (is_copyable_) {
      copy(tile, first_row, existing, 0);
      other.copy(others_tile, first_row, existing, 0);
    } else {
      convert(tile, first_row, existing, 0);
      other.convert(others_tile, first_row, existing, 0);
    }
  }

  BS_DEVICE void skip(int64_t bytes) { rows_.first = rows_.first.plus_bytes(bytes); }

  // In place of `start`. All bits set are a NaN in every type.
  static BS_DEVICE void fill_with_nan(Target tile) {
    for_each_own_chunk(
        tile, [](int address, int, int) { store_shared(address, uint4{~0u, ~0u, ~0u, ~0u}); });
  }

 private:
  static constexpr int kBytes = sizeof(T), kThreadsPerUnit = kThreads / kUnits;
  // Eight adjacent threads take a span of a row.
  static constexpr int kOwnRows = 8 * kUnitRows / kThreadsPerUnit;

  static BS_DEVICE int own_row(uint32_t thread = thread_index()) {
    return thread % kThreadsPerUnit / 8 * kOwnRows;
  }
  static BS_DEVICE int own_byte(uint32_t thread = thread_index()) {
    return thread % 8 * kChunkBytes;
  }

  BS_DEVICE void copy(Target tile, int first_row, uint32_t existing, int first_column) const {
    const auto place = tile.place(kUnitRows * own_unit() + own_row(), own_byte());
    const int stride = rows_.stride_bytes;
    const void* from =
        advance(rows_.first.plus_bytes(first_column * kBytes).data, first_row, stride);
    const int own_bytes = (static_cast<int>(rows_.size) - first_column) * kBytes - own_byte();
    BS_UNROLL
    for (int span = 0; span < kColumns * kBytes; span += kSpanBytes) {
      // For a single row, one instruction tests a mask that is the same in all steps.
      const bool has_span = span < own_bytes;
      const uint32_t rows = kOwnRows == 1 ? existing & has_span << own_row()
                            : has_span    ? existing >> own_row()
                                          : 0;
      BS_UNROLL
      for (int r = 0; r < kOwnRows; ++r) {
        const void* row = r == 0 ? from : advance(from, r, stride);
        copy_async<kChunkBytes>(place.moved(r, span), static_cast<const char*>(row) + span,
                                kOwnRows == 1 ? rows : rows & 1 << r);
      }
    }
  }

  // For the rare paths: calls visit(its address, its row in the unit, its byte in the row).
  template <class Visit>
  static BS_DEVICE void for_each_own_chunk(Target tile, Visit visit) {
    const uint32_t thread = opaque(thread_index());
    BS_NO_UNROLL
    for (int chunk = 0; chunk < kOwnRows * kColumns * kBytes / kSpanBytes; ++chunk) {
      const int row = own_row(thread) + chunk % kOwnRows;
      const int byte = own_byte(thread) + chunk / kOwnRows * kSpanBytes;
      visit(tile.address(kUnitRows * own_unit(thread) + row, byte), row, byte);
    }
  }

  BS_DEVICE void convert(Target tile, int first_row, uint32_t existing, int first_column) const {
    for_each_own_chunk(tile, [&](int address, int row, int byte) {
      const int column = first_column + byte / kBytes;
      convert_chunk<T>(
          address, rows_.at(first_row + row % kOwnRows).plus_bytes(-(byte % kSpanBytes)) + column,
          existing >> row & 1 ? rows_.size - column : 0);
    });
  }

  Rows rows_;  // from own_row() and own_byte() on
  bool is_copyable_;
};

}  // namespace blocksparse::cuda
