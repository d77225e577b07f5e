// The float32 sums for the gradients of one key head's keys and values.
//
// A block gets a buffer at its first use and gives it back after its last, so under a local pattern
// a few buffers serve any length, and the rest of this memory is never touched.
#pragma once

#include <vector>

#include "kernels/cpu/attention/tiled/plan.h"
#include "kernels/cpu/attention/tiled/slots.h"
#include "kernels/cpu/runtime/huge_pages.h"
#include "kernels/cpu/runtime/tile_cache.h"

namespace blocksparse::cpu {

class KeyGradients {
 public:
  struct Sums {
    Tile keys, values;
  };

  // For sequences that have keys in up to `blocks` blocks.
  KeyGradients(const AttentionGrad& op, int blocks, const Microkernels& kernels, Executor& executor)
      : op_(op),
        kernels_(kernels),
        key_stride_(tile_stride(op.dk.size, kernels.lanes)),
        value_stride_(tile_stride(op.dv.size, kernels.lanes)),
        area_(op.dk.axis.block_size * (key_stride_ + value_stride_)),
        memory_(op.forward.selection.is_given ? paged_scratch(executor, blocks * area_)
                                              : executor.scratch<float>(blocks * area_)),
        places_(blocks) {
    free_.reserve(blocks);
  }

  // Turns to a sequence, while no block has sums.
  void begin(const Sequence& sequence) {
    first_block_ = BlockRange(sequence.keys, op_.forward.block_size()).first;
  }

  bool has(uint32_t block) const { return place_of(block).buffer != kNone; }

  // Readies some whole units of a block's rows. If true, they hold sums to add to; else they hold
  // anything, and the caller must overwrite them.
  bool open(uint32_t block, int first_row, int rows) {
    const Units wanted = units_of(first_row, rows);
    Units& begun = open(block).begun;
    const bool holds_sums = begun & wanted;
    if (holds_sums) zero(block, wanted);
    begun |= wanted;
    return holds_sums;
  }

  // Its rows that have no sums yet become 0.
  void open_as_zero(uint32_t block) {
    open(block);
    zero(block, units_of(0, op_.forward.block_size()));
  }

  // Not to be read, unless the block has them.
  Sums sums(uint32_t block) const {
    float* first = memory_ + (has(block) ? place_of(block).buffer : 0) * area_;
    return {{first, key_stride_}, {first + op_.dk.axis.block_size * key_stride_, value_stride_}};
  }

  // Adds up a block's sums in share(0) to share(count - 1), in that order. Returns the share that
  // then holds the total, or any share if none has sums for the block.
  template <class Share>
  static KeyGradients& total(uint32_t block, int count, Share share) {
    KeyGradients* total = &share(0);
    for (int n = 1; n < count; ++n) {
      if (!total->has(block))
        total = &share(n);
      else if (share(n).has(block))
        total->add(block, share(n));
    }
    return *total;
  }

  // Writes the block's gradients, which are 0 if it has no sums.
  void write(const Sequence& sequence, uint32_t block) {
    const int start = block * op_.forward.block_size();
    const uint64_t present = keys_in_block(sequence, start);
    if (has(block)) zero(block, units_with(present));
    const auto store = [&](Tile from, const Dense& to, float factor) {
      float factors[kGroupPositions];
      std::fill_n(factors, kGroupPositions, has(block) ? factor : 0);
      kernels_.store(from, key_patch(sequence, to, start, present), factors);
    };
    store(sums(block).keys, op_.dk, op_.forward.scale());
    store(sums(block).values, op_.dv, 1);
  }

  void close(uint32_t block) {
    if (has(block)) free_.push_back(std::exchange(place_of(block), {}).buffer);
  }

 private:
  static constexpr int kNone = -1;

  struct Place {
    int buffer = kNone;
    Units begun = 0;  // the units of its rows that hold sums
  };

  Place& place_of(uint32_t block) { return places_[block - first_block_]; }
  const Place& place_of(uint32_t block) const { return places_[block - first_block_]; }

  Place& open(uint32_t block) {
    Place& place = place_of(block);
    if (place.buffer == kNone) {
      place.buffer = free_.empty() ? used_++ : free_.back();
      if (!free_.empty()) free_.pop_back();
    }
    return place;
  }

  void add(uint32_t block, KeyGradients& other) {
    open_as_zero(block);
    other.open_as_zero(block);
    float* to = sums(block).keys.data;
    const float* from = other.sums(block).keys.data;
    for (int64_t at = 0; at < area_; ++at) to[at] += from[at];
  }

  // Begins those of the units that are not yet begun.
  void zero(uint32_t block, Units units) {
    Units& begun = place_of(block).begun;
    for_each_bit(units & ~begun, [&](int unit) {
      const auto [keys, values] = sums(block);
      for (const Tile tile : {keys, values})
        std::fill_n(tile.data + unit * kUnit * tile.stride, kUnit * tile.stride, 0.f);
    });
    begun |= units;
  }

  const AttentionGrad& op_;
  const Microkernels& kernels_;
  int64_t key_stride_, value_stride_, area_;
  float* memory_;
  std::vector<Place> places_;  // for each block
  std::vector<int> free_;
  int first_block_ = 0, used_ = 0;
};

}  // namespace blocksparse::cpu
