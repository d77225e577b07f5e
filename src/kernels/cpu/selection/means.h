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
  const int64_t stride = round_up(band * k.size, kernels.lanes);
  const int64_t parts = ceil_div(places.most(), kPlacesPerTask);
  const double keys = 1.0 * batch * k.heads * places.most() * k.axis.block_size;
  const auto make_worker = [&] {
    return [&, use = make_use(), mean = RowMean(band * k.size, kernels, executor),
            means = executor.scratch<float>(kPlacesPerTask * stride)](int64_t task) mutable {
      const int64_t key_head = task / parts * band, sample = key_head / k.heads;
      const int first = task % parts * kPlacesPerTask;
      const int count = std::min(kPlacesPerTask, places.count(sample) - first);
      const Rows rows = k.rows(sample, key_head % k.heads);
      for (int n = 0; n < count; ++n) {
        mean.add_keys(rows, places.keys(sample, first + n));
        mean.take(means + n * stride);
      }
      for (int64_t head = 0; count > 0 && head < band; ++head) {
        const Elements own{means + head * k.size, DType::kFloat32};
        use(SomeKeyMeans{key_head + head, first, {own, stride, count, k.size}});
      }
    };
  };
  parallel_for(executor, batch * k.heads / band * parts, kWorkPerAveragedElement * keys * k.size,
               make_worker);
}

}  // namespace blocksparse::cpu
