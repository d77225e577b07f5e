#include "kernels/cuda/attention/per_query/key_sums.h"

#include "kernels/cuda/attention/per_query/gathering.h"

namespace blocksparse::cuda::per_query {
namespace {

// A thread takes 8 columns of one row of dk or of dv.
struct ShareSumKernel {
  static constexpr int kThreads = 256, kResident = 2;

  AttentionGrad grad;
  Chunk chunk;
  Lists lists;
  KeySums sums;
  Divisor pieces;  // of a row of the sums

  BS_DEVICE void operator()(HeadTask task) const {
    const Attention& op = grad.forward;
    const uint32_t n = task.part * kThreads + thread_index();
    const int row = pieces.quotient(n) / 2, which = pieces.quotient(n) % 2;
    const int column = 8 * pieces.remainder(n);
    const Dense& gradient = which == 0 ? grad.dk : grad.dv;
    if (row >= op.k_side.rows || column >= gradient.size) return;
    const bool is_last = chunk.first_query + chunk.queries == op.q.axis.length;
    const Sequence sequence = chunk.sequence(op, task.head);
    const int position = row + sequence.keys.origin;
    Eight total{};
    if (is_open_key(sequence, position)) {
      const int64_t number = task.head * op.keys.blocks + position / sums.block_size;
      const List list = load_global<List>(lists.lists + number);
      if (!is_last && list.later_shares == 0) return;
      const int index = sums.index(position % sums.block_size, which, column);
      const Elements kept{sums.of(false, number) + index, DType::kFloat32};
      total = load_wide(kept);
      BS_UNROLL_BY(8)
      for (uint32_t share = 0; share < list.later_shares; ++share) {
        const Eight x =
            load_wide({sums.of(true, list.first_later_share + share) + index, DType::kFloat32});
        BS_UNROLL
        for (int i = 0; i < 8; ++i) total.at[i] += x.at[i];
      }
      if (!is_last) store_wide(kept, total);
      if (which == 0) total.scale(op.scale());
    }
    if (!sequence.fits) total.scale(float_of_bits(kNanBits));
    if (is_last) store_wide(sequence.key_rows(gradient).at(row) + column, total);
  }
};

}  // namespace

void add_up_shares(const AttentionGrad& grad, const Chunk& chunk, const Lists& lists,
                   const KeySums& sums, const Stream& stream) {
  const int pieces = sums.width / 8;
  const int64_t threads = int64_t{2} * grad.forward.k_side.rows * pieces;
  launch(ShareSumKernel{grad, chunk, lists, sums, Divisor(pieces)},
         {1, chunk.heads, ceil_div(threads, ShareSumKernel::kThreads)}, 0, stream);
}

}  // namespace blocksparse::cuda::per_query
