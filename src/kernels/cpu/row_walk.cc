#include "kernels/cpu/row_walk.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>
#include <utility>

namespace blocksparse::cpu {
namespace {

constexpr int kWordKeys = 32;

// As MaskBits::word for a whole block, in one load. All supported processors are little-endian.
uint64_t mask_word(const MaskBits& masks, uint32_t id, int query) {
  if (id == kFullBlock) return first_bits(masks.block_size);
  const auto read = [&](auto word) -> uint64_t {
    std::memcpy(&word, masks.byte(id, query, 0), sizeof word);
    return word;
  };
  return masks.block_size == 64   ? read(uint64_t{})
         : masks.block_size == 32 ? read(uint32_t{})
         : masks.block_size == 16 ? read(uint16_t{})
                                  : read(uint8_t{});
}

// The units that have one of `slots`.
Units units_with(uint64_t slots) {
  Units units = 0;
  for (int unit = 0; unit < kGroupPositions / kUnit; ++unit)
    units |= Units{uint8_t(slots >> unit * kUnit) != 0} << unit;
  return units;
}

// A slot without a query stands in for one of its unit, and so meets only biases that count.
void copy_tokens(const uint32_t* tokens, uint64_t filled, int32_t* positions) {
  for_each_bit(units_with(filled), [&](int unit) {
    const int first = unit * kUnit, stand_in = first + __builtin_ctzll(filled >> first);
    for (int slot = first; slot < first + kUnit; ++slot)
      positions[slot] = tokens[filled >> slot & 1 ? slot : stand_in];
  });
}

}  // namespace

RowWalk::RowWalk(const QueryTile& tile, int lanes, int64_t reach)
    : tile_(tile),
      lanes_(lanes),
      size_(tile.sequence.op().block_size()),
      shift_(__builtin_ctz(size_)),
      reach_(reach),
      end_(int64_t{tile.entries.offset} + tile.entries.count),
      next_(tile.entries.offset) {
  for (int m = 0; m < tile.member_count; ++m) {
    const QueryTile::Member& member = tile.members[m];
    occupied_ |= member_units_[m] = units_with(tile.filled_of(member) << member.slot);
    if (const uint32_t* tokens = tile.tokens_of(member)) {
      copy_tokens(tokens, tile.filled_of(member), positions_ + member.slot);
    } else {
      std::iota(positions_ + member.slot, positions_ + member.slot + size_, member.queries.first);
    }
  }
  panel_.runs = runs_;
  panel_.width = round_up(tile.slots, std::max(lanes, kUnit));
  panel_.positions = positions_;
  panel_.key_tokens = tile.sequence.op().k_order.tokens;
  panel_.rule = tile.sequence.score_rule();
  panel_.dropout = tile.sequence.dropout();
}

bool RowWalk::advance() {
  started_ |= panel_.seeing;
  panel_.run_count = panel_.keys = panel_.seeing = 0;
  free_words_ = words_;
  for (; next_ < end_ && panel_.keys + size_ <= kPanelKeys; ++next_) {
    const uint32_t block = tile_.table.cross(next_);
    if (panel_.run_count > 0 && block - block_of(runs_[0]) >= reach_) break;
    add_block(next_, block << shift_);
  }
  return panel_.run_count > 0;
}

bool RowWalk::has(const QueryTile::Member& member, uint32_t entry) const {
  return tile_.table.members == 1 || (tile_.table.flags(entry) >> member.in_group & 1);
}

void RowWalk::add_block(uint32_t entry, int key) {
  Units having = 0;
  bool has_mask = false;
  for (int m = 0; m < tile_.member_count; ++m) {
    if (!has(tile_.members[m], entry)) continue;
    having |= member_units_[m];
    has_mask |= tile_.table.mask_id(entry, tile_.members[m].in_group) != kFullBlock;
  }
  const uint64_t real = having ? real_keys_in_block(tile_.sequence, key) : 0;
  if (real == 0) return;
  const bool splits_a_vector = (in_whole_vectors(having, lanes_) & occupied_) != having;
  if (has_mask || splits_a_vector || real != first_bits(size_) || tile_.sequence.has_segments()) {
    add_visible_runs(key, find_visible(entry, key, real));
  } else {
    add_run({key, size_, having});
  }
}

void RowWalk::add_run(const KeyRun& run) {
  runs_[panel_.run_count++] = run;
  panel_.keys += run.keys;
  panel_.seeing |= run.seeing;
}

// Cuts a block where the units that see its keys change, and leaves out keys that none sees.
void RowWalk::add_visible_runs(int key, const Sight& sight) {
  const int runs_before = panel_.run_count;
  for (int c = 0; c < size_; c += kUnit) {
    KeyRun run{key + c, kUnit, 0, 0, free_words_ + c / kWordKeys * panel_.width, c % kWordKeys};
    for (int unit = 0; unit < panel_.width / kUnit; ++unit) {
      run.seeing |= Units{uint8_t(sight.some[unit] >> c) != 0} << unit;
      run.masked |= Units{uint8_t(sight.every[unit] >> c) != 0xff} << unit;
    }
    if (run.seeing == 0) continue;
    KeyRun* last = panel_.run_count > runs_before ? &runs_[panel_.run_count - 1] : nullptr;
    if (last && last->visible == run.visible && last->first_key + last->keys == run.first_key &&
        last->seeing == run.seeing) {
      last->keys += kUnit;
      last->masked |= run.masked;
      panel_.keys += kUnit;
    } else {
      add_run(run);
    }
  }
  if (panel_.run_count > runs_before) free_words_ += panel_.width * ceil_div(size_, kWordKeys);
}

// Also writes each slot's keys to the free words.
RowWalk::Sight RowWalk::find_visible(uint32_t entry, int key, uint64_t real) {
  const Sequence& sequence = tile_.sequence;
  const MaskBits masks = sequence.op().masks;
  const bool has_segments = sequence.has_segments();
  const int width = panel_.width, size = size_;
  uint32_t* words = free_words_;
  std::fill_n(words, width * ceil_div(size, kWordKeys), 0);
  Sight sight{};
  for (int unit = 0; unit < width / kUnit; ++unit) sight.every[unit] = ~uint64_t{0};
  uint64_t allowed = real;
  std::optional<int64_t> segment;
  for (const QueryTile::Member& member : tile_) {
    const Extent queries = member.queries;
    const bool has_block = has(member, entry);
    const uint32_t id = has_block ? tile_.table.mask_id(entry, member.in_group) : kFullBlock;
    const uint64_t filled = tile_.filled_of(member);
    for (int first = 0; first < queries.count; first += kUnit) {
      if (uint8_t(filled >> first) == 0) continue;
      uint64_t some = 0, every = has_block ? ~uint64_t{0} : 0;
      for (int r = first; has_block && r < std::min(first + kUnit, queries.count); ++r) {
        if (!(filled >> r & 1)) continue;
        if (has_segments) {
          const int64_t own = sequence.query_segment(queries.row_of(positions_[member.slot + r]));
          if (std::exchange(segment, own) != own) allowed = real & keys_in_segment(key, own);
        }
        const uint64_t word = allowed & mask_word(masks, id, queries.first + r);
        some |= word;
        every &= word;
        words[member.slot + r] = word;
        if (size > kWordKeys) words[width + member.slot + r] = word >> kWordKeys;
      }
      sight.some[(member.slot + first) / kUnit] = some;
      sight.every[(member.slot + first) / kUnit] = every;
    }
  }
  return sight;
}

uint64_t RowWalk::keys_in_segment(int key, int64_t segment) const {
  uint64_t word = 0;
  for_each_key_run(tile_.sequence, key, [&](int first, const Extent& keys) {
    for (int r = 0; r < keys.count; ++r)
      word |= uint64_t{tile_.sequence.key_segment(keys.row_of(keys.first + r)) == segment}
              << (first + r);
  });
  return word;
}

}  // namespace blocksparse::cpu
