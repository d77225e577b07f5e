// What a backward kernel must know of a query before it walks along the keys.
#pragma once

#include "kernels/cuda/attention/walk/group.h"

namespace blocksparse::cuda {

// The four lanes of a quad work together.
template <class Tiles>
BS_DEVICE QueryStatistics statistics_of(const Sequence& sequence, const Seat& seat,
                                        const Dense& d_outs, const float* d_lse) {
  using Access = typename Tiles::Access;
  const Attention& op = sequence.op();
  const Elements out = sequence.query_rows(op.out).at(seat.row);
  const Elements d_out = sequence.query_rows(d_outs).at(seat.row);
  const int size = seat.exists ? op.out.size : 0;
  float dot = 0;
  BS_UNROLL_BY(Tiles::kPlain ? Tiles::kSize / 32 : 1)
  for (int first = 0; first < Tiles::kSize; first += 32) {
    const int column = first + 8 * index_in_quad(), count = size - column;
    if (count > 0) dot += Access::load(out, column, count).dot(Access::load(d_out, column, count));
  }
  dot = sum_of_lanes(4, dot);
  if (!seat.exists) return QueryStatistics::blind();
  const int64_t index = sequence.lse_index(seat.row);
  return QueryStatistics::of(load_global<float>(op.lse + index), load_global<float>(d_lse + index),
                             dot);
}

// The factor of a query's weights, from this lane's part of their sum. All lanes take part.
BS_DEVICE float correction_of(const QueryStatistics& query, float weights) {
  const float sum = sum_of_lanes(4, weights);
  return query.is_coarse() ? QueryStatistics::correction(sum) : 1;
}

}  // namespace blocksparse::cuda
