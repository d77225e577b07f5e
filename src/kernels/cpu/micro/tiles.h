// Moves data between tensors of any float type and float32 tiles.
#pragma once

#include "kernels/cpu/micro/patch.h"
#include "kernels/cpu/runtime/streaming.h"

namespace blocksparse::cpu {
namespace {

void load_tile(const Patch& from, Tile to) {
  with_rows(from, [to](const auto rows) {
    const int64_t done = rows.take_plain_rows([to](const auto* vector, int64_t r, int64_t c) {
      store(to.data + r * to.stride + c, load(vector));
    });
    for (int64_t r = done; r < rows.patch.rows; ++r) {
      const auto* row = rows.take(r);
      float* target = to.data + r * to.stride;
      if (!row) {
        std::memset(target, 0, round_up(rows.columns, kLanes) * sizeof(float));
        continue;
      }
      for_each_vector(rows.columns, [=](int64_t c, auto count) {
        store(target + c, load_up_to(row + c, count));
      });
    }
  });
}

BS_INLINE void store_rows(const Floats (&square)[kLanes], float* to, int64_t stride) {
  BS_UNROLL
  for (int i = 0; i < kLanes; ++i, to += stride) store(to, square[i]);
}

// Transposes [rows, columns] words, of which vector_at(row, column) gives a vector.
template <class VectorAt>
BS_INLINE void store_transposed(int64_t rows, int64_t columns, Tile to, VectorAt vector_at) {
  for (int64_t r = 0; r < rows; r += kLanes) {
    for (int64_t c = 0; c < columns; c += kLanes) {
      Floats square[kLanes];
      BS_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = r + i < rows ? vector_at(r + i, c) : Floats{};
      transpose(square);
      BS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (c + i < columns) store(to.data + (c + i) * to.stride + r, square[i]);
      }
    }
  }
}

// The same for elements that each make a word, and whole vectors of columns.
template <class T>
void transpose_words(const T* from, int64_t stride, int64_t rows, int64_t columns, Tile to) {
  for (int64_t r = 0; r < rows; r += kLanes) {
    for (int64_t c = 0; c < columns; c += kLanes) {
      Floats square[kLanes];
      const T* source = from + r * stride + c;
      BS_UNROLL
      for (int i = 0; i < kLanes; ++i, source += stride)
        square[i] = r + i < rows ? load(source) : Floats{};
      transpose(square);
      store_rows(square, to.data + c * to.stride + r, to.stride);
    }
  }
}

void load_transposed_tile(const Patch& from, Tile to) {
  with_type(from.elements, [=](const auto* source) {
    if (from.columns % kLanes == 0)
      return transpose_words(source, from.stride, from.rows, from.columns, to);
    store_transposed(from.rows, from.columns, to, [=](int64_t r, int64_t c) {
      return load_up_to(source + r * from.stride + c, from.columns - c);
    });
  });
}

void gather_transposed(Tile from, const uint32_t* numbers, int rows, int64_t words, Tile to,
                       Tile copy) {
  for (int r = 0; r < rows; r += kLanes) {
    const float* sources[kLanes];
    BS_UNROLL
    for (int i = 0; i < kLanes; ++i) sources[i] = from.data + numbers[r + i] * from.stride;
    for (int64_t c = 0; c < words; c += kLanes) {
      Floats square[kLanes];
      BS_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load(sources[i] + c);
      if (copy.data) store_rows(square, copy.data + r * copy.stride + c, copy.stride);
      transpose(square);
      store_rows(square, to.data + c * to.stride + r, to.stride);
    }
  }
}

BS_INLINE Floats scaled(const float* from, float factor) {
  return factor == 0 ? Floats{} : load(from) * factor;
}

template <class T>
BS_INLINE void stream_row(const float* from, float factor, int64_t columns, T* to) {
  constexpr int kPerLine = kCacheLine / sizeof(T), kPerStore = kStreamedBytes / sizeof(T);
  for (int64_t first = 0; first < columns; first += kPerLine) {
    alignas(kCacheLine) T line[kPerLine];
    BS_UNROLL
    for (int c = 0; c < kPerLine; c += kLanes) store(line + c, scaled(from + first + c, factor));
    BS_UNROLL
    for (int c = 0; c < kPerLine; c += kPerStore) stream(to + first + c, line + c);
  }
}

void store_tile(Tile from, const Patch& to, const float* factors) {
  with_rows(to, [=](const auto rows) {
    const auto factor_of = [factors](int64_t r) { return factors ? factors[r] : 1; };
    const int64_t done = rows.take_plain_rows([=](auto* vector, int64_t r, int64_t c) {
      store(vector, scaled(from.data + r * from.stride + c, factor_of(r)));
    });
    for (int64_t r = done; r < rows.patch.rows; ++r) {
      auto* row = rows.take(r);
      if (!row) continue;
      const float *source = from.data + r * from.stride, factor = factor_of(r);
      if (rows.patch.is_streamed) {
        stream_row(source, factor, rows.columns, row);
        continue;
      }
      for_each_vector(rows.columns, [=](int64_t c, auto count) {
        store_up_to(row + c, scaled(source + c, factor), count);
      });
    }
  });
}

}  // namespace
}  // namespace blocksparse::cpu
