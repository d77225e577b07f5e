#include "kernels/cpu/selection/means.h"

namespace blocksparse::cpu {

RowMean::RowMean(int64_t columns, const Microkernels& kernels, Executor& executor)
    : kernels_(kernels.choosing),
      columns_(columns),
      sums_(executor.scratch<float>(round_up(columns, kernels.lanes))) {
  std::fill_n(sums_, round_up(columns, kernels.lanes), 0.f);
}

void RowMean::add(const Rows& rows, int first, int count) {
  kernels_.add_rows({rows.at(first), rows.stride(), count, columns_}, sums_);
  count_ += count;
}

void RowMean::add_keys(const Rows& rows, KeyPlaces::Keys keys) {
  for (uint64_t bits = keys.bits; bits;) {
    const int first = __builtin_ctzll(bits);
    const uint64_t later = bits & (bits + (uint64_t{1} << first));
    add(rows, keys.row + first, 64 - __builtin_clzll(bits ^ later) - first);
    bits = later;
  }
}

void RowMean::take(float* mean) {
  kernels_.take_mean(sums_, columns_, count_, mean);
  count_ = 0;
}

void QueryMeans::average(const Sequence& sequence, int first_row, int rows, Tile to) {
  const Selection& wanted = op_.selection;
  if (wanted.queries_per_row == 1 && wanted.sharers == 1) {
    const Rows all = sequence.query_rows(op_.q);
    return load_({all.at(first_row), all.stride(), rows, op_.q.size}, to);
  }
  for (int n = 0; n < rows; ++n) {
    const Extent own =
        sequence.queries.within((first_row + n) * wanted.queries_per_row, wanted.queries_per_row);
    if (own.count == 0) continue;
    for (int64_t step = 0; step < wanted.sharers; ++step)
      mean_.add(sequence.sharer(step).query_rows(op_.q), own.row_of(own.first), own.count);
    mean_.take(to.data + n * to.stride);
  }
}

}  // namespace blocksparse::cpu
