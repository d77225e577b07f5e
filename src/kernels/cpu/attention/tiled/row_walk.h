// Walks along the key blocks of a tile of queries, a panel of scores at a time.
#pragma once

#include <algorithm>
#include <utility>

#include "kernels/cpu/attention/tiled/query_tile.h"

namespace blocksparse::cpu {

constexpr int kPanelScores = kPanelKeys * kGroupPositions;
constexpr int kPanelRuns = kPanelKeys / kUnit;

// All units of the vectors that have one of `units`. A vector has at most two.
inline Units in_whole_vectors(Units units, int lanes) {
  return lanes > kUnit ? ((units | units >> 1) & 0x55555555) * 3 : units;
}

class RowWalk {
 public:
  // A panel's blocks lie less than `reach` apart.
  RowWalk(const QueryTile& tile, int lanes, int64_t reach);
  RowWalk(const RowWalk&) = delete;

  // Moves to the next keys that some query sees. False if there are none.
  bool advance();

  const QueryTile& tile() const { return tile_; }
  // Its positions and those of its runs are the caller's, without a selection's shift.
  const ScorePanel& panel() const { return panel_; }
  // The units that see a key of an earlier panel.
  Units started() const { return started_; }

  // Says which tile will be walked after this one.
  void precede(const QueryTile& next) {
    if (next.sequence.index == tile_.sequence.index) next_tile_ = {next.table, next.entries};
  }
  // The block that comes a panel after a run's, in this tile or the next of its sequence. Else the
  // run's own.
  uint32_t block_after(const KeyRun& run) const { return later_blocks_[&run - runs_]; }

  const KeyRun* begin() const { return runs_; }
  const KeyRun* end() const { return runs_ + panel_.run_count; }
  uint32_t block_of(const KeyRun& run) const { return (run.first_key - k_shift_) >> shift_; }
  // Whether its block has late keys, none of which the tile sees. Those must be copied as zeros.
  bool is_cut(const KeyRun& run) const { return block_of(run) == cut_block_; }
  // How many of a run's keys come before the sequence's end. The others are masked.
  int keys_before_end(const KeyRun& run) const {
    return std::min(run.keys, tile_.sequence.keys.end() + k_shift_ - run.first_key);
  }
  int row_in_block(const KeyRun& run) const { return run.first_key & (size_ - 1); }

 private:
  // For each unit, the keys of a block that some of its queries see, and that all of them see.
  struct Sight {
    uint64_t some[kGroupPositions / kUnit], every[kGroupPositions / kUnit];
  };

  void add_block(uint32_t entry, int key);
  void note_late_keys(int key, uint64_t real, const Sight& sight);
  void add_run(const KeyRun& run);
  uint32_t block_a_panel_later() const;
  void add_visible_runs(int key, const Sight& sight);
  template <class Word>
  Sight find_visible(uint32_t entry, int key, Word real);
  bool has(const QueryTile::Member& member, uint32_t entry) const;
  uint64_t keys_in_segment(int key, int64_t segment) const;

  const QueryTile& tile_;
  const int lanes_, size_, shift_, k_shift_;
  const int64_t reach_, end_;
  int64_t next_;
  uint32_t cut_block_ = kSpare;
  // In these blocks, nothing but the table's mask hides a key from any of the tile's queries.
  int64_t first_plain_block_ = 0, end_plain_block_ = 0;
  Units member_units_[kGroupPositions / 8], occupied_ = 0, started_ = 0;
  ScorePanel panel_;
  KeyRun runs_[kPanelRuns];
  uint32_t later_blocks_[kPanelRuns];
  std::pair<GroupTable, LineTable::Span> next_tile_ = {};
  int32_t positions_[kGroupPositions] = {};
  uint32_t words_[kPanelRuns * kGroupPositions];  // KeyRun::visible
  uint32_t* free_words_;
};

}  // namespace blocksparse::cpu
