#include "kernels/cpu/selection/means.h"

#include "kernels/cpu/runtime/tile_cache.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {

RowMean::RowMean(int64_t columns, const Microkernels& kernels, Executor& executor)
    : kernels_(kernels.choosing),
      columns_(columns),
      sums_(executor.scratch<float>(round_up(columns, kernels.lanes))) {
  std::fill_n(sums_, round_up(columns, kernels.lanes), 0.f);
}

void RowMean::add(const Rows& rows, int first, int count) {
  const Patch patch{rows.at(first), rows.stride(), count, columns_};
  kernels_.add_rows(&patch, 1, {sums_, 0});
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

int BlockMeans::best_count(const Dense& k, int64_t columns) {
  const int64_t block_bytes = k.axis.block_size * columns * size_of(k.elements.dtype);
  const int64_t run = ceil_div(kLeastSummedStreamBytes, std::max<int64_t>(block_bytes, 1));
  return round_up(clamp(kSummedStreams * run, 1, k.axis.blocks + 1), kPlacesPerTask);
}

BlockMeans::BlockMeans(const Dense& k, int64_t columns, const Microkernels& kernels,
                       Executor& executor)
    : kernels_(kernels.choosing),
      block_size_(k.axis.block_size),
      columns_(columns),
      single_(columns, kernels, executor) {
  const int64_t stride = tile_stride(columns, kernels.lanes);
  sums_ = {executor.scratch<float>(kSummedStreams * stride), stride};
  means_ = {executor.scratch<float>(best_count(k, columns) * stride), stride};
  std::fill_n(sums_.data, kSummedStreams * stride, 0.f);
}

// Each stream goes through its own run of the blocks.
Tile BlockMeans::average(const Rows& rows, const KeyPlaces::Keys* blocks, int count) {
  const int run = count / kSummedStreams;
  const auto mean = [&](int n) { return means_.data + n * means_.stride; };
  const auto average_alone = [&](int n) {
    single_.add_keys(rows, blocks[n]);
    single_.take(mean(n));
  };
  for (int step = 0; step < run; ++step) {
    Patch whole[kSummedStreams];
    int count_whole = 0;
    for (int n = step; n < run * kSummedStreams; n += run) {
      if (blocks[n].bits == first_bits(block_size_))
        whole[count_whole++] = {rows.at(blocks[n].row), rows.stride(), block_size_, columns_};
    }
    if (count_whole == kSummedStreams) {
      kernels_.add_rows(whole, kSummedStreams, sums_);
      for (int n = 0; n < kSummedStreams; ++n)
        kernels_.take_mean(sums_.data + n * sums_.stride, columns_, block_size_,
                           mean(step + n * run));
    } else {
      for (int n = step; n < run * kSummedStreams; n += run) average_alone(n);
    }
  }
  for (int n = run * kSummedStreams; n < count; ++n) average_alone(n);
  return means_;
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
