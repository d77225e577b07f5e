#include "kernels/cpu/attention/per_query/chunks.h"

#include <algorithm>
#include <utility>

#include "kernels/cpu/attention/longest.h"
#include "kernels/cpu/masks/hiding_bias.h"
#include "kernels/cpu/masks/pack_flags.h"
#include "kernels/cpu/runtime/prefetch.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {
namespace {

int64_t most_choices(const Attention& op) {
  return std::min<int64_t>(op.selection.count, op.keys.blocks);
}

// A chunk should be large enough that each key block which it loads fills several panels. So it
// grows with the number of keys, even past the caches, and the time for each choice stays about the
// same.
int64_t wanted_members(const Attention& op) {
  return std::max(kLeastChunkMembers,
                  kChoosersPerBlock * op.keys.blocks / std::max<int64_t>(most_choices(op), 1));
}

// Removes the blocks that the mask or the bias hides from a member, and returns the new end.
uint32_t* drop_hidden(const Chunk& chunk, uint32_t member, uint32_t* blocks, uint32_t* end) {
  const Attention& op = chunk.sequence.op();
  const auto keys_of = [&](int block) {
    return chunk.sequence.keys.within(block * op.block_size(), op.block_size());
  };
  const auto drop = [&](const DenseBias& dense, auto is_hidden) {
    if (!dense.is_given()) return;
    const Elements row = chunk.cells(dense, member, {});
    const auto cells = [&](const Extent& keys) { return row + keys.row_of(keys.first); };
    for (const uint32_t* block = blocks; block != end; ++block)
      prefetch<Cache::kL1>(cells(keys_of(*block)).data, 0);
    end = std::remove_if(blocks, end, [&](uint32_t block) {
      const Extent keys = keys_of(block);
      return is_hidden(cells(keys), keys.count);
    });
  };
  drop(op.mask, [](Elements flags, int count) {
    return pack_flags(static_cast<const uint8_t*>(flags.data), count) == 0;
  });
  drop(op.scores.biases.dense, is_all_hiding);
  return end;
}

}  // namespace

ChunkPlan::ChunkPlan(const Attention& op, int shares) : op_(op), heads_(heads_per_chunk(op)) {
  const int64_t rows = most_rows(op, &Placement::queries);
  const int64_t parts = round_up(ceil_div(rows * heads_, wanted_members(op)), shares);
  queries_ = std::max(ceil_div(rows, parts), ceil_div(kUnit, heads_));
  parts_ = ceil_div(rows, queries_);
}

Chunk ChunkPlan::chunk(int64_t key_head, int64_t number) const {
  const int64_t head = key_head % op_.k.heads * op_.heads_per_key_head + number / parts_ * heads_;
  const Sequence sequence(op_, key_head / op_.k.heads, head);
  const int first = (op_.is_packed() ? sequence.queries.first : 0) + number % parts_ * queries_;
  return {sequence, heads_, sequence.queries.within(first, queries_)};
}

double ChunkPlan::work() const {
  return 1.0 * op_.batch * op_.q.heads * op_.q_side.rows * most_choices(op_) * op_.block_size() *
         (op_.k.size + op_.v.size);
}

Choosers::Choosers(const Attention& op, const ChunkPlan& plan, Executor& executor)
    : buckets_(op.keys.blocks),
      choices_(executor.scratch<uint32_t>(plan.most_members() * most_choices(op))),
      ends_(executor.scratch<uint32_t>(plan.most_members())),
      members_(executor.scratch<uint32_t>(plan.most_members() * most_choices(op))) {
  lists_.reserve(buckets_.size());
}

// Lists each block that a member chose and that may have a key for it once, and counts its
// choosers.
void Choosers::list_choices(const Chunk& chunk) {
  const Sequence& sequence = chunk.sequence;
  const Selection selection = sequence.op().selection;
  const int log2_size = __builtin_ctz(sequence.op().block_size());
  const uint32_t first_id = sequence.k_shift >> log2_size;
  const int64_t row_bytes = selection.count * sizeof(uint32_t);
  const bool may_hide = sequence.op().may_hide_blocks();
  Bucket* const buckets = buckets_.data();
  uint32_t* end = choices_;
  for (Bucket& bucket : buckets_) bucket = {0, kSpare};
  for (int head = 0, row = chunk.queries.first, member = 0; member < chunk.members(); ++member) {
    int last_key = sequence.keys.end() - 1;
    if (selection.is_causal)
      last_key = std::min(last_key, row + sequence.q_shift - sequence.k_shift);
    const uint32_t blocks = last_key < sequence.keys.first ? 0 : (last_key >> log2_size) + 1;
    const uint32_t* ids =
        selection.ids +
        selection.index(sequence.sample, row, (sequence.head + head) / selection.sharers);
    prefetch_row<Cache::kL1>(ids, kRowsOfIdsAhead * selection.heads * row_bytes, row_bytes);
    uint32_t* const start = end;
    for (int64_t n = 0; n < selection.count; ++n) {
      const uint32_t block = ids[n] - first_id;  // wraps around for one before the keys
      if (block < blocks && std::exchange(buckets[block].last_member, member) != uint32_t(member))
        *end++ = block;
    }
    if (may_hide) end = drop_hidden(chunk, member, start, end);
    for (const uint32_t* block = start; block != end; ++block) ++buckets[*block].end;
    ends_[member] = end - choices_;
    if (++head == chunk.heads) head = 0, ++row;
  }
}

void Choosers::find(const Chunk& chunk) {
  const int size = chunk.sequence.op().block_size();
  list_choices(chunk);
  lists_.clear();
  for (uint32_t block = 0, start = 0; block < buckets_.size(); ++block) {
    const int count = std::exchange(buckets_[block].end, start);
    uint64_t real_keys = count == 0 ? 0 : chunk.sequence.real_keys(block * size, size);
    if (chunk.sequence.op().selection.is_causal)
      real_keys &= first_bits(chunk.sequence.first_late_key() - int64_t{block} * size);
    if (real_keys != 0) lists_.push_back({block, real_keys, members_ + start, count});
    start += count;
  }
  for (int64_t member = 0, at = 0; member < chunk.members(); ++member) {
    for (const int64_t end = ends_[member]; at < end; ++at)
      members_[buckets_[choices_[at]].end++] = member;
  }
}

}  // namespace blocksparse::cpu
