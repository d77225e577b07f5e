// Cuts the dense bias's gradient into tasks, which depend only on the call and the thread count.
//
// A task owns some elements of the gradient, and visits all the tiles that add to them in a fixed
// order. Where that leaves too few tasks or too long sums, the tiles are dealt out in shares. Each
// share has its own copy of the gradient.
#pragma once

#include <vector>

#include "kernels/cpu/attention/tiled/query_tile.h"

namespace blocksparse::cpu {

class BiasPlan {
 public:
  struct Task {
    int64_t owner, first_head;
    int share;
    int64_t first, end;  // its steps
  };

  // `size` counts the gradient's elements, and `work` the call's multiply-adds.
  BiasPlan(const BiasGrad& grad, int64_t size, double work, int threads);

  int shares() const { return shares_; }
  int64_t tasks() const { return owners() * grad_.d_bias.heads * shares_; }
  Task task(int64_t number) const;
  QueryTile tile(const Task& task, int64_t step) const;

 private:
  struct Place {
    int64_t sequence, tile;
  };

  int64_t owners() const { return starts_.size() - 1; }
  int64_t places(int64_t owner) const { return starts_[owner + 1] - starts_[owner]; }
  int64_t summed_heads() const { return grad_.forward.q.heads / grad_.d_bias.heads; }

  const BiasGrad& grad_;
  TilePlan tiles_;
  std::vector<Place> places_;    // those that may add to the same elements are adjacent
  std::vector<int64_t> starts_;  // [owners + 1], in `places_`
  int shares_ = 1;
};

}  // namespace blocksparse::cpu
