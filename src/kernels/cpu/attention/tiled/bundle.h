// Several tiles of queries that walk along their keys side by side.
//
// The keys of a long row outgrow the L2 cache, and then the tile cache. A bundle fetches each key
// block once for all its tiles. A tile's own panels, and so its results, are the same as alone.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "kernels/cpu/attention/tiled/row_walk.h"
#include "kernels/cpu/runtime/executor.h"
#include "kernels/cpu/runtime/tile_cache.h"

namespace blocksparse::cpu {

// What a kernel keeps in float32 tiles.
struct Footprint {
  int64_t floats_per_query, floats_per_key;
};

// How many tiles to bundle. `blocks` is what check_sequences returns.
inline int bundle_size(const Attention& op, const TilePlan& plan, double blocks,
                       Footprint footprint) {
  const double floats = blocks * op.block_size() * footprint.floats_per_key;
  if (floats <= kLongRowFloats * plan.rows() * op.q.heads) return 1;
  return clamp(kBundleFloats / (kGroupPositions * footprint.floats_per_query), 2,
               kMostBundledTiles);
}

// A `Kernel` keeps a `State` for each tile, and has the methods `begin`, `add` and `finish`.
template <class Kernel>
class Bundle {
 public:
  Bundle(const Kernel& kernel, int capacity, Executor& executor) {
    for (int n = 0; n < capacity; ++n)
      members_.emplace_back(new Member{kernel.state(executor), {}});
  }

  int capacity() const { return members_.size(); }

  // Runs `kernel` over tile_at(first) and those that follow, up to `end` or its capacity, and has
  // it look ahead to the later ones below `horizon`. Returns where it stopped.
  template <class TileAt>
  int64_t run(Kernel& kernel, int64_t first, int64_t end, int64_t horizon, TileAt tile_at) {
    const int count = std::min<int64_t>(capacity(), end - first);
    Lookahead& lookahead = kernel.lookahead();
    lookahead.count = 0;
    for (int n = 0; n < count; ++n) {
      Member& member = *members_[n];
      auto& [tile, walk] = member.at.emplace(tile_at, first + n, kernel);
      kernel.begin(tile, member.state);
      if (first + count + n < horizon) {
        const QueryTile next = tile_at(first + count + n);
        kernel.look_ahead(next);
        walk.precede(next);
      }
      walk.advance();
    }
    set_pace(lookahead);
    while (Member* member = hindmost(count)) {
      kernel.add(member->at->walk, member->state);
      member->at->walk.advance();
    }
    for (int n = 0; n < count; ++n) kernel.finish(members_[n]->at->walk, members_[n]->state);
    return first + count;
  }

  // Of the last run.
  const QueryTile& tile(int n) const { return members_[n]->at->tile; }

 private:
  // Makes the tile in its place, since a copy would have to wait for the last tile's stores.
  struct Position {
    QueryTile tile;
    RowWalk walk;

    template <class TileAt>
    Position(TileAt tile_at, int64_t step, Kernel& kernel)
        : tile(tile_at(step)), walk(tile, kernel.lanes(), kernel.reach()) {}
  };

  struct Member {
    typename Kernel::State state;
    std::optional<Position> at;
  };

  // The one whose panel has the first key, or null if all have ended.
  Member* hindmost(int count) const {
    Member* found = nullptr;
    for (int n = 0; n < count; ++n) {
      const RowWalk& walk = members_[n]->at->walk;
      if (walk.begin() == walk.end()) continue;
      if (!found || walk.begin()->first_key < found->at->walk.begin()->first_key)
        found = members_[n].get();
    }
    return found;
  }

  std::vector<std::unique_ptr<Member>> members_;  // a walk points into itself
};

}  // namespace blocksparse::cpu
