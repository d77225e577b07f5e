#include "kernels/cpu/top_blocks_means.h"

#include "kernels/cpu/parallel.h"

namespace blocksparse::cpu {
namespace {

// Whole register tiles on every instruction set, and few enough for the L1 cache.
constexpr int kPanelPlaces = 96;
constexpr int kPlacesPerTask = 16;  // a cache line of each row of a panel
constexpr int kSummedTogether = 4;  // columns; a vector has at least as many lanes

}  // namespace

RowMean::RowMean(int64_t size, const Microkernels& kernels, Executor& executor)
    : load_(kernels.floats.load_along), size_(size) {
  const int64_t stride = round_up(size, kernels.lanes);
  rows_ = {executor.scratch<float>(kMostBlockSize * stride), stride};
  sum_ = executor.scratch<float>(stride);
  std::fill_n(sum_, stride, 0.f);
}

void RowMean::add(const Rows& rows, int first, int count) {
  load_({rows.at(first), rows.stride(), count, size_}, rows_);
  for (int64_t column = 0; column < size_; column += kSummedTogether) {
    float sums[kSummedTogether];
    std::copy_n(sum_ + column, kSummedTogether, sums);
    for (int row = 0; row < count; ++row) {
      for (int n = 0; n < kSummedTogether; ++n)
        sums[n] += rows_.data[row * rows_.stride + column + n];
    }
    std::copy_n(sums, kSummedTogether, sum_ + column);
  }
  count_ += count;
}

void RowMean::take(float* mean, int64_t stride) {
  for (int64_t column = 0; column < size_; ++column) mean[column * stride] = sum_[column] / count_;
  std::fill_n(sum_, rows_.stride, 0.f);
  count_ = 0;
}

KeyMeans::KeyMeans(const TopBlocks& top, const Microkernels& kernels, Executor& executor)
    : op_(top.op),
      kernels_(kernels),
      key_blocks_(top.key_blocks()),
      width_(clamp(round_up(key_blocks_, kernels.lanes), kernels.lanes, kPanelPlaces)),
      panels_(ceil_div(key_blocks_, width_)),
      blocks_(executor.scratch<int>(op_.batch * key_blocks_)),
      places_before_(executor.scratch<int>(op_.batch * (key_blocks_ + 1))) {
  const int64_t heads = op_.k.heads, floats = op_.batch * heads * room() * op_.k.size;
  values_ = executor.scratch<float>(floats);
  std::fill_n(values_, floats, 0.f);
  for (int64_t sample = 0; sample < op_.batch; ++sample) list_blocks(Sequence(op_, sample, 0));

  // A task takes all heads, which mostly lie side by side.
  const int64_t parts = ceil_div(key_blocks_, kPlacesPerTask);
  constexpr double kWorkPerElement = 16;  // the wait for memory
  const double work = kWorkPerElement * op_.batch * op_.k.axis.length * heads * op_.k.size;
  parallel_for(executor, op_.batch * parts, work, [&] {
    return [&, mean = RowMean(op_.k.size, kernels, executor)](int64_t task) mutable {
      const int64_t sample = task / parts;
      const int first = task % parts * kPlacesPerTask;
      const int end = std::min(first + kPlacesPerTask, places_before(sample, key_blocks_));
      for (int place = first; place < end; ++place) {
        for (int64_t head = 0; head < heads; ++head)
          average(Sequence(op_, sample, head * op_.heads_per_key_head), place, mean);
      }
    };
  });
}

void KeyMeans::score(const Sequence& sequence, Tile queries, int rows, int places,
                     Tile scores) const {
  for (int first = 0; first < places; first += width_) {
    const Product::Term term{queries.data, at(sequence, first), op_.k.size};
    Product product;
    product.terms = &term;
    product.rows = rows;
    product.columns = std::min(width_, round_up(places - first, kernels_.lanes));
    product.a_stride = queries.stride;
    product.b_stride = width_;
    product.c = {scores.data + first, scores.stride};
    kernels_.floats.multiply(product);
  }
}

void KeyMeans::list_blocks(const Sequence& sequence) {
  const int size = op_.block_size();
  int* before = places_before_ + sequence.sample * (key_blocks_ + 1);
  int places = 0;
  for (int block = 0; block < key_blocks_; ++block) {
    before[block] = places;
    if (sequence.real_keys(block * size, size))
      blocks_[sequence.sample * key_blocks_ + places++] = block;
  }
  before[key_blocks_] = places;
}

void KeyMeans::average(const Sequence& sequence, int place, RowMean& mean) {
  const int size = op_.block_size(), start = blocks(sequence.sample)[place] * size;
  // Run by run, so that no hidden key is read.
  for (uint64_t left = sequence.real_keys(start, size); left;) {
    const int first = __builtin_ctzll(left);
    const uint64_t later = left & (left + (uint64_t{1} << first));
    mean.add(sequence.key_rows(op_.k), sequence.keys.row_of(start + first),
             __builtin_popcountll(left ^ later));
    left = later;
  }
  mean.take(at(sequence, place), width_);
}

float* KeyMeans::at(const Sequence& sequence, int place) const {
  const int64_t head = sequence.sample * op_.k.heads + sequence.key_head;
  return values_ + (head * panels_ + place / width_) * op_.k.size * width_ + place % width_;
}

}  // namespace blocksparse::cpu
