#include "kernels/cpu/attention/decode/key_walk.h"

#include <algorithm>

namespace blocksparse::cpu {

void KeyWalk::Line::keep(uint32_t first_block, uint32_t end_block) {
  next = table.lower_bound({next, left()}, first_block);
  end = table.lower_bound({next, left()}, end_block);
}

KeyWalk::KeyWalk(const Attention& op, int most_queries)
    : op_(op), seen_(viewing_heads(op) * most_queries) {
  lines_.reserve(viewing_heads(op) * (ceil_div(most_queries, op.block_size()) + 1));
}

void KeyWalk::start(const Sequence& sequence, int64_t sharers) {
  const int size = op_.block_size();
  const Extent queries = sequence.queries, keys = sequence.keys_for_queries_below(queries.end());
  sequence_ = &sequence;
  viewers_ = unlisted_ = 0;
  lines_.clear();
  for (int64_t head = 0; head < std::min(sharers, viewing_heads(op_)); ++head) {
    const Sequence own = sequence.sharer(head);
    const GroupTable table = own.table(op_.rows);
    for (int row = queries.first / size; row * size < queries.end(); ++row) {
      const auto [offset, count] = table.span(row);
      Line line{table, offset, offset + count, queries.within(row * size, size), viewers_};
      line.keep(keys.first / size, ceil_div(keys.end(), size));
      lines_.push_back(line);
      viewers_ += line.queries.count;
    }
  }
}

const KeyWalk::Line& KeyWalk::longest() const {
  return *std::max_element(lines_.begin(), lines_.end(),
                           [](const Line& a, const Line& b) { return a.left() < b.left(); });
}

int64_t KeyWalk::most_keys() const {
  int64_t blocks = 0, first = op_.keys.blocks, end = 0;
  for (const Line& line : lines_) {
    if (line.left() == 0) continue;
    blocks += line.left();
    first = std::min<int64_t>(first, line.table.cross(line.next));
    end = std::max<int64_t>(end, line.table.cross(line.end - 1) + 1);
  }
  return clamp(end - first, 0, blocks) * op_.block_size();
}

void KeyWalk::narrow(int part, int parts) {
  const Line ruler = longest();
  const auto first_block = [&](int64_t of_part) -> uint32_t {
    if (of_part == 0) return 0;
    if (of_part == parts) return op_.keys.blocks;
    return ruler.table.cross(ruler.next + ruler.left() * of_part / parts);
  };
  for (Line& line : lines_) line.keep(first_block(part), first_block(part + 1));
}

KeyWalk::Blocks KeyWalk::count_blocks() {
  Blocks blocks{};
  for (const Line& line : lines_) blocks.live += int64_t{line.left()} * line.queries.count;
  for (uint32_t block; (block = next_block()) != kSpare; blocks.walked += viewers_) {
    for (Line& line : lines_) line.next += line.is_at(block);
  }
  return blocks;
}

void KeyWalk::fill(KeySpan& span) {
  std::fill_n(span.visible.begin(), viewers_, 0);
  int count = 0;
  while (count < kSpanKeys && (unlisted_ || enter_next_block())) {
    // A run of adjacent keys.
    const int first = __builtin_ctzll(unlisted_), position = block_start_ + first;
    const uint64_t gaps = ~(unlisted_ >> first);
    const int length = std::min(gaps ? __builtin_ctzll(gaps) : 64, kSpanKeys - count);
    const uint64_t run = first_bits(length);
    unlisted_ &= ~(run << first);
    for (int viewer = 0; viewer < viewers_; ++viewer) {
      span.visible[viewer] |= (seen_[viewer] >> first & run) << count;
    }
    const KeyPlace place = sequence_->key_place(position);
    const char* key = static_cast<const char*>(sequence_->key_at(op_.k, place).data);
    const char* value = static_cast<const char*>(sequence_->key_at(op_.v, place).data);
    const int64_t key_stride = op_.k.row_bytes, value_stride = op_.v.row_bytes;
    const int known_position = position + sequence_->k_shift;
    _Pragma("GCC unroll 4") for (int n = 0; n < length; ++n, ++count) {
      span.keys[count] = key + n * key_stride;
      span.values[count] = value + n * value_stride;
      span.positions[count] = known_position + n;
    }
  }
  span.count = count;
  span.is_guess = false;
  for (; count % kSpanKeys != 0; ++count) {
    span.keys[count] = span.keys[count - 1];
    span.values[count] = span.values[count - 1];
  }
}

void KeyWalk::guess(const KeySpan& last, KeySpan& span) const {
  span.is_guess = true;
  for (int n = 0; n < kSpanKeys; ++n) {
    span.keys[n] = last.keys[kSpanKeys - 1] + (n + 1) * op_.k.row_bytes;
    span.values[n] = last.values[kSpanKeys - 1] + (n + 1) * op_.v.row_bytes;
  }
}

uint32_t KeyWalk::next_block() const {
  uint32_t block = kSpare;
  for (const Line& line : lines_) {
    if (line.left() > 0) block = std::min(block, line.table.cross(line.next));
  }
  return block;
}

bool KeyWalk::enter_next_block() {
  while (unlisted_ == 0) {
    const uint32_t block = next_block();
    if (block == kSpare) return false;
    see_block(block);
  }
  return true;
}

void KeyWalk::see_block(uint32_t block) {
  const Sequence& sequence = *sequence_;
  const int size = op_.block_size();
  block_start_ = block * size;
  const uint64_t real = sequence.real_keys(block_start_, size);
  const BlockMasks masks(sequence);
  for (Line& line : lines_) {
    uint64_t* seen = &seen_[line.first_viewer];
    if (!line.is_at(block)) {
      std::fill_n(seen, line.queries.count, 0);
      continue;
    }
    const uint32_t mask_id = line.table.mask_id(line.next++, 0);
    if (!sequence.has_segments() && masks.is_full(mask_id, line.queries.first, block_start_)) {
      std::fill_n(seen, line.queries.count, real);
      unlisted_ |= real;
      continue;
    }
    uint64_t allowed = real;
    for (int n = 0; n < line.queries.count; ++n) {
      const int position = line.queries.first + n, row = line.queries.row_of(position);
      if (sequence.has_segments() &&
          (n == 0 || sequence.query_segment(row) != sequence.query_segment(row - 1))) {
        allowed = real & keys_in_segment(sequence.query_segment(row));
      }
      seen[n] = allowed & masks.word(mask_id, position, block_start_);
      unlisted_ |= seen[n];
    }
  }
}

uint64_t KeyWalk::keys_in_segment(int64_t segment) const {
  const Extent keys = sequence_->keys.within(block_start_, op_.block_size());
  uint64_t word = 0;
  for (int position = keys.first; position < keys.end(); ++position) {
    const bool is_inside = sequence_->key_segment(keys.row_of(position)) == segment;
    word |= uint64_t{is_inside} << (position - block_start_);
  }
  return word;
}

}  // namespace blocksparse::cpu
