// The join of two results, and its gradient. A row takes 8 lanes, which move 8 elements at a time.
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/lanes.h"
#include "kernels/cuda/primitives/piece.h"

namespace blocksparse::cuda {
namespace {

constexpr int kLanesPerRow = 8, kRowsPerTask = 32;

// What one thread has of a row. Past the last row it has no pieces, but joins its warp's exchanges.
struct RowShare {
  int64_t row, size;
  Shares shares{};
  bool writes_lse;

  BS_DEVICE RowShare(const MergedParts& op, HeadTask task)
      : row(task.part * kRowsPerTask + thread_index() / kLanesPerRow),
        size(row < op.rows ? op.size : 0),
        writes_lse(row < op.rows && thread_index() % kLanesPerRow == 0) {
    if (row >= op.rows) return;
    shares = Shares::of(load_global<float>(op.lse_a + row),
                        load_global<float>(op.lse_b + op.row_of_lse_b(row)));
  }

  // Calls visit(piece_of), where piece_of(tensor) is empty if that has no data.
  template <class Visit>
  BS_DEVICE void for_each_piece(Visit visit) const {
    for (int64_t at = thread_index() % kLanesPerRow * 8; at < size; at += kLanesPerRow * 8) {
      const int count = clamp(size - at, 0, 8);
      visit([&](Elements x) { return x.data ? Piece{x + (row * size + at), count} : Piece{x, 0}; });
    }
  }
};

BS_DEVICE Eight weighted_sum(Eight a, float of_a, const Eight& b = {}, float of_b = 0) {
  BS_UNROLL
  for (int i = 0; i < 8; ++i) a.at[i] = a.at[i] * of_a + b.at[i] * of_b;
  return a;
}

struct MergeKernel {
  static constexpr int kThreads = kLanesPerRow * kRowsPerTask, kResident = 3;

  Merge op;

  BS_DEVICE void operator()(HeadTask task) const {
    const RowShare own(op, task);
    const Shares shares = own.shares;
    own.for_each_piece([&](auto piece_of) {
      store(piece_of(op.out),
            weighted_sum(load(piece_of(op.out_a)), shares.a, load(piece_of(op.out_b)), shares.b));
    });
    if (own.writes_lse) store_global(op.lse + own.row, shares.lse);
  }
};

struct MergeGradKernel {
  static constexpr int kThreads = kLanesPerRow * kRowsPerTask, kResident = 3;

  MergeGrad op;

  BS_DEVICE void operator()(HeadTask task) const {
    const RowShare own(op, task);
    const Shares shares = own.shares;
    float dot = 0;
    own.for_each_piece([&](auto piece_of) {
      const Eight d_out = load(piece_of(op.d_out));
      dot += d_out.dot(weighted_sum(load(piece_of(op.out_a)), 1, load(piece_of(op.out_b)), -1));
      store(piece_of(op.d_out_a), weighted_sum(d_out, shares.a));
      store(piece_of(op.d_out_b), weighted_sum(d_out, shares.b));
    });
    const float through_out = shares.through_out(sum_of_lanes(kLanesPerRow, dot));
    if (!op.d_lse_a || !own.writes_lse) return;
    const float d_lse = load_global<float>(op.d_lse + own.row);
    store_global(op.d_lse_a + own.row, shares.a * d_lse + through_out);
    store_global(op.d_lse_b + own.row, shares.b * d_lse - through_out);
  }
};

}  // namespace

void run(const Merge& op, const Stream& stream) {
  launch(MergeKernel{op}, {1, 1, ceil_div(op.rows, kRowsPerTask)}, 0, stream);
}

void run(const MergeGrad& op, const Stream& stream) {
  launch(MergeGradKernel{op}, {1, 1, ceil_div(op.rows, kRowsPerTask)}, 0, stream);
}

}  // namespace blocksparse::cuda
