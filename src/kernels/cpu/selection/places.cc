#include "kernels/cpu/selection/places.h"

#include "kernels/cpu/runtime/parallel.h"

namespace blocksparse::cpu {

KeyPlaces::KeyPlaces(const TopBlocks& top, Executor& executor)
    : bin_count_(top.bins()),
      bins_(executor.scratch<int>(top.op.batch * bin_count_)),
      before_(executor.scratch<int>(top.op.batch * (bin_count_ + 1))),
      keys_(executor.scratch<Keys>(top.op.batch * bin_count_)) {
  for (int64_t sample = 0; sample < top.op.batch; ++sample) list_blocks(top, sample);
  if (top.op.k_segments) find_segments(top, executor);
}

void KeyPlaces::list_blocks(const TopBlocks& top, int64_t sample) {
  const Attention& op = top.op;
  const int size = op.block_size();
  const int64_t start = sample * bin_count_, end = op.is_packed() ? op.sequences : sample + 1;
  int* before = before_ + sample * (bin_count_ + 1);
  int bin = 0, places = 0;
  for (int64_t index = sample; index < end; ++index) {
    const Sequence sequence(op, index, 0);
    if (sequence.queries.count == 0) continue;
    const int first_bin = top.first_bin(sequence), first_place = places;
    // No row has more candidates than the last.
    const Candidates all(sequence, (sequence.queries.end() - 1) / op.selection.queries_per_row,
                         first_bin);
    for (; bin < std::min(all.end, bin_count_); ++bin) {
      before[bin] = places;
      const int position = (bin - first_bin) * size;
      const uint64_t real = bin < all.first ? 0 : sequence.real_keys(position, size);
      if (real == 0) continue;
      bins_[start + places] = bin;
      keys_[start + places++] = {real, sequence.keys.row_of(position)};
    }
    most_candidates_ = std::max(most_candidates_, places - first_place);
  }
  std::fill(before + bin, before + bin_count_ + 1, places);
  most_ = std::max(most_, places);
}

void KeyPlaces::find_segments(const TopBlocks& top, Executor& executor) {
  const Attention& op = top.op;
  segments_ = executor.scratch<SegmentRange>(op.batch * bin_count_);
  const int64_t parts = ceil_div(most_, kPlacesPerTask);
  const auto find = [&](int64_t task) {
    const int64_t sample = task / parts;
    const int first = task % parts * kPlacesPerTask;
    for (int place = first; place < std::min(first + kPlacesPerTask, count(sample)); ++place) {
      const int bin = bins(sample)[place];
      const Sequence sequence(op, top.sequence_of_bin(sample, bin), 0);
      segments_[sample * bin_count_ + place] =
          SegmentRange::of(sequence, bin - top.first_bin(sequence));
    }
  };
  const double work = kWorkPerAveragedElement * op.batch * most_ * op.block_size();
  parallel_for(executor, op.batch * parts, work, [&] { return find; });
}

}  // namespace blocksparse::cpu
