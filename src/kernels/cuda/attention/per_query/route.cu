#include "kernels/cuda/attention/per_query/route.h"

#include "kernels/cuda/attention/decoding.h"
#include "kernels/cuda/attention/per_query/variants.h"

namespace blocksparse::cuda::per_query {
namespace {

// Listing compares a query's ids with each other, and takes a bit for each query and block.
constexpr int64_t kMostIds = 1024, kMostBlocksPerId = 8192;
// A chunk has all heads of at least one query, and numbers its terms in 31 bits.
constexpr int64_t kMostHeadsPerKeyHead = 1024;

bool can_serve(const Attention& op, std::initializer_list<Dense> tensors) {
  const Selection& selection = op.selection;
  const bool has_other_options = op.scores.has_biases() || op.dropout_rate != 0 || op.q_segments ||
                                 op.is_paged() || op.mask.is_given();
  return selection.is_per_query && !has_other_options && !op.is_packed() && op.batch > 0 &&
         op.q.heads > 0 && op.heads_per_key_head <= kMostHeadsPerKeyHead &&
         selection.count <= kMostIds && op.keys.blocks <= kMostBlocksPerId * selection.count &&
         has_variant(op, tensors);
}

// How often a row of q meets a key block, for one key head and for choices that are all unlike.
struct Meetings {
  double chosen, by_lists, by_tables;

  explicit Meetings(const Attention& op) {
    constexpr int kWarpRows = 16;
    const double rows = 1.0 * op.q.axis.length * op.heads_per_key_head;
    const int64_t count = op.selection.count, blocks = op.keys.blocks;
    chosen = rows * std::min(count, blocks);
    by_lists = chosen + 1.0 * kWarpRows * blocks;  // a list ends in a part of a warp's rows
    by_tables = rows * std::min(kWarpRows * count, blocks);
  }
};

}  // namespace

bool suits(const Attention& op) {
  if (!can_serve(op, {op.q, op.k, op.v, op.out}) || is_decoding(op)) return false;
  // An estimate from an H100's rates: gathering a row, and writing and reading its term, take as
  // long as its products with this many keys.
  constexpr int kTrafficInKeys = 64;
  const Meetings meetings(op);
  const int keys = op.keys.block_size;
  return meetings.by_lists * (keys + kTrafficInKeys) < meetings.by_tables * keys;
}

bool suits(const AttentionGrad& grad) {
  const Attention& op = grad.forward;
  if (grad.d_alibi_slopes ||
      !can_serve(op, {op.q, op.k, op.v, op.out, grad.d_out, grad.dq, grad.dk, grad.dv}))
    return false;
  // The tables' kernels make seven products where five are needed, but write no terms. So they
  // keep the calls in which they do at most twice the needed work.
  const Meetings meetings(op);
  return 7 * meetings.by_tables > 5 * std::max(2 * meetings.chosen, meetings.by_lists);
}

}  // namespace blocksparse::cuda::per_query
