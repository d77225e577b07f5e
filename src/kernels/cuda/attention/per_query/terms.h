// What each chosen block adds to a row of the output, or of the queries' gradient.
#pragma once

#include "kernels/cuda/attention/per_query/lists.h"
#include "kernels/cuda/primitives/piece.h"
#include "kernels/cuda/primitives/sums.h"

namespace blocksparse::cuda::per_query {

// The numbers of one row's terms, in the order of their blocks.
struct TermsOfRow {
  uint32_t first, step, count;

  // A row past the chunk's has none.
  BS_DEVICE TermsOfRow(const Chunk& chunk, const Lists& lists, int head, uint32_t row)
      : step(chunk.sharers.value()) {
    const uint32_t chooser = head * chunk.choosers() + chunk.sharers.quotient(row);
    first = chooser * chunk.count.value() * step + chunk.sharers.remainder(row);
    count = row < chunk.rows() ? load_global<uint32_t>(lists.block_counts + chooser) : 0;
  }

  BS_DEVICE uint32_t at(uint32_t n) const { return first + n * step; }
};

// Each 32 columns of a term lie as the tensor cores leave them: a piece of 8 for each lane of a
// quad, with two columns of each unit. Only their sum is put in order.
template <class Variant>
struct Terms {
  static constexpr int kSize = Variant::kSize;
  // The kernels that add terms up have a lane for each piece.
  static constexpr int kLanes = kSize / 8, kThreads = 256, kRowsPerTask = kThreads / kLanes;

  float* values;  // [terms, kSize]
  int size;       // the columns that count

  static Grid grid(const Chunk& chunk) {
    return {1, chunk.heads, ceil_div(chunk.rows(), kRowsPerTask)};
  }
  static BS_DEVICE uint32_t own_row(HeadTask task) {
    return task.part * kRowsPerTask + thread_index() / kLanes;
  }
  static BS_DEVICE int own_column() { return thread_index() % kLanes * 8; }

  // One of this lane's two rows of `sums`, which start at `first_column`.
  template <int kColumns>
  BS_DEVICE void store(uint32_t term, int first_column, const Sums<kColumns>& sums,
                       int half) const {
    BS_UNROLL
    for (int column = 0; column < kColumns; column += 32) {
      if (first_column + column >= size) break;
      Eight x;
      BS_UNROLL
      for (int n = 0; n < 8; ++n) x.at[n] = sums[Cell{column / 8 + n / 2, half, n % 2}];
      store_wide(at(term, first_column + 8 * index_in_quad()) + column, x);
    }
  }

  // The 8 columns from own_column() on, of the sum of factor(term) times each term. All lanes take
  // part.
  template <class Factor>
  BS_DEVICE Eight sum(const TermsOfRow& row, Factor factor) const {
    const uint32_t count = own_column() / 32 * 32 < size ? row.count : 0;
    Eight total{};
    BS_UNROLL_BY(4)
    for (uint32_t n = 0; n < count; ++n) {
      const Eight x = load_wide(at(row.at(n), own_column()));
      const float weight = factor(row.at(n));
      BS_UNROLL
      for (int i = 0; i < 8; ++i) total.at[i] += weight * x.at[i];
    }
    return in_order(total);
  }

 private:
  BS_DEVICE Elements at(uint32_t term, int column) const {
    return {values + int64_t{term} * kSize + column, DType::kFloat32};
  }

  // Transposes the quad's 4 x 4 pairs of columns.
  static BS_DEVICE Eight in_order(Eight x) {
    BS_UNROLL
    for (int bit = 1; bit < 4; bit *= 2) {
      const bool is_upper = index_in_quad() & bit;
      BS_UNROLL
      for (int n = 0; n < 8; ++n) {
        if (n / 2 & bit) continue;
        const float low = x.at[n], high = x.at[n + 2 * bit];
        const float received = exchange(is_upper ? low : high, bit);
        x.at[n] = is_upper ? received : low;
        x.at[n + 2 * bit] = is_upper ? high : received;
      }
    }
    return x;
  }
};

}  // namespace blocksparse::cuda::per_query
