// The means that top_blocks compares: of the keys of each block, and of the queries of each row.
#pragma once

#include "kernels/cpu/micro/microkernels.h"
#include "kernels/cpu/runtime/parallel.h"
#include "kernels/cpu/selection/places.h"

namespace blocksparse::cpu {

// One worker's mean of rows of q or k, summed in their order.
class RowMean {
 public:
  // Rows have `columns` elements, which may run through several heads.
  RowMean(int64_t columns, const Microkernels& kernels, Executor& executor);

  // Adds `count` adjacent rows.
  void add(const Rows& rows, int first, int count);
  // Adds the keys that have a bit. No other is read.
  void add_keys(const Rows& rows, KeyPlaces::Keys keys);
  // Writes the mean of at least one row, in whole vectors, and starts anew.
  void take(float* mean);

 private:
  const ChoosingKernels& kernels_;
  int64_t columns_, count_ = 0;
  float* sums_;
};

// One worker's means of the queries that choose together.
class QueryMeans {
 public:
  QueryMeans(const TopBlocks& top, const Microkernels& kernels, Executor& executor)
      : op_(top.op), load_(kernels.floats.load_along), mean_(top.op.q.size, kernels, executor) {}

  // For some rows of ids. One without queries keeps what `to` held.
  void average(const Sequence& sequence, int first_row, int rows, Tile to);

 private:
  const Attention& op_;
  Arithmetic::Load load_;
  RowMean mean_;
};

// One worker's means of blocks of keys.
class BlockMeans {
 public:
  // How many blocks to average at once, where a row has `columns` elements of k.
  static int best_count(const Dense& k, int64_t columns);

  BlockMeans(const Dense& k, int64_t columns, const Microkernels& kernels, Executor& executor);

  // A row for each of up to best_count() blocks. It lasts until the next call.
  Tile average(const Rows& rows, const KeyPlaces::Keys* blocks, int count);

 private:
  const ChoosingKernels& kernels_;
  int block_size_;
  int64_t columns_;
  RowMean single_;
  Tile sums_, means_;
};

// The float32 means of up to kPlacesPerTask adjacent places, with a row for each.
struct SomeKeyMeans {
  int64_t key_head;  // counted through all samples
  int first_place;
  Patch rows;
};

// Reads the keys of all places once, in the order of memory, and hands their means to a function
// that make_use() returns for each worker.
template <class MakeUse>
void average_keys(const Dense& k, int64_t batch, const KeyPlaces& places,
                  const Microkernels& kernels, Executor& executor, MakeUse make_use) {
  // Heads that lie side by side are summed as one long row.
  const int64_t band = k.head_bytes == k.size * size_of(k.elements.dtype) ? k.heads : 1;
  const int step = BlockMeans::best_count(k, band * k.size);
  const int64_t parts = ceil_div(places.most(), step);
  const double keys = 1.0 * batch * k.heads * places.most() * k.axis.block_size;
  const auto make_worker = [&] {
    BlockMeans blocks(k, band * k.size, kernels, executor);
    return [&, blocks, use = make_use()](int64_t task) mutable {
      const int64_t key_head = task / parts * band, sample = key_head / k.heads;
      const int first = task % parts * step, count = std::min(step, places.count(sample) - first);
      if (count <= 0) return;
      const Tile means =
          blocks.average(k.rows(sample, key_head % k.heads), places.keys(sample) + first, count);
      for (int n = 0; n < count; n += kPlacesPerTask) {
        for (int64_t head = 0; head < band; ++head) {
          const Elements own{means.data + n * means.stride + head * k.size, DType::kFloat32};
          const Patch rows{own, means.stride, std::min(kPlacesPerTask, count - n), k.size};
          use(SomeKeyMeans{key_head + head, first + n, rows});
        }
      }
    };
  };
  parallel_for(executor, batch * k.heads / band * parts, kWorkPerAveragedElement * keys * k.size,
               make_worker);
}

}  // namespace blocksparse::cpu
