// What one worker has made of runs of keys or values, for the later tiles that meet them.
#pragma once

#include <tuple>
#include <vector>

#include "kernels/cpu/attention/tiled/key_tiles.h"
#include "kernels/cpu/attention/tolerance/seen_runs.h"

namespace blocksparse::cpu {

// The rows of a run in k or v, with zeros for the keys that no query sees.
inline Patch run_patch(const Sequence& sequence, const Dense& dense, const SeenRun& run) {
  Patch patch = key_patch(sequence, dense, run.start, run.keys);
  patch.rows = std::min<int64_t>(patch.rows, run.place.keys);
  return patch;
}

class RunCache {
 public:
  // Each run takes `words`. It holds all that a tile meets, if `budget` has as many bytes.
  RunCache(const Attention& op, int64_t words, double budget, Executor& executor)
      : shift_(__builtin_ctz(run_length(op))), words_(round_up(words, kCacheLine / sizeof(float))) {
    const int64_t runs = KeyTiles::useful_blocks(op) * op.block_size() >> shift_;
    int64_t count = 1;
    while (count < runs && 2.0 * count * words_ * sizeof(float) <= budget) count *= 2;
    held_.assign(count, {-1, 0, 0});
    data_ = paged_scratch(executor, count * words_);
  }

  // Where the run that starts at a position is, or will be made.
  float* place(int start) const { return data_ + entry(start) * words_; }

  // Calls make(place) unless the run is there.
  template <class Make>
  const float* get(const Sequence& sequence, const SeenRun& run, Make make) {
    const Identity wanted{sequence.index * sequence.op().k.heads + sequence.key_head, run.start,
                          run.keys};
    if (std::exchange(held_[entry(run.start)], wanted) != wanted) make(place(run.start));
    return place(run.start);
  }

 private:
  using Identity = std::tuple<int64_t, int, uint32_t>;

  int64_t entry(int start) const { return start >> shift_ & (held_.size() - 1); }

  int shift_;
  int64_t words_;
  std::vector<Identity> held_;
  float* data_;
};

}  // namespace blocksparse::cpu
