#include "kernels/cpu/attention/tiled/reordering.h"

#include <algorithm>
#include <vector>

#include "kernels/common/core/error.h"

namespace blocksparse::cpu {
namespace {

void check_order(const Order& order, int slots, const char* name) {
  std::vector<uint8_t> is_held(order.count);
  for (int slot = 0; slot < slots; ++slot) {
    const uint32_t token = order.tokens[slot];
    if (token == kSpare) continue;
    require(token < is_held.size() && !is_held[token], name, "[", slot,
            "] must be spare, or a token below ", order.count, " that no other slot has, got ",
            token);
    is_held[token] = true;
  }
  const auto missing = std::find(is_held.begin(), is_held.end(), false);
  require(missing == is_held.end(), name, " must have each of the ", order.count,
          " tokens, but lacks ", missing - is_held.begin());
}

const int64_t* equal_lengths(const Attention& op, int length, Executor& executor) {
  const int64_t count = std::max<int64_t>(op.sequences, 1);
  int64_t* lengths = executor.scratch<int64_t>(count);
  std::fill_n(lengths, count, length);
  return lengths;
}

}  // namespace

void extend_over_slots(Attention& op, Executor& executor) {
  check_order(op.q_order, op.queries.length, "q_order");
  check_order(op.k_order, op.keys.length, "k_order");
  op.q_side.lengths = equal_lengths(op, op.queries.length, executor);
  op.k_side.lengths = equal_lengths(op, op.keys.length, executor);
  op.rows_are_positions = false;
}

}  // namespace blocksparse::cpu
