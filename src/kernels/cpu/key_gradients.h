// The float32 sums for the gradients of one key head's keys and values.
//
// A block gets a slot at its first use and gives it back after its last, so under a local pattern a
// few slots serve any length, and the rest of this memory is never touched.
#pragma once

#include <vector>

#include "kernels/common/attention.h"
#include "kernels/cpu/tile_cache.h"

namespace blocksparse::cpu {

class KeyGradients {
 public:
  struct Sums {
    Tile keys, values;
  };

  KeyGradients(const AttentionGrad& op, const Microkernels& kernels, Executor& executor)
      : op_(op),
        kernels_(kernels),
        key_stride_(tile_stride(op.dk.size, kernels.lanes)),
        value_stride_(tile_stride(op.dv.size, kernels.lanes)),
        area_(op.dk.axis.block_size * (key_stride_ + value_stride_)),
        memory_(executor.scratch<float>(op.dk.axis.blocks * area_)),
        slots_(op.dk.axis.blocks, kNone) {
    free_.reserve(slots_.size());
  }

  bool has(uint32_t block) const { return slots_[block] != kNone; }

  // They hold anything if the block had none.
  Sums open(uint32_t block) {
    if (!has(block)) {
      slots_[block] = free_.empty() ? used_++ : free_.back();
      if (!free_.empty()) free_.pop_back();
    }
    return sums(block);
  }

  void open_as_zero(uint32_t block) {
    if (!has(block)) std::fill_n(open(block).keys.data, area_, 0.f);
  }

  // Not to be read, unless the block has them.
  Sums sums(uint32_t block) const {
    float* first = memory_ + (has(block) ? slots_[block] : 0) * area_;
    return {{first, key_stride_}, {first + op_.dk.axis.block_size * key_stride_, value_stride_}};
  }

  void add(uint32_t block, const KeyGradients& other) {
    float* to = sums(block).keys.data;
    const float* from = other.sums(block).keys.data;
    for (int64_t at = 0; at < area_; ++at) to[at] += from[at];
  }

  // Writes the block's gradients, which are 0 if it has no sums.
  void write(int64_t sample, int64_t key_head, uint32_t block) const {
    float factors[64];
    std::fill_n(factors, 64, has(block) ? op_.forward.scale() : 0);
    kernels_.store(sums(block).keys, block_patch(op_.dk, sample, key_head, block), factors);
    kernels_.store(sums(block).values, block_patch(op_.dv, sample, key_head, block),
                   has(block) ? nullptr : factors);
  }

  void close(uint32_t block) {
    if (has(block)) free_.push_back(std::exchange(slots_[block], kNone));
  }

 private:
  static constexpr int kNone = -1;

  const AttentionGrad& op_;
  const Microkernels& kernels_;
  int64_t key_stride_, value_stride_, area_;
  float* memory_;
  std::vector<int> slots_, free_;
  int used_ = 0;
};

}  // namespace blocksparse::cpu
