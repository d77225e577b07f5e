#include "kernels/cpu/selection/means.h"

#include "kernels/cpu/runtime/parallel.h"

namespace blocksparse::cpu {
namespace {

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

void RowMean::add_keys(const Sequence& sequence, int block, uint64_t keys) {
  const Attention& op = sequence.op();
  while (keys) {
    const int first = __builtin_ctzll(keys);
    const uint64_t later = keys & (keys + (uint64_t{1} << first));
    add(sequence.key_rows(op.k), sequence.keys.row_of(block * op.block_size() + first),
        __builtin_popcountll(keys ^ later));
    keys = later;
  }
}

void RowMean::take(float* mean, int64_t stride) {
  for (int64_t column = 0; column < size_; ++column) mean[column * stride] = sum_[column] / count_;
  std::fill_n(sum_, rows_.stride, 0.f);
  count_ = 0;
}

KeyMeans::KeyMeans(const TopBlocks& top, const Microkernels& kernels, Executor& executor)
    : top_(top),
      op_(top.op),
      kernels_(kernels),
      bin_count_(top.bins()),
      width_(clamp(round_up(bin_count_, kernels.lanes), kernels.lanes, kPanelPlaces)),
      panels_(ceil_div(bin_count_, width_)),
      bins_(executor.scratch<int>(op_.batch * bin_count_)),
      places_before_(executor.scratch<int>(op_.batch * (bin_count_ + 1))),
      segments_(op_.k_segments ? executor.scratch<SegmentRange>(op_.batch * bin_count_) : nullptr) {
  const int64_t heads = op_.k.heads, floats = op_.batch * heads * room() * op_.k.size;
  values_ = executor.scratch<float>(floats);
  std::fill_n(values_, floats, 0.f);
  for (int64_t sample = 0; sample < op_.batch; ++sample) list_blocks(sample);

  // A task takes all heads, which mostly lie side by side.
  const int64_t parts = ceil_div(bin_count_, kPlacesPerTask);
  const double work = kWorkPerAveragedElement * op_.batch * op_.k.axis.length * heads * op_.k.size;
  parallel_for(executor, op_.batch * parts, work, [&] {
    return [&, mean = RowMean(op_.k.size, kernels, executor)](int64_t task) mutable {
      const int64_t sample = task / parts;
      const int first = task % parts * kPlacesPerTask;
      const int end = std::min(first + kPlacesPerTask, places_before(sample, bin_count_));
      for (int place = first; place < end; ++place) average(sample, place, mean);
    };
  });
}

void KeyMeans::score(const Sequence& sequence, Tile queries, int rows, int first, int end,
                     Tile scores) const {
  for (first -= first % kernels_.lanes; first < end; first += width_ - first % width_) {
    const Product::Term term{queries.data, at(sequence, first), op_.k.size};
    Product product;
    product.terms = &term;
    product.rows = rows;
    product.columns = std::min(width_ - first % width_, round_up(end - first, kernels_.lanes));
    product.a_stride = queries.stride;
    product.b_stride = width_;
    product.c = {scores.data + first, scores.stride};
    kernels_.floats.multiply(product);
  }
}

void KeyMeans::list_blocks(int64_t sample) {
  const int size = op_.block_size();
  int* before = places_before_ + sample * (bin_count_ + 1);
  int places = 0;
  for (int bin = 0; bin < bin_count_; ++bin) {
    before[bin] = places;
    const int64_t index = top_.sequence_of_bin(sample, bin);
    if (index == op_.sequences) continue;
    const Sequence sequence(op_, index, 0);
    if (sequence.real_keys((bin - top_.first_bin(sequence)) * size, size))
      bins_[sample * bin_count_ + places++] = bin;
  }
  before[bin_count_] = places;
}

void KeyMeans::average(int64_t sample, int place, RowMean& mean) {
  const int size = op_.block_size(), bin = bins(sample)[place];
  const Sequence first(op_, top_.sequence_of_bin(sample, bin), 0);
  const int block = bin - top_.first_bin(first);
  if (segments_) segments_[sample * bin_count_ + place] = SegmentRange::of(first, block);
  const uint64_t keys = first.real_keys(block * size, size);
  for (int64_t head = 0; head < op_.q.heads; head += op_.heads_per_key_head) {
    const Sequence sequence(op_, first.index, head);
    mean.add_keys(sequence, block, keys);
    mean.take(at(sequence, place), width_);
  }
}

float* KeyMeans::at(const Sequence& sequence, int place) const {
  const int64_t head = sequence.sample * op_.k.heads + sequence.key_head;
  return values_ + (head * panels_ + place / width_) * op_.k.size * width_ + place % width_;
}

}  // namespace blocksparse::cpu
