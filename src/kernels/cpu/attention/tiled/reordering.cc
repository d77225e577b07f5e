#include "kernels/cpu/attention/tiled/reordering.h"

#include <algorithm>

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

}  // namespace

Reordering::Reordering(Attention& op)
    : query_slots_(std::max<int64_t>(op.sequences, 1), op.queries.length),
      key_slots_(query_slots_.size(), op.keys.length) {
  check_order(op.q_order, op.queries.length, "q_order");
  check_order(op.k_order, op.keys.length, "k_order");
  op.q_side.lengths = query_slots_.data();
  op.k_side.lengths = key_slots_.data();
  op.rows_are_positions = false;
}

}  // namespace blocksparse::cpu
