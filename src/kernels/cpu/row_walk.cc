#include "kernels/cpu/row_walk.h"

#include <algorithm>

namespace blocksparse::cpu {

QueryTile::QueryTile(const Sequence& sequence, const TilePlan& plan, int64_t number)
    : sequence(sequence), table(sequence.table(plan.table())) {
  const int size = sequence.op().block_size(), row = plan.group(sequence.index, number);
  run = sequence.queries.within(row * size, size);
  const BlockRange keys(sequence.keys, size);
  entries.offset = table.lower_bound(table.span(row), keys.first);
  entries.count = table.lower_bound(table.span(row), keys.end) - entries.offset;
}

RowWalk::RowWalk(const Attention& op, const QueryTile& tile, int lanes, int64_t reach)
    : op_(op),
      tile_(tile),
      reach_(reach),
      next_(tile.entries.offset),
      end_(next_ + tile.entries.count),
      shift_(__builtin_ctz(op.block_size())) {
  const int width = round_up(tile.run.count, std::max(lanes, 8));
  capacity_ = std::min(kPanelScores / width, kPanelKeys) >> shift_;
  panel_ = {blocks_,
            0,
            op.block_size(),
            width,
            tile.run.first,
            tile.sequence.score_rule(),
            tile.sequence.dropout()};
}

bool RowWalk::advance() {
  int& count = panel_.count;
  uint32_t* words = words_;
  for (count = 0; next_ < end_ && count < capacity_; ++next_) {
    const uint32_t block = tile_.table.cross(next_);
    if (count > 0 && block - key_block(0) >= reach_) break;
    const int key = block << shift_;
    const Sight sight = find_visible(key, tile_.table.mask_id(next_, 0), words);
    if (sight == Sight::kNone) continue;
    blocks_[count++] = {key, sight == Sight::kSome ? words : nullptr};
    words += panel_.width * ceil_div(panel_.block_size, 32);
  }
  return count > 0;
}

RowWalk::Sight RowWalk::find_visible(int key, uint32_t mask_id, uint32_t* words) const {
  const int size = panel_.block_size, width = panel_.width;
  const Sequence& sequence = tile_.sequence;
  const uint64_t real = sequence.real_keys(key, size), all = first_bits(size);
  if (real == 0) return Sight::kNone;
  if (real == all && mask_id == kFullBlock && !sequence.has_segments()) return Sight::kAll;

  uint64_t in_segment = all, some = 0, every = all;
  for (int r = 0; r < width; ++r) {
    uint64_t word = 0;
    if (r < tile_.run.count) {
      const int row = tile_.row(r);
      if (sequence.has_segments() &&
          (r == 0 || sequence.query_segment(row) != sequence.query_segment(row - 1))) {
        const int64_t segment = sequence.query_segment(row);
        in_segment = 0;
        const Extent keys = sequence.keys.within(key, size);
        for (int at = keys.first; at < keys.end(); ++at)
          in_segment |= uint64_t{sequence.key_segment(keys.row_of(at)) == segment} << (at - key);
      }
      word = real & in_segment & op_.masks.word(mask_id, tile_.run.first + r, 0, size);
      some |= word;
      every &= word;
    }
    words[r] = word;
    if (size > 32) words[width + r] = word >> 32;
  }
  return some == 0 ? Sight::kNone : every == all ? Sight::kAll : Sight::kSome;
}

}  // namespace blocksparse::cpu
