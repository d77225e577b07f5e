#include "kernels/cpu/attention/tiled/row_walk.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <optional>
#include <utility>

#include "kernels/cpu/masks/block_masks.h"

namespace blocksparse::cpu {
namespace {

constexpr int kWordKeys = 32;

// Calls visit(a word with a bit for each key of a block). All supported processors are
// little-endian, so a query's row of a mask is one load.
template <class Visit>
auto with_word(int block_size, Visit visit) {
  return block_size == 64   ? visit(uint64_t{})
         : block_size == 32 ? visit(uint32_t{})
         : block_size == 16 ? visit(uint16_t{})
                            : visit(uint8_t{});
}

// A lane without a query borrows the token of another in its unit, so that it looks up only biases
// which a real query uses.
void copy_tokens(const uint32_t* tokens, uint64_t filled, int32_t* positions) {
  for_each_bit(units_with(filled), [&](int unit) {
    const int first = unit * kUnit, stand_in = first + __builtin_ctzll(filled >> first);
    if (uint8_t(filled >> first) == 0xff)
      return void(std::copy_n(tokens + first, kUnit, positions + first));
    for (int lane = first; lane < first + kUnit; ++lane)
      positions[lane] = tokens[filled >> lane & 1 ? lane : stand_in];
  });
}

}  // namespace

RowWalk::RowWalk(const QueryTile& tile, int lanes, int64_t reach)
    : tile_(tile),
      lanes_(lanes),
      size_(tile.sequence.op().block_size()),
      shift_(__builtin_ctz(size_)),
      k_shift_(tile.sequence.k_shift),
      reach_(reach),
      end_(int64_t{tile.entries.offset} + tile.entries.count),
      next_(tile.entries.offset) {
  for (int m = 0; m < tile.member_count; ++m) {
    const QueryTile::Member& member = tile.members[m];
    occupied_ |= member_units_[m] = units_with(tile.filled_of(member) << member.lane);
    if (const uint32_t* tokens = tile.tokens_of(member)) {
      copy_tokens(tokens, tile.filled_of(member), positions_ + member.lane);
    } else {
      count_up(positions_ + member.lane, size_, member.queries.first + tile.sequence.q_shift);
    }
  }
  const Sequence& sequence = tile.sequence;
  if (tile.table.members == 1 && tile.member_count == 1 && !sequence.op().key_mask &&
      !sequence.op().is_reordered() && !sequence.is_paged && !sequence.has_segments()) {
    const Extent keys = sequence.keys_for_queries_below(tile.members[0].queries.first + 1);
    first_plain_block_ = (keys.first + size_ - 1) >> shift_;
    end_plain_block_ = keys.end() >> shift_;
  }
  panel_.runs = runs_;
  panel_.width = round_up(tile.lane_count, std::max(lanes, kUnit));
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
    if (first_plain_block_ <= block && block < end_plain_block_ &&
        tile_.table.mask_id(next_, 0) == kFullBlock) {
      add_run({int(block << shift_) + k_shift_, size_, occupied_});
    } else {
      add_block(next_, block << shift_);
    }
  }
  return panel_.run_count > 0;
}

bool RowWalk::has(const QueryTile::Member& member, uint32_t entry) const {
  return tile_.table.members == 1 || (tile_.table.flags(entry) >> member.in_group & 1);
}

void RowWalk::add_block(uint32_t entry, int key) {
  const Share share = tile_.share_of(key >> shift_);
  if (share == Share::kNone) return;
  const BlockMasks masks(tile_.sequence);
  Units having = 0;
  bool has_mask = share == Share::kPart;
  for (int m = 0; m < tile_.member_count; ++m) {
    if (!has(tile_.members[m], entry)) continue;
    having |= member_units_[m];
    has_mask |= !masks.is_full(tile_.table.mask_id(entry, tile_.members[m].in_group),
                               tile_.members[m].queries.first, key);
  }
  const uint64_t real = having ? real_keys_in_block(tile_.sequence, key) : 0;
  if (real == 0) return;
  const bool splits_a_vector = (in_whole_vectors(having, lanes_) & occupied_) != having;
  if (has_mask || splits_a_vector || real != first_bits(size_)) {
    const Sight sight =
        with_word(size_, [&](auto word) { return find_visible<decltype(word)>(entry, key, real); });
    note_late_keys(key, real, sight);
    add_visible_runs(key + k_shift_, sight);
  } else {
    add_run({key + k_shift_, size_, having});
  }
}

// Notes a block whose late keys must be copied as zeros. Runs skip whole units of hidden keys, so
// that is needed only if the late keys begin inside a unit.
void RowWalk::note_late_keys(int key, uint64_t real, const Sight& sight) {
  const int early = tile_.sequence.first_late_key() - key;
  if (early <= 0 || early >= size_ || early % kUnit == 0 || tile_.sequence.op().is_reordered())
    return;
  const uint64_t seen =
      std::reduce(sight.some, sight.some + panel_.width / kUnit, uint64_t{0}, std::bit_or());
  if (real >> early != 0 && seen >> early == 0) cut_block_ = key >> shift_;
}

inline uint32_t RowWalk::block_a_panel_later() const {
  const int64_t entry = next_ + (kPanelKeys >> shift_);
  if (entry < end_) return tile_.table.cross(entry);
  const auto& [table, entries] = next_tile_;
  return entry - end_ < entries.count ? table.cross(entries.offset + entry - end_)
                                      : tile_.table.cross(next_);
}

inline void RowWalk::add_run(const KeyRun& run) {
  later_blocks_[panel_.run_count] = block_a_panel_later();
  runs_[panel_.run_count++] = run;
  panel_.keys += run.keys;
  panel_.seeing |= run.seeing;
}

// Cuts a block where the units that see its keys change, and leaves out keys that none sees.
void RowWalk::add_visible_runs(int key, const Sight& sight) {
  const int runs_before = panel_.run_count;
  uint64_t seeing = 0, masked = 0;  // a byte of Units for each unit of keys
  for (int unit = 0; unit < panel_.width / kUnit; ++unit) {
    seeing |= nonzero_bytes(sight.some[unit]) << unit;
    masked |= nonzero_bytes(~sight.every[unit]) << unit;
  }
  for (int c = 0; c < size_; c += kUnit) {
    const KeyRun run{key + c,
                     kUnit,
                     uint8_t(seeing >> c),
                     uint8_t(masked >> c),
                     free_words_ + c / kWordKeys * panel_.width,
                     c % kWordKeys};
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

// Also writes each lane's keys to the free words.
template <class Word>
RowWalk::Sight RowWalk::find_visible(uint32_t entry, int key, Word real) {
  constexpr int kParts = (8 * sizeof(Word) + kWordKeys - 1) / kWordKeys;
  const Sequence& sequence = tile_.sequence;
  const BlockMasks masks(sequence);
  const bool has_segments = tile_.share_of(key >> shift_) == Share::kPart;
  const int width = panel_.width;
  uint32_t* words = free_words_;
  std::fill_n(words, width * kParts, 0);
  Sight sight;
  for (int unit = 0; unit < width / kUnit; ++unit) {
    sight.some[unit] = 0;
    sight.every[unit] = occupied_ >> unit & 1 ? 0 : ~uint64_t{0};
  }
  Word allowed = real;
  std::optional<int64_t> segment;
  for (const QueryTile::Member& member : tile_) {
    if (!has(member, entry)) continue;
    const Extent queries = member.queries;
    const uint32_t id = tile_.table.mask_id(entry, member.in_group);
    for (int first = 0; first < queries.count; first += kUnit) {
      const int lane = member.lane + first;
      const uint8_t filled = tile_.filled >> lane;
      Word seen[kUnit] = {}, some = 0, every = ~Word{0};
      if (filled == 0xff && !has_segments) {
        masks.read(id, queries.first + first, kUnit, key, seen);
        for (Word& word : seen) every &= word &= real;
      } else {
        for_each_bit(filled, [&](int r) {
          if (has_segments) {
            const int position = positions_[lane + r] - sequence.q_shift;
            const int64_t own = sequence.query_segment(queries.row_of(position));
            if (std::exchange(segment, own) != own) allowed = real & keys_in_segment(key, own);
          }
          masks.read(id, queries.first + first + r, 1, key, seen + r);
          every &= seen[r] &= allowed;
        });
      }
      for (const Word word : seen) some |= word;
      for (int part = 0; part < kParts; ++part) {
        for (int r = 0; r < kUnit; ++r)
          words[part * width + lane + r] = seen[r] >> part * kWordKeys;
      }
      sight.some[lane / kUnit] = some;
      sight.every[lane / kUnit] = every;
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
